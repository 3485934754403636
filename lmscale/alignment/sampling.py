"""Answers from a policy, through the evaluator's cached decoder."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from lmscale.alignment.examples import Framing
from lmscale.alignment.splits import Item
from lmscale.evaluation.model import Model
from lmscale.models.parts import body, fold_lora
from lmscale.models.weights import Weights

HELD_OUT_SEED = 2**31  # no run's seed: held-out answers share their random numbers, before and after

_folded = jax.jit(fold_lora, static_argnums=0)


class Samples(NamedTuple):
    prompts: list[str]
    answers: list[str]
    prompt_ids: list[list[int]]
    answer_ids: list[list[int]]  # as they were drawn, with the end token if it came


def inference_model(weights: Weights, framing: Framing, mesh: Mesh) -> Model:
    """Without LoRA or dropout in its settings, so that a base and all its policies share compiled programs."""
    params = body(weights.params)
    if weights.model.lora_rank:
        with jax.set_mesh(mesh):
            params["layers"] = _folded(weights.model, params["layers"])
    plain = replace(weights.model, lora_rank=None, lora_scale=1.0, dropout=0.0, attention_dropout=0.0)
    weights = replace(weights, model=plain, params=params)
    return Model(weights, framing.tokenizer, mesh, start_token=framing.start_token)


def sample(
    model: Model,
    framing: Framing,
    prompts: Sequence[Item],
    keys: np.ndarray,
    max_tokens: int,
    temperature: float,
) -> Samples:
    ids = [ids for _, ids in prompts]
    drawn = model.sample_tokens(ids, keys, max_tokens, temperature)
    answers = [framing.answer_text(prompt, answer) for prompt, answer in zip(ids, drawn, strict=True)]
    return Samples([record.prompt for record, _ in prompts], answers, ids, drawn)


def sampling_keys(seed: int, numbers: np.ndarray) -> np.ndarray:
    return np.stack([np.full(len(numbers), seed), numbers], axis=1).astype(np.uint32)
