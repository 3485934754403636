"""Next-token prediction on packed documents."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from lmscale.data.corpus import PADDING, Corpus
from lmscale.errors import UserError
from lmscale.models.attention import Visibility
from lmscale.models.settings import Execution, ModelSettings
from lmscale.models.transformer import Transformer, init_params, output_table
from lmscale.objectives.base import Batch, Tally, Term, Variables
from lmscale.objectives.cross_entropy import IGNORED, chunk_tokens, row_losses, summed_cross_entropy
from lmscale.objectives.method import HeldOut, Method, unigram_loss
from lmscale.objectives.settings import ObjectiveSettings
from lmscale.scaling.accounting import Workload


@dataclass(frozen=True)
class CausalLM:
    model: ModelSettings
    execution: Execution
    live_vocab: int  # the tokenizer's size
    isolate_at: int | None = None  # the token that starts a document, if attention is not to cross it

    def init(self, key: Array) -> Variables:
        return Variables(init_params(self.model, key))

    def make_batch(self, rows: Int[np.ndarray, "rows length_plus_one"]) -> Batch:
        """Each token predicts the next. Padding is -1, and predicts and is predicted by nothing."""
        batch = {"inputs": np.maximum(rows[:, :-1], 0), "targets": rows[:, 1:]}
        if self.isolate_at is not None:
            # A document's last token predicts the separator, which opens the next: never the next one's text.
            starts = rows[:, :-1] == self.isolate_at
            starts[:, 0] = True
            index = np.arange(starts.shape[1], dtype=np.int32)
            batch["positions"] = index - np.maximum.accumulate(np.where(starts, index, 0), axis=1)
            batch["segments"] = starts.cumsum(axis=1, dtype=np.int32)
        return batch

    def terms(self, variables: Variables, batch: Batch, key: Array) -> tuple[dict[str, Term], None]:
        loss = summed_cross_entropy(self._hidden(variables, batch, key), *self._output(variables, batch))
        return {"next_token": Term(loss, jnp.sum(batch["targets"] != IGNORED))}, None

    def held_out(self, variables: Variables, batch: Batch) -> dict[str, Tally]:
        losses = row_losses(
            self._hidden(variables, batch).astype(jnp.float32), *self._output(variables, batch)
        )
        return {
            "val_loss": Tally(losses, jnp.sum(batch["targets"] != IGNORED, axis=1)),
            "val_bits_per_byte": Tally(losses, batch["bytes"] * math.log(2)),
        }

    def _hidden(self, variables: Variables, batch: Batch, dropout_key: Array | None = None) -> Array:
        hidden, _ = Transformer(self.model, self.execution).apply(
            {"params": variables.params},
            batch["inputs"],
            batch.get("positions"),
            Visibility(segments=batch.get("segments")),
            dropout_key=dropout_key,
        )
        return hidden

    def _output(self, variables: Variables, batch: Batch) -> tuple[Array, Array, int, int]:
        chunk = chunk_tokens(self.execution.platform, self.model.padded_vocab)
        return output_table(variables.params), batch["targets"], self.live_vocab, chunk


class NextToken(Method):
    @staticmethod
    def workload(model: ModelSettings, settings: ObjectiveSettings) -> Workload:
        if not model.causal or model.encoder_layers:
            raise UserError(
                "objective.name=causal needs a decoder: model.causal, and no model.encoder_layers."
            )
        return Workload.of(model)

    @cached_property
    def objective(self) -> CausalLM:
        corpus, tokenizer = self.corpus, self.corpus.tokenizer
        if not self.isolate_documents:
            return CausalLM(self.model, self.execution, tokenizer.vocab_size)
        execution = replace(self.execution, most_segments=corpus.most_documents_in_a_row(self.length))
        return CausalLM(self.model, execution, tokenizer.vocab_size, tokenizer.end_id)

    def train_rows(self, numbers: np.ndarray, length: int, progress: float) -> Batch:
        return self.objective.make_batch(self.text_rows(numbers, length))

    def held_out(self, most_tokens: int) -> HeldOut:
        rows = self.corpus.validation_rows(self.length, most_tokens)
        return held_out_text(self.corpus, self.objective.make_batch(rows))


def held_out_text(corpus: Corpus, batch: Batch) -> HeldOut:
    """The batch with each row's "bytes" of "targets", and what a unigram model scores on them."""
    targets = batch["targets"]
    real = targets[targets != PADDING]
    sizes = np.where(targets != PADDING, corpus.byte_lengths[targets], 0).sum(axis=-1)
    loss = unigram_loss(real)
    per_byte = loss * len(real) / (sizes.sum() * math.log(2) or math.nan)
    baselines = {"val_loss": loss, "val_bits_per_byte": per_byte}
    return HeldOut({**batch, "bytes": sizes.astype(np.float32)}, baselines, len(real))


METHOD = NextToken
