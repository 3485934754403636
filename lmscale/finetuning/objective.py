"""A task's loss on any body, with whichever part of it is trained."""

import functools
from dataclasses import dataclass, replace
from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from lmscale.finetuning.packing import Packing
from lmscale.finetuning.planning import execution_for
from lmscale.finetuning.shapes.base import Shape
from lmscale.models import parts
from lmscale.models.heads import apply_head, init_heads
from lmscale.models.layers import Named
from lmscale.models.settings import Execution, ModelSettings
from lmscale.models.transformer import Params, Trace, encode, init_params, output_table
from lmscale.nested import merge
from lmscale.objectives.base import Batch, Tally, Term, Variables
from lmscale.objectives.cross_entropy import IGNORED, chunk_tokens, row_losses, summed_cross_entropy
from lmscale.objectives.seq2seq import decoder_states

Trained = Literal["all", "head", "mix", "adapters", "lora"]
MIX = "mix"  # its name among the heads


@dataclass(frozen=True)
class TaskObjective:
    model: ModelSettings
    execution: Execution
    shape: Shape
    summary: str  # from the template
    live_vocab: int
    trained: parts.Trained = "all"
    mixes: bool = False  # the head reads a mix of all layers
    lm_weight: float = 0.0

    def init(self, key: Array) -> Variables:
        wanted = {self.shape.head: len(self.shape.labels) or None} if self.shape.head else {}
        heads = init_heads(self.model, jax.random.fold_in(key, 2), wanted)
        if self.mixes:
            layers = self.model.layers + 1
            heads[MIX] = {"weights": Named(jnp.zeros(layers), (None,)), "scale": Named(jnp.ones(1), (None,))}
        return Variables(*parts.split({**init_params(self.model, key), "heads": heads}, self.trained))

    def on(self, packing: Packing) -> "TaskObjective":
        return replace(self, execution=execution_for(self.execution, packing))

    def states(
        self, params: Params, rows: Batch, key: Array | None = None
    ) -> Float[Array, "rows length width"]:
        """What the head reads. A frozen body gives features, so it runs without dropout."""
        key = None if self.trained == "head" else key
        if self.model.encoder_layers:
            return decoder_states(self.model, self.execution, params, rows, key)
        states, trace = encode(self.model, self.execution, params, rows, key, trace=self.mixes)
        return mix_layers(params["heads"][MIX], trace) if self.mixes else states

    def logits(self, params: Params, states: Array, rows: Batch, key: Array | None = None) -> Array:
        head = functools.partial(apply_head, self.model, params["heads"], str(self.shape.head), key=key)
        if self.model.is_lstm and not self.shape.per_token:
            # The half that reads forwards has seen a whole text only at its end.
            half, row = self.model.width // 2, jnp.arange(len(states))[:, None, None]
            first = jnp.where(rows["first"] < 0, states.shape[1], rows["first"])
            states = states.at[row, first, :half].set(states[row, rows["last"], :half], mode="drop")
        return self.shape.logits(head, states, {**rows, "summary": rows[self.summary]})

    def terms(self, variables: Variables, batch: Batch, key: Array) -> tuple[dict[str, Term], None]:
        params, keys, terms = merge(variables.frozen, variables.params), jax.random.split(key), {}
        states = self.states(params, batch, keys[0])
        if self.shape.head:
            losses, counts = self.shape.losses(self.logits(params, states, batch, keys[1]), batch)
            terms["task"] = Term(losses.sum(), counts.sum())
        if "targets" in batch:
            loss = summed_cross_entropy(states, *self._output(params, batch))
            weight = self.lm_weight if self.shape.head else 1.0
            terms["next_token"] = Term(loss, jnp.sum(batch["targets"] != IGNORED), weight)
        return terms, None

    def held_out(self, variables: Variables, batch: Batch) -> tuple[Tally, Array | None]:
        """The task's own loss, and the head's logits."""
        params = merge(variables.frozen, variables.params)
        states = self.states(params, batch).astype(jnp.float32)
        if self.shape.head:
            logits = self.logits(params, states, batch)
            return self.shape.losses(logits, batch), logits
        return Tally(
            row_losses(states, *self._output(params, batch)), (batch["targets"] != IGNORED).sum(1)
        ), None

    def _output(self, params: Params, batch: Batch) -> tuple[Array, Array, int, int]:
        chunk = chunk_tokens(self.execution.platform, self.model.padded_vocab)
        return output_table(params), batch["targets"], self.live_vocab, chunk


def mix_layers(mix: Params, trace: Trace) -> Array:
    """ELMo's scalar mix, of layers that are each normalised first, since their sizes differ widely."""
    centred = (x - x.mean(-1, keepdims=True, dtype=jnp.float32) for x in (trace.embedded, *trace.states))
    layers = (x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-5) for x in centred)
    shares = mix["scale"] * jax.nn.softmax(mix["weights"])
    return functools.reduce(jnp.add, (share * layer for share, layer in zip(shares, layers, strict=True)))
