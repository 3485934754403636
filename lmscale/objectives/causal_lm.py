"""Next-token prediction on packed documents."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from lmscale.models.attention import Visibility
from lmscale.models.settings import Execution, ModelSettings
from lmscale.models.transformer import Transformer, init_params, output_table
from lmscale.objectives.base import Batch, Term, Variables
from lmscale.objectives.cross_entropy import IGNORED, chunk_tokens, row_losses, summed_cross_entropy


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

    def held_out(self, variables: Variables, batch: Batch) -> Float[Array, " rows"]:
        """Each row's summed loss, without dropout and with a float32 output layer."""
        return row_losses(self._hidden(variables, batch).astype(jnp.float32), *self._output(variables, batch))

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
