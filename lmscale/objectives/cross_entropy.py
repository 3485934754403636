"""The output layer and its loss, a chunk of tokens at a time, so that the logits of a batch never exist at once."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int

from lmscale.models.product import transposed_product
from lmscale.parallel.sharding import partition_spec

IGNORED = -1


def chunk_tokens(platform: str, vocab: int) -> int:
    """Tokens per chunk on one device: enough to outweigh reading the table, and on a CPU few enough for its cache."""
    return max(512, (2**20 if platform == "cpu" else 2**28) // vocab)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3, 4))
def summed_cross_entropy(
    hidden: Float[Array, "batch length width"],
    table: Float[Array, "padded_vocab width"],
    targets: Int[Array, "batch length"],
    live_vocab: int,
    chunk: int,
) -> Float[Array, ""]:
    """Summed over the targets that are not IGNORED, with the softmax over the table's first `live_vocab` rows.

    Logits have the type of `hidden`; the softmax and the sums are float32.
    """
    return row_losses(hidden, table, targets, live_vocab, chunk).sum()


def row_losses(
    hidden: Array, table: Array, targets: Array, live_vocab: int, chunk: int
) -> Float[Array, " batch"]:
    """The same for each row, where no gradient is needed."""
    return token_losses(hidden, table, targets, live_vocab, chunk).sum(-1)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3, 4))
def token_losses(
    hidden: Array, table: Array, targets: Array, live_vocab: int, chunk: int
) -> Float[Array, "batch length"]:
    """The same for each token, zero where it is IGNORED, for a loss that is no plain sum of them."""
    return _sharded(hidden, table, targets, live_vocab, chunk, with_gradients=False)[0]


def best_tokens(hidden: Array, table: Array, live_vocab: int) -> Int[Array, "batch length"]:
    """The likeliest token at each place, in float32, a position at a time so that few logits exist at once."""

    def best(states: Array) -> Array:
        logits = jnp.einsum("bd,vd->bv", states.astype(jnp.float32), table, precision="highest")
        return jnp.where(jnp.arange(len(table)) < live_vocab, logits, -jnp.inf).argmax(-1)

    return jax.lax.map(best, hidden.swapaxes(0, 1), batch_size=16).T


def _forward(hidden: Array, table: Array, targets: Array, live_vocab: int, chunk: int) -> tuple[Array, Any]:
    # The gradient is taken while each chunk's logits are at hand, which costs neither memory nor a second product.
    losses, gradients = _sharded(hidden, table, targets, live_vocab, chunk, with_gradients=True)
    return losses.sum(), gradients


def _backward(live_vocab: int, chunk: int, gradients: tuple[Array, Array], scale: Array) -> tuple[Any, ...]:
    return *((scale * gradient).astype(gradient.dtype) for gradient in gradients), None


def _tokens_forward(hidden: Array, table: Array, targets: Array, live_vocab: int, chunk: int) -> Any:
    losses, (slopes, _) = _sharded(hidden, table, targets, live_vocab, chunk, with_gradients=True)
    return losses, (slopes, hidden, table, targets)


def _tokens_backward(live_vocab: int, chunk: int, kept: Any, scales: Array) -> tuple[Any, ...]:
    # Only the table's gradient needs the logits again, and the compiler drops it if the table is frozen.
    slopes, hidden, table, targets = kept
    _, (_, table_gradient) = _sharded(hidden, table, targets, live_vocab, chunk, True, scales)
    return (scales[..., None] * slopes).astype(slopes.dtype), table_gradient, None


summed_cross_entropy.defvjp(_forward, _backward)
token_losses.defvjp(_tokens_forward, _tokens_backward)


def _sharded(
    hidden: Array,
    table: Array,
    targets: Array,
    live_vocab: int,
    chunk: int,
    with_gradients: bool,
    scales: Array | None = None,  # of each token's share in the gradients
) -> Any:
    """Each device scores its own rows against its own part of the vocabulary; logits never travel."""
    mesh = jax.sharding.get_abstract_mesh()
    rows = partition_spec(hidden.shape[:1], ("batch",), mesh)[0]
    vocab = partition_spec(table.shape[:1], ("vocab",), mesh)[0]
    local = functools.partial(
        _on_one_device,
        live_vocab=live_vocab,
        chunk=chunk,
        with_gradients=with_gradients,
        rows=rows or (),
        vocab=vocab or (),
    )
    if mesh.size > 1:
        by_rows, by_vocab = PartitionSpec(rows), PartitionSpec(vocab)
        out_specs = (by_rows, (by_rows, by_vocab) if with_gradients else None)
        local = jax.shard_map(
            local, in_specs=(by_rows, by_vocab, by_rows, by_rows), out_specs=out_specs, check_vma=False
        )
    scales = jnp.where(targets != IGNORED, 1.0 if scales is None else scales, 0)
    return local(hidden, table.astype(hidden.dtype), targets, scales)


def _on_one_device(
    hidden: Array,
    table: Array,
    targets: Array,
    scales: Array,
    *,
    live_vocab: int,
    chunk: int,
    with_gradients: bool,
    rows: Any,
    vocab: Any,
) -> Any:
    """`rows` and `vocab` are the mesh axes over which the tokens and the table are split."""
    ids = jnp.arange(len(table)) + (jax.lax.axis_index(vocab) * len(table) if vocab else 0)
    dot = functools.partial(jnp.einsum, precision="highest" if hidden.dtype == jnp.float32 else None)

    def one_chunk(table_gradient: Array | None, inputs: tuple[Array, ...]) -> tuple[Array | None, Any]:
        states, wanted, scale = inputs
        logits = jnp.where(ids < live_vocab, dot("nd,vd->nv", states, table).astype(jnp.float32), -jnp.inf)
        is_target, scored = ids == wanted[:, None], wanted != IGNORED
        peak = jax.lax.pmax(logits.max(-1, keepdims=True), vocab)
        odds = jnp.exp(logits - peak)
        total = jax.lax.psum(odds.sum(-1, keepdims=True), vocab)
        picked = jax.lax.psum(jnp.where(is_target, logits, 0).sum(-1), vocab)
        loss = jnp.where(scored, (jnp.log(total) + peak)[:, 0] - picked, 0)
        if table_gradient is None:
            return None, (loss, None)
        error = (odds * (scale / total) - scale * is_target).astype(states.dtype)
        table_gradient += transposed_product(error, states, jnp.float32)
        return table_gradient, (loss, dot("nv,vd->nd", error, table))

    chunks = -(-targets.size // chunk)
    padding = -targets.size % chunks
    states = jnp.pad(hidden.reshape(targets.size, -1), ((0, padding), (0, 0))).reshape(
        chunks, -1, hidden.shape[-1]
    )
    wanted = jnp.pad(targets.ravel(), (0, padding), constant_values=IGNORED).reshape(chunks, -1)
    scales = jnp.pad(scales.ravel(), (0, padding)).reshape(chunks, -1, 1)
    start = jnp.zeros(table.shape, jnp.float32) if with_gradients else None
    table_gradient, (losses, state_gradients) = jax.lax.scan(one_chunk, start, (states, wanted, scales))
    loss = losses.ravel()[: targets.size].reshape(targets.shape)
    if not with_gradients:
        return loss, None
    hidden_gradient = state_gradients.reshape(-1, hidden.shape[-1])[: targets.size].reshape(hidden.shape)
    return loss, (jax.lax.psum(hidden_gradient, vocab), jax.lax.psum(table_gradient, rows))
