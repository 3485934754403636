"""Embeddings, a stack of blocks, and the output layer."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Float, Int

from lmscale.models.attention import Visibility
from lmscale.models.block import Block, Surroundings
from lmscale.models.layers import Norm, dropout, rotary_angles, weight
from lmscale.models.product import full_precision
from lmscale.models.settings import Execution, ModelSettings
from lmscale.parallel.sharding import constrain

Params = dict[str, Any]

_policies = jax.checkpoint_policies
REMAT_POLICIES = {
    "matmuls": _policies.save_from_both_policies(
        _policies.dots_with_no_batch_dims_saveable, _policies.save_only_these_names("attention")
    ),
    "full": _policies.nothing_saveable,
}


def unstack(tree: Any) -> list[Any]:
    """One tree per layer. Unlike indexing, its gradient is a single concatenation."""
    leaves, structure = jax.tree.flatten(tree)
    return [jax.tree.unflatten(structure, layer) for layer in zip(*map(jnp.unstack, leaves), strict=True)]


class Transformer(nn.Module):
    """Tokens to final hidden states.

    `params["layers"]` is one block's tree with a leading axis of layers, whether they run scanned or unrolled.
    A list of blocks' trees (see `unstack`) is accepted too, which spares inference the slicing.
    """

    model: ModelSettings
    execution: Execution = Execution()

    @nn.compact
    def __call__(
        self,
        tokens: Int[Array, "batch length"],
        positions: Int[Array, "batch length"] | None = None,
        visibility: Visibility | None = None,
        caches: Any = None,
        dropout_key: Array | None = None,
    ) -> tuple[Float[Array, "batch length width"], Any]:
        """Also returns the new caches: a list with one per layer, or one stacked cache when scanning."""
        model = self.model
        positions = jnp.arange(tokens.shape[1])[None] if positions is None else positions
        keys = None if dropout_key is None else jax.random.split(dropout_key, model.layers + 1)
        x = dropout(self._embed(tokens, positions), model.dropout, None if keys is None else keys[-1])
        around = Surroundings(
            replace(visibility or Visibility(), positions=positions),
            rotary_angles(model, positions) if model.positions == "rotary" else None,
        )
        with full_precision(self.execution.precision):
            x, caches = self._run_layers(x, around, caches, None if keys is None else keys[:-1])
        if not model.post_norm:
            x = Norm(model.norm, model.norm_epsilon, name="final_norm")(x)
        return x / model.mup_ratio, caches

    def _embed(self, tokens: Array, positions: Array) -> Array:
        model = self.model
        token_std, position_std = {"gpt1": (0.02, 0.02), "gpt2": (0.02, 0.01), "zero_outputs": (1, 1)}[
            model.init
        ]
        table_shape = (model.padded_vocab, model.width)
        table = weight(self, "embedding", table_shape, ("vocab", "embed"), token_std)
        if not model.tied:
            weight(
                self,
                "unembedding",
                table_shape,
                ("vocab", "embed"),
                0 if model.init == "zero_outputs" else 0.02,
            )
        x = constrain(table, "vocab", None)[tokens]
        if model.positions == "learned":
            table = weight(
                self, "position_embedding", (model.context, model.width), (None, "embed"), position_std
            )
            x += constrain(table, None, None)[positions]
        return constrain(x.astype(self.execution.precision), "batch", None, None)

    def _run_layers(
        self, x: Array, around: Surroundings, caches: Any, keys: Array | None
    ) -> tuple[Array, Any]:
        model, execution = self.model, self.execution
        block = Block(model, execution, parent=None)

        def init_layers() -> Params:
            init_keys = jax.random.split(self.make_rng("params"), model.layers)
            stacked = jax.vmap(lambda key: block.init(key, x, around)["params"])(init_keys)
            return nn.meta.add_axis(stacked, 0, {nn.PARTITION_NAME: "layers"})

        params = self.variable("params", "layers", init_layers).value
        if self.is_initializing():
            return x, caches

        # Jitted so that unrolled layers are traced once, not once each.
        @functools.partial(jax.jit, static_argnums=0)
        def layer(window: int | None, x: Array, around: Surroundings, own: tuple[Any, Any, Any]) -> Any:
            around = replace(around, visibility=replace(around.visibility, window=window))
            return block.apply({"params": own[0]}, x, around, *own[1:])

        run: Callable[..., Any] = layer
        if execution.remat != "none":
            policy = REMAT_POLICIES[execution.remat]
            run = jax.checkpoint(layer, policy=policy, static_argnums=(0,), prevent_cse=not execution.scan)

        def run_in_turn(x: Array, layers: tuple[Any, Any, Any]) -> tuple[Array, list[Any]]:
            params, caches, keys = (part if isinstance(part, list) else unstack(part) for part in layers)
            kept = []
            for index, own in enumerate(params):
                x, cache = run(
                    model.window_of(index),
                    x,
                    around,
                    (own, caches[index] if caches else None, keys[index] if keys else None),
                )
                kept.append(cache)
            return x, kept

        if not execution.scan:
            return run_in_turn(x, (params, caches, keys))
        # A window is a compile-time constant, so each turn of the scan runs one dense and one banded layer.
        period = 1 if not model.window else model.layers if model.layers % 2 else 2
        turns = jax.tree.map(lambda leaf: leaf.reshape(-1, period, *leaf.shape[1:]), (params, caches, keys))
        x, kept = jax.lax.scan(run_in_turn, x, turns)
        return x, jax.tree.map(lambda *parts: jnp.stack(parts, 1).reshape(-1, *parts[0].shape[1:]), *kept)


def init_params(model: ModelSettings, key: Array) -> Params:
    """Parameters boxed with their logical axis names; `flax.linen.unbox` gives plain arrays."""
    return Transformer(model).init(key, jnp.zeros((1, 1), jnp.int32))["params"]


def abstract_params(model: ModelSettings) -> Params:
    """The boxed tree's shapes, with nothing allocated."""
    return jax.eval_shape(lambda: init_params(model, jax.random.key(0)))


def output_table(params: Params) -> Float[Array, "padded_vocab width"]:
    return params["unembedding" if "unembedding" in params else "embedding"]


def logits(
    params: Params, hidden: Float[Array, "... width"], live_vocab: int
) -> Float[Array, "... padded_vocab"]:
    """In true float32. Padding rows, and rows that the tokenizer lacks, can never be predicted."""
    table = output_table(params)
    scores = jnp.einsum("...d,vd->...v", hidden.astype(jnp.float32), table, precision="highest")
    return jnp.where(jnp.arange(len(table)) < live_vocab, scores, -jnp.inf)
