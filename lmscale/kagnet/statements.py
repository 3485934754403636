"""The frozen encoder's vector for each question with each of its candidates."""

import functools
import logging
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float

from lmscale.data.corpus import PADDING
from lmscale.finetuning.objective import TaskObjective
from lmscale.finetuning.packing import Example, Packing, length_unit
from lmscale.models.heads import states_at
from lmscale.objectives.base import Batch

logger = logging.getLogger(__name__)

QUESTIONS_AT_ONCE = 16


def statement_vectors(
    encoder: TaskObjective, params: Any, examples: Sequence[Example]
) -> Float[np.ndarray, "questions candidates width"]:
    """Zero where a question has fewer candidates. One device computes them."""
    logger.info("Encoding %s questions. Later runs reuse the result.", f"{len(examples):,}")
    unit = length_unit(encoder.execution.platform)
    packing = Packing(examples, QUESTIONS_AT_ONCE, unit=unit, width=encoder.model.width)
    params = jax.device_put(params)
    vectors = np.zeros((len(examples), packing.parts, encoder.model.width), np.float32)
    for step in range(packing.steps):
        rows = packing.rows(step * packing.rows_per_step + np.arange(packing.rows_per_step))
        real = rows["example"] != PADDING
        vectors[rows["example"][real]] = np.asarray(_summaries(encoder.on(packing), params, rows))[real]
    return vectors


@functools.partial(jax.jit, static_argnums=0)
def _summaries(encoder: TaskObjective, params: Any, rows: Batch) -> Array:
    return states_at(encoder.states(params, rows), rows[encoder.summary])
