"""Embeddings, a stack of blocks, and the output layer."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Float, Int

from lmscale.models.attention import Visibility
from lmscale.models.block import Block, Source, Surroundings
from lmscale.models.inputs import TOKEN_TABLES, embed_tokens
from lmscale.models.layers import Dense, Norm, dropout, rotary_angles, sinusoids, weight
from lmscale.models.lstm import TwoWayLSTM
from lmscale.models.product import full_precision
from lmscale.models.relative import Distances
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


def unstack(tree: Any, layers: int | None = None) -> list[Any]:
    """One tree per layer. Unlike indexing, its gradient is a single concatenation.

    Given the number of `layers`, a stack of one is shared by them all.
    """
    leaves, structure = jax.tree.flatten(tree)
    columns = (jnp.unstack(leaf) * (layers if layers and len(leaf) == 1 else 1) for leaf in leaves)
    return [jax.tree.unflatten(structure, layer) for layer in zip(*columns, strict=True)]


class Trace(NamedTuple):
    """What distillation and a mix of layers read. Each list has an entry for every layer."""

    embedded: Float[Array, "batch length width"]
    states: list[Float[Array, "batch length width"]]
    queries_and_keys: list[tuple[Array, Array]]  # their product is the scores, but for relative positions


class QueryStream(NamedTuple):
    """XLNet's second stream: states that know their place but not its token, and that nothing attends to."""

    start: Float[Array, " width"]
    places: Int[Array, "batch targets"]


class Transformer(nn.Module):
    """Tokens to final hidden states.

    `params["layers"]` is one block's tree with a leading axis of layers, whether they run scanned or unrolled.
    A list of blocks' trees (see `unstack`) is accepted too, which spares inference the slicing.
    An encoder-decoder's encoder lies under `params["encoder"]`, and reads the decoder's token embedding.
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
        *,
        types: Int[Array, "batch length"] | None = None,
        source: Source | None = None,
        memory: Float[Array, "layers batch slots width"] | None = None,
        queries: QueryStream | None = None,
        trace: bool = False,
    ) -> tuple[Float[Array, "batch length width"], Any]:
        """Also returns the new caches (a list with one per layer, or one stacked when scanning), or a `Trace`.

        `memory` holds each layer's inputs before the row, whose keys come first. The states of `queries` follow the
        tokens'. Both need relative positions, which are counted along the row unless there are caches.
        """
        model = self.model
        positions = jnp.arange(tokens.shape[1])[None] if positions is None else positions
        keys = None if dropout_key is None else jax.random.split(dropout_key, model.layers + 1)
        embedded = self._embed(tokens, positions, types, None if keys is None else keys[-1])
        if self.is_initializing() and model.encoder_layers:
            source = Source(embedded, Visibility(causal=False))
        remembered, places, distances = 0 if memory is None else memory.shape[2], None, None
        if queries is not None:
            start, places = queries
            asking = jnp.broadcast_to(start.astype(embedded.dtype), (*places.shape, model.width))
            asking = dropout(asking, model.dropout, None if keys is None else jax.random.fold_in(keys[-1], 1))
            embedded = jnp.concatenate([embedded, asking], axis=1)
        if model.positions == "relative":
            length = tokens.shape[1] if caches is None else model.context
            distances = Distances.along_row(model, length, remembered, types, places)
        around = Surroundings(
            replace(
                visibility or Visibility(causal=model.causal), positions=positions, remembered=remembered
            ),
            rotary_angles(model, positions) if model.positions == "rotary" else None,
            source,
            distances,
            only_asking=embedded.shape[1] - tokens.shape[1],
        )
        with full_precision(self.execution.precision):
            x, kept = self._run_layers(
                embedded, around, (caches, None if keys is None else keys[:-1], memory), trace
            )
        if trace:
            kept = Trace(
                embedded, *map(list, zip(*(kept if isinstance(kept, list) else unstack(kept)), strict=True))
            )
        if not model.post_norm:
            x = Norm(model.norm, model.norm_epsilon, name="final_norm")(x)
        return x / model.mup_ratio, kept

    def _embed(
        self, tokens: Array, positions: Array, types: Array | None, dropout_key: Array | None
    ) -> Array:
        model, width = self.model, self.model.embedding_dim
        token_std, position_std = {"gpt1": (0.02, 0.02), "gpt2": (0.02, 0.01), "zero_outputs": (1, 1)}[
            model.init
        ]
        token_std = width**-0.5 if model.scale_embedding else token_std
        x = embed_tokens(self, model, tokens, token_std, self.execution.precision).vectors
        if model.scale_embedding:
            x *= width**0.5
        if model.positions == "learned":
            table = weight(self, "position_embedding", (model.context, width), (None, "embed"), position_std)
            x += constrain(table, None, None)[positions]
        if model.positions == "sinusoidal":
            x += sinusoids(positions, width)
        if model.segment_rows:
            table = weight(self, "segment_embedding", (model.segment_rows, width), (None, "embed"), token_std)
            x += table[0] if types is None else constrain(table, None, None)[types]
        if model.embedding_norm:
            x = Norm(model.norm, model.norm_epsilon, name="embedding_norm")(x)
        x = dropout(x.astype(self.execution.precision), model.dropout, dropout_key)
        if model.embedding_width:
            x = Dense(model.width, name="embedding_projection")(x)
        return constrain(x, "batch", None, None)

    def _run_layers(
        self, x: Array, around: Surroundings, by_layer: tuple[Any, ...], trace: bool
    ) -> tuple[Array, Any]:
        """`by_layer` has the block's further arguments, each None or with an entry for every layer."""
        model, execution = self.model, self.execution
        block = Block(model, execution, parent=None)

        def init_layers() -> Params:
            init_keys = jax.random.split(self.make_rng("params"), model.layers)
            stacked = jax.vmap(lambda key: block.init(key, x, around)["params"])(init_keys)
            stacked |= {part: jax.tree.map(lambda x: x[:1], stacked[part]) for part in model.shared_parts}
            return nn.meta.add_axis(stacked, 0, {nn.PARTITION_NAME: "layers"})

        params = self.variable("params", "layers", init_layers).value
        if self.is_initializing():
            return x, None

        # Jitted so that unrolled layers are traced once, not once each.
        @functools.partial(jax.jit, static_argnums=0)
        def layer(window: int | None, x: Array, around: Surroundings, own: tuple[Any, ...]) -> Any:
            around = replace(around, visibility=replace(around.visibility, window=window))
            if not trace:
                return block.apply({"params": own[0]}, x, around, *own[1:])
            (x, _), sown = block.apply({"params": own[0]}, x, around, *own[1:], mutable="trace")
            return x, (x, *sown["trace"]["attention"]["queries_and_keys"])

        run: Callable[..., Any] = layer
        if execution.remat != "none":
            policy = REMAT_POLICIES[execution.remat]
            run = jax.checkpoint(layer, policy=policy, static_argnums=(0,), prevent_cse=not execution.scan)

        def run_in_turn(count: int, x: Array, layers: tuple[Any, ...]) -> tuple[Array, list[Any]]:
            parts = [part if isinstance(part, list) else unstack(part, count) for part in layers]
            kept = []
            for index, own in enumerate(zip(*(part or [None] * count for part in parts), strict=True)):
                x, cache = run(model.window_of(index), x, around, own)
                kept.append(cache)
            return x, kept

        if not execution.scan:
            return run_in_turn(model.layers, x, (params, *by_layer))
        # A window is a compile-time constant, so each turn of the scan runs one dense and one banded layer.
        period = 1 if not model.window else model.layers if model.layers % 2 else 2
        shared = {part: params[part] for part in model.shared_parts}
        own = {part: tree for part, tree in params.items() if part not in shared}
        turns = jax.tree.map(lambda leaf: leaf.reshape(-1, period, *leaf.shape[1:]), (own, *by_layer))
        x, kept = jax.lax.scan(
            lambda x, turn: run_in_turn(period, x, (turn[0] | shared, *turn[1:])),
            x,
            turns,
            length=model.layers // period,
        )
        return x, jax.tree.map(lambda *parts: jnp.stack(parts, 1).reshape(-1, *parts[0].shape[1:]), *kept)


def encode(
    model: ModelSettings,
    execution: Execution,
    params: Params,
    rows: Mapping[str, Array],
    dropout_key: Array | None = None,
    *,
    source: Source | None = None,
    trace: bool = False,
) -> tuple[Float[Array, "batch length width"], Trace]:
    """Runs any stack over packed rows. The trace is only there if asked for.

    `rows` holds "tokens", and optionally "positions", "types" (which text of a pair) and "segments": runs of
    equal ids that see only themselves, one for each example and one for the padding.
    """
    if model.is_lstm:
        lstm = TwoWayLSTM(model, execution)
        embedded, *states = lstm.apply({"params": params}, rows["tokens"], rows.get("segments"), dropout_key)
        return states[-1], Trace(embedded, states, [])  # type: ignore[return-value, arg-type]
    return Transformer(model, execution).apply(  # type: ignore[return-value]
        {"params": params},
        rows["tokens"],
        rows.get("positions"),
        Visibility(causal=model.causal, segments=rows.get("segments")),
        dropout_key=dropout_key,
        types=rows.get("types"),
        source=source,
        trace=trace,
    )


def encoder_params(params: Params) -> Params:
    """The tree with which `model.encoder` runs."""
    return params["encoder"] | {name: params[name] for name in TOKEN_TABLES if name in params}


def init_params(model: ModelSettings, key: Array) -> Params:
    """Parameters boxed with their logical axis names; `flax.linen.unbox` gives plain arrays."""
    params = (TwoWayLSTM if model.is_lstm else Transformer)(model).init(key, jnp.zeros((1, 1), jnp.int32))[
        "params"
    ]
    if model.encoder_layers:
        encoder = init_params(model.encoder, jax.random.fold_in(key, 1))
        params["encoder"] = {name: tree for name, tree in encoder.items() if name not in TOKEN_TABLES}
    return params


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
