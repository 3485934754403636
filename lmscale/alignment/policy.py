"""A decoder under training, beside the frozen one that it started from."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from lmscale.models.attention import Visibility
from lmscale.models.heads import init_heads
from lmscale.models.parts import split
from lmscale.models.settings import Execution, ModelSettings
from lmscale.models.transformer import Params, Transformer, init_params, output_table
from lmscale.nested import merge
from lmscale.objectives.base import Batch, Variables
from lmscale.objectives.cross_entropy import chunk_tokens, token_losses


@dataclass(frozen=True)
class Decoder:
    model: ModelSettings
    execution: Execution
    vocab: int  # the rows that the softmax runs over
    output_precision: str

    def states(
        self, params: Params, rows: Batch, key: Array | None = None
    ) -> Float[Array, "rows length width"]:
        """Where rows have "part", an answer also sees the prompt that many segments before it."""
        visibility = Visibility(segments=rows.get("segments"))
        if "part" in rows:
            queries, keys = rows["segments"][:, :, None], rows["segments"][:, None]
            visibility = Visibility(mask=(keys == queries) | (keys == queries - rows["part"][:, :, None]))
        hidden, _ = Transformer(self.model, self.execution).apply(
            {"params": params}, rows["tokens"], rows.get("positions"), visibility, dropout_key=key
        )
        return hidden

    def logprobs(
        self, params: Params, states: Array, targets: Int[Array, "rows length"], temperature: float = 1.0
    ) -> Float[Array, "rows length"]:
        """Zero where a target is IGNORED."""
        chunk = chunk_tokens(self.execution.platform, self.model.padded_vocab)
        states = states.astype(self.output_precision) / temperature
        return -token_losses(states, output_table(params), targets, self.vocab, chunk)


@dataclass(frozen=True)
class Policy(Decoder):
    """The frozen tree is the whole starting model. Under LoRA the policy reads it too, so there is one copy."""

    frozen: ModelSettings | None = None

    def init(self, key: Array, **beside: Params) -> Variables:
        body = init_params(self.model, key)
        trained = split(body, "lora")[0] if self.model.lora_rank else body
        return Variables(trained | beside, init_params(self.frozen, key) if self.frozen else None)

    def weights(self, variables: Variables) -> Params:
        return merge(variables.frozen, variables.params)

    def zero_head(self, key: Array, name: str) -> Params:
        """One output, which starts at zero for every input."""
        heads = init_heads(self.model, key, {name: 1})
        return heads | {name: jax.tree.map(jnp.zeros_like, heads[name])}

    @property
    def reference(self) -> Decoder:
        assert self.frozen, "this policy keeps no reference"
        return Decoder(self.frozen, self.execution, self.vocab, self.output_precision)

    @property
    def exact(self) -> "Policy":
        """For scores, which are computed with a float32 output layer."""
        return replace(self, output_precision="float32")


def sums_by_text(rows: Batch, values: Float[Array, "rows length"]) -> Float[Array, "rows slots parts"]:
    places = jnp.arange(values.shape[1])
    inside = (rows["first"][..., None] <= places) & (places <= rows["last"][..., None])
    return jnp.where(inside, values[:, None, None], 0).sum(-1)
