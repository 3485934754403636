"""XLNet's objective: the last tokens of a random order, each predicted from those before it by a second stream."""

from dataclasses import dataclass
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from lmscale.data.corpus import PADDING
from lmscale.errors import UserError
from lmscale.models.attention import Visibility
from lmscale.models.heads import with_bias
from lmscale.models.layers import Named
from lmscale.models.settings import ModelSettings
from lmscale.models.transformer import Params, QueryStream, init_params, output_table
from lmscale.objectives.base import Batch
from lmscale.objectives.method import HeldOut, Method, unigram_loss
from lmscale.objectives.permutations import Permutations, remembered_part
from lmscale.objectives.remembering import Memory, Prediction, Remembering
from lmscale.objectives.settings import ObjectiveSettings
from lmscale.objectives.stretches import Stretches
from lmscale.scaling.accounting import Workload, count_params, flops_per_token


@dataclass(frozen=True)
class PermutedLM(Remembering):
    """Its batches are those of `Permutations`."""

    def init_params(self, key: Array) -> Params:
        start = 0.02 * jax.random.normal(jax.random.fold_in(key, 1), (self.model.width,))
        bias = jnp.zeros(self.model.padded_vocab)
        aides = {"query_start": Named(start, (None,)), "output_bias": Named(bias, ("vocab",))}
        return init_params(self.model, key) | {"aides": aides}

    def predict(self, params: Params, batch: Batch, memory: Memory | None, key: Array | None) -> Prediction:
        length, aides = batch["tokens"].shape[1], params["aides"]
        visibility = Visibility(causal=False, mask=self._mask(batch, memory))
        kept = remembered_part(length, bool(self.model.segment_types))
        queries = QueryStream(aides["query_start"], batch["places"])
        hidden, memory = self.run(params, batch, memory, key, visibility, kept, queries)
        return Prediction(*with_bias(hidden[:, length:], output_table(params), aides["output_bias"]), memory)

    def _mask(self, batch: Batch, memory: Memory | None) -> Array:
        def of_both_streams(name: str, lower: int) -> Array:
            of_targets = jnp.take_along_axis(batch[name], batch["places"], axis=1)
            return jnp.hstack([batch[name], of_targets - lower])[..., None]

        key_ranks = jnp.pad(batch["ranks"], ((0, 0), (self.model.memory or 0, 0)))
        earlier = key_ranks[:, None] <= of_both_streams("ranks", lower=1)
        return earlier & (self.key_segments(batch, memory)[:, None] == of_both_streams("segments", lower=0))


class PermutedOrder(Method):
    @staticmethod
    def workload(model: ModelSettings, settings: ObjectiveSettings) -> Workload:
        if model.causal or model.positions != "relative" or model.embedding_width or model.window:
            raise UserError(
                "objective.name=permuted needs model.causal=False and model.positions=relative, "
                "and neither model.embedding_width nor model.window."
            )
        one_in, slots = settings.permutation.one_in, model.memory or 0

        def flops(length: int) -> float:
            share = length // one_in / length
            return flops_per_token(model, length, predicted=share, remembered=slots, queries=share)

        others = model.width + model.vocab
        return Workload(count_params(model), flops, others, activations=1 + 1 / one_in, remembered=slots)

    @cached_property
    def objective(self) -> PermutedLM:
        return PermutedLM(self.model, self.execution, self.corpus.tokenizer.vocab_size, self.batch_size)

    def train_rows(self, numbers: np.ndarray, length: int, progress: float) -> Batch:
        permutations, stretches = self._readers(length)
        text, places = stretches.train(self.seed, numbers)
        numbers = np.maximum(numbers, 0)
        other = self.corpus.train_rows(~self.seed, permutations.window - 1, numbers)
        return {**permutations.batch(self.seed, numbers, text, other), **places}

    def held_out(self, most_tokens: int) -> HeldOut:
        """Here a pair's second text always continues its first."""
        permutations, stretches = self._readers(self.length)
        stretched = stretches.held_out(most_tokens * stretches.stride // self.length)
        text = stretched.reshape(-1, permutations.window)
        batch = permutations.batch(0, np.arange(len(text)), text, text)
        loss = unigram_loss(batch["targets"][batch["targets"] != PADDING])
        rows = {name: x.reshape(*stretched.shape[:2], -1) for name, x in batch.items()}
        return HeldOut(rows, {"val_loss": loss}, int(np.sum(text != PADDING)))

    def _readers(self, length: int) -> tuple[Permutations, Stretches]:
        pairs, remembers = bool(self.model.segment_types), bool(self.model.memory)
        permutations = Permutations(
            self.settings.permutation, self.corpus.tokenizer, length, pairs, remembers, self.isolate_documents
        )
        lanes = self.batch_size if remembers else None
        return permutations, Stretches(self.corpus, lanes, permutations.stride, permutations.window)


METHOD = PermutedOrder
