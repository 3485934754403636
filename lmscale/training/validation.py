"""Loss and bits per byte on held-out rows, beside what token frequencies alone would give."""

import functools
import math
from collections.abc import Callable

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from lmscale.data.corpus import PADDING
from lmscale.objectives.base import Batch, Variables
from lmscale.objectives.causal_lm import CausalLM
from lmscale.results import Score
from lmscale.training.batches import Feeder
from lmscale.training.plan import Plan


@functools.partial(jax.jit, static_argnums=0)
def _row_losses(objective: CausalLM, variables: Variables, batch: Batch) -> jax.Array:
    losses = objective.held_out(variables, jax.tree.map(lambda x: x[0], batch))
    return jax.lax.with_sharding_constraint(losses, PartitionSpec())


class Validation:
    def __init__(
        self,
        objective: CausalLM,
        rows: np.ndarray,
        byte_lengths: np.ndarray,
        plan: Plan,
        sharding: NamedSharding,
    ) -> None:
        self._feeder = Feeder(rows.__getitem__, objective.make_batch, sharding)
        self._rows_per_call = plan.layout(len(rows))[1]
        self._objective = objective
        targets = rows[:, 1:]
        self._tokens = (targets != PADDING).sum(axis=1)
        self._bytes = np.where(targets != PADDING, byte_lengths[targets], 0).sum(axis=1)
        counts = np.unique(targets[targets != PADDING], return_counts=True)[1]
        self._unigram_loss = float(-(counts * np.log(counts / counts.sum())).sum())

    @property
    def tokens(self) -> int:
        return int(self._tokens.sum())

    def __call__(self, variables: Variables, between_calls: Callable[[], None]) -> list[Score]:
        parts = []
        for start in range(0, len(self._tokens), self._rows_per_call):
            between_calls()
            rows = range(start, min(start + self._rows_per_call, len(self._tokens)))
            parts.append(
                _row_losses(self._objective, variables, self._feeder(rows, (1, self._rows_per_call)))
            )
        losses = np.concatenate(jax.device_get(parts), dtype=np.float64)[: len(self._tokens)]
        return [
            self._score("val_loss", losses, self._tokens),
            self._score("val_bits_per_byte", losses, self._bytes * math.log(2)),
        ]

    def _score(self, metric: str, losses: np.ndarray, units: np.ndarray) -> Score:
        """A ratio of sums. Its standard error takes the rows to be independent."""
        rows, total = len(losses), float(units.sum()) or math.nan
        value = float(losses.sum()) / total
        stderr = (
            math.sqrt(np.square(losses - value * units).sum() * rows / (rows - 1)) / total
            if rows > 1
            else None
        )
        return Score("validation", None, metric, value, stderr, self._unigram_loss / total, items=self.tokens)
