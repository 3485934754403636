"""ELMo's objective: two language models, one reading each way, that share their input and output layers."""

from dataclasses import dataclass
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from lmscale.data import whole_units
from lmscale.data.corpus import PADDING
from lmscale.errors import UserError
from lmscale.models.heads import with_bias
from lmscale.models.layers import Named, dropout
from lmscale.models.settings import Execution, ModelSettings
from lmscale.models.transformer import encode, init_params, output_table
from lmscale.objectives.base import Batch, Tally, Term, Variables
from lmscale.objectives.cross_entropy import IGNORED, chunk_tokens, row_losses, summed_cross_entropy
from lmscale.objectives.method import HeldOut, Method, unigram_loss
from lmscale.objectives.settings import ObjectiveSettings
from lmscale.scaling.accounting import Workload, count_params, flops_per_token


@dataclass(frozen=True)
class TwoWayLM:
    """A batch's "targets" have two for each token: the word after it, and the word before it."""

    model: ModelSettings
    execution: Execution
    live_vocab: int

    def init(self, key: Array) -> Variables:
        bias = Named(jnp.zeros(self.model.padded_vocab), ("vocab",))
        return Variables(init_params(self.model, key) | {"aides": {"output_bias": bias}})

    def terms(self, variables: Variables, batch: Batch, key: Array) -> tuple[dict[str, Term], None]:
        inner, outer = jax.random.split(key)
        states = dropout(self._states(variables, batch, inner), self.model.dropout, outer)
        loss = summed_cross_entropy(*self._output(variables, batch, states))
        return {"neighbour": Term(loss, jnp.sum(batch["targets"] != IGNORED))}, None

    def held_out(self, variables: Variables, batch: Batch) -> dict[str, Tally]:
        losses = row_losses(
            *self._output(variables, batch, self._states(variables, batch).astype(jnp.float32))
        )
        return {"val_loss": Tally(losses, jnp.sum(batch["targets"] != IGNORED, axis=1))}

    def _states(self, variables: Variables, batch: Batch, key: Array | None = None) -> Array:
        states, _ = encode(self.model, self.execution, variables.params, batch, key)
        return states.reshape(len(states), -1, self.model.output_dim)

    def _output(
        self, variables: Variables, batch: Batch, states: Array
    ) -> tuple[Array, Array, Array, int, int]:
        hidden, table = with_bias(
            states, output_table(variables.params), variables.params["aides"]["output_bias"]
        )
        chunk = chunk_tokens(self.execution.platform, self.model.padded_vocab)
        return hidden, table, batch["targets"], self.live_vocab, chunk


class TwoWay(Method):
    @staticmethod
    def workload(model: ModelSettings, settings: ObjectiveSettings) -> Workload:
        if not model.is_lstm:
            raise UserError("objective.name=two_way needs model.body=lstm or ordered_lstm.")
        return Workload(
            count_params(model), lambda length: flops_per_token(model, length, predicted=2), model.vocab
        )

    @cached_property
    def objective(self) -> TwoWayLM:
        return TwoWayLM(self.model, self.execution, self.corpus.tokenizer.vocab_size)

    def train_rows(self, numbers: np.ndarray, length: int, progress: float) -> Batch:
        return self.make_batch(self.text_rows(numbers, length))

    def held_out(self, most_tokens: int) -> HeldOut:
        batch = self.make_batch(self.corpus.validation_rows(self.length, most_tokens))
        real = batch["targets"][batch["targets"] != IGNORED]
        return HeldOut(batch, {"val_loss": unigram_loss(real)}, len(real) // 2)

    def make_batch(self, rows: Int[np.ndarray, "rows length_plus_one"]) -> Batch:
        """A word that is a run of bytes is read as one, and predicted as the unknown word."""
        # The row's extra token only tells whether its last word is whole.
        ends = ~self._continues[rows[:, 1:]]
        rows = rows[:, :-1]
        words = np.where(self._continues[rows] | ~ends, whole_units.UNKNOWN, rows)
        opens = (rows == self.corpus.tokenizer.end_id) & self.isolate_documents
        segments = np.where(rows == PADDING, PADDING, opens.cumsum(1, dtype=np.int32))
        meets = ends[:, :-1] & (rows[:, 1:] != PADDING)
        targets = np.full((*rows.shape, 2), IGNORED, np.int32)
        targets[:, :-1, 0] = np.where(meets, words[:, 1:], IGNORED)
        targets[:, 1:, 1] = np.where(meets & ~opens[:, 1:], words[:, :-1], IGNORED)
        return {
            "tokens": np.maximum(rows, 0),
            "segments": segments,
            "targets": targets.reshape(len(rows), -1),
        }

    @cached_property
    def _continues(self) -> np.ndarray:
        """By id; the last entry is what PADDING finds."""
        return np.append(
            whole_units.continuations(self.corpus.tokenizer) & (self.model.input == "characters"), False
        )


METHOD = TwoWay
