"""Next-token prediction on packed documents."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from lmscale.models.attention import Visibility
from lmscale.models.settings import Execution, ModelSettings
from lmscale.models.transformer import Params, Transformer, init_params, output_table
from lmscale.objectives.base import Batch, Term, Variables
from lmscale.objectives.cross_entropy import IGNORED, chunk_tokens, summed_cross_entropy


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
        return {"next_token": self._term(variables.params, batch, key, self.execution.precision)}, None

    def held_out(self, variables: Variables, batch: Batch) -> Term:
        """Without dropout, and with a float32 output layer."""
        return self._term(variables.params, batch, None, "float32")

    def _term(self, params: Params, batch: Batch, dropout_key: Array | None, output_precision: str) -> Term:
        hidden, _ = Transformer(self.model, self.execution).apply(
            {"params": params},
            batch["inputs"],
            batch.get("positions"),
            Visibility(segments=batch.get("segments")),
            dropout_key=dropout_key,
        )
        chunk = chunk_tokens(self.execution.platform, self.model.padded_vocab)
        targets = batch["targets"]
        loss = summed_cross_entropy(hidden.astype(output_precision), output_table(params), targets, self.live_vocab, chunk)
        return Term(loss, jnp.sum(targets != IGNORED))
