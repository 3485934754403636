"""What sits on a stack's final states. A run keeps each head under `params["heads"][name]`.

masked    predicts tokens through the output layer
replaced  one logit a token: is it a replacement?
pooler    what a text's state passes through on its way to the next three, if `model.pooler` is set
pair      two logits: the texts follow one another, or do not
classes   a logit for each class, or one number
choice    one logit for each candidate
tokens    a logit for each token and tag
span      two logits a token: an answer starts here, and ends here
"""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Float, Int

from lmscale.models.layers import ACTIVATIONS, Dense, Norm, dropout, weight
from lmscale.models.settings import ModelSettings
from lmscale.models.transformer import Params, output_table

OUTPUTS = {"pair": 2, "choice": 1, "span": 2}
POOLED = ("pair", "classes", "choice")
_BIAS_COLUMNS = 8  # one would do, but accelerators want widths that are a multiple of 8


class Masked(nn.Module):
    model: ModelSettings

    @nn.compact
    def __call__(self, x: Array) -> tuple[Array, Array]:
        model = self.model
        x = ACTIVATIONS[model.activation](Dense(model.output_dim, name="dense")(x))
        bias = weight(self, "bias", (model.padded_vocab,), ("vocab",), 0)
        return Norm(model.norm, model.norm_epsilon, name="norm")(x), bias


class Replaced(nn.Module):
    model: ModelSettings

    @nn.compact
    def __call__(self, x: Array) -> Array:
        x = ACTIVATIONS[self.model.activation](Dense(self.model.width, name="dense")(x))
        return Dense(1, name="out")(x.astype(jnp.float32))


def init_heads(model: ModelSettings, key: Array, wanted: Mapping[str, int | None]) -> Params:
    """Boxed parameters. `wanted` gives each head's number of outputs, or None where its kind decides."""
    pooled = model.pooler and any(name in POOLED for name in wanted)
    return {
        name: _module(model, name, outputs).init(jax.random.fold_in(key, index), jnp.zeros(model.width))[
            "params"
        ]
        for index, (name, outputs) in enumerate([*wanted.items(), *[("pooler", None)] * bool(pooled)])
    }


def _module(model: ModelSettings, name: str, outputs: int | None = None) -> nn.Module:
    if name in ("masked", "replaced"):
        return Masked(model) if name == "masked" else Replaced(model)
    return Dense(model.width if name == "pooler" else outputs or OUTPUTS[name])


def apply_head(
    model: ModelSettings,
    heads: Params,
    name: str,
    states: Float[Array, "... width"],
    key: Array | None = None,
) -> Float[Array, "... outputs"]:
    """Float32 logits of any head but "masked". `key` turns dropout on."""

    def run(name: str, x: Array) -> Array:
        outputs = len(heads[name]["bias"]) if "bias" in heads[name] else None
        return _module(model, name, outputs).apply({"params": heads[name]}, x)  # type: ignore[return-value]

    if name == "replaced":
        return run(name, states)
    if name in POOLED and model.pooler:
        states = ACTIVATIONS[model.pooler](run("pooler", states))
    return run(name, dropout(states.astype(jnp.float32), model.dropout, key))


def states_at(states: Float[Array, "rows length ..."], places: Int[Array, "rows ..."]) -> Array:
    """Each row's states at its own places. Zero at a place outside the row, such as padding's -1."""
    return jax.vmap(lambda row, own: row.at[own].get(mode="fill", fill_value=0, wrap_negative_indices=False))(
        states, places
    )


def masked_output(
    model: ModelSettings, params: Params, head: Params, states: Float[Array, "... width"]
) -> tuple[Array, Array]:
    """States and a table whose product is the logits. The bias is a column of it, so one output layer serves all."""
    hidden, bias = Masked(model).apply({"params": head}, states)
    return with_bias(hidden, output_table(params), bias)  # type: ignore[arg-type]


def with_bias(hidden: Array, table: Array, bias: Array) -> tuple[Array, Array]:
    ones = jnp.ones((*hidden.shape[:-1], _BIAS_COLUMNS), hidden.dtype)
    columns = jnp.pad(bias[:, None], ((0, 0), (0, _BIAS_COLUMNS - 1)))
    return jnp.concatenate([hidden, ones], axis=-1), jnp.concatenate([table, columns], axis=-1)
