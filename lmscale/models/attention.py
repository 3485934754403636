"""Attention: one description of who may see whom, and the fastest kernel that can honour it."""

import functools

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from lmscale.models import flash
from lmscale.models.layers import dropout
from lmscale.models.product import product, transposed_copy
from lmscale.models.relative import RelativeScores
from lmscale.models.settings import Execution


def query_block(length: int) -> int:
    """XLA attention takes this many queries at a time, and skips the keys that none of them may see."""
    return max(64, min(length // 4, 256), length // 16)


@struct.dataclass
class Visibility:
    """A query sees a key only if every condition that is set allows it."""

    causal: bool = struct.field(pytree_node=False, default=True)  # no key later in the row
    window: int | None = struct.field(pytree_node=False, default=None)  # the latest positions, own included
    segments: Int[Array, "batch length"] | None = None  # runs of equal ids: documents, or padding
    key_segments: Int[Array, "batch keys"] | None = None  # where the keys are another sequence's
    mask: Bool[Array, "batch queries keys"] | None = None  # anything else, such as a prefix tree
    positions: Int[Array, "batch length"] | None = None  # with `mask`, what `window` measures
    remembered: int = struct.field(pytree_node=False, default=0)  # keys that come before the first query
    relative: RelativeScores | None = None  # added to the scores of what is seen

    def allowed(self, queries: slice, keys: slice) -> Bool[Array, "#batch queries keys"]:
        places = self.remembered + jnp.arange(queries.start, queries.stop)
        distance = places[None, :, None] - jnp.arange(keys.start, keys.stop)
        allowed = distance >= 0 if self.causal else jnp.ones_like(distance, bool)
        if self.mask is not None:
            allowed &= self.mask[:, queries, keys]
            if self.positions is not None:
                distance = self.positions[:, queries, None] - self.positions[:, None, keys]
        if self.window:
            allowed &= jnp.abs(distance) < self.window
        if self.segments is not None:
            theirs = self.segments if self.key_segments is None else self.key_segments
            allowed &= self.segments[:, queries, None] == theirs[:, None, keys]
        return allowed


def flash_obstacle(
    execution: Execution,
    length: int,
    head_dim: int,
    *,
    isolated: bool = False,
    dropout_rate: float = 0,
    relative: bool = False,
    masked: bool = False,
) -> str | None:
    """Why self-attention of this kind cannot use the platform's flash kernel; None if it can."""
    if execution.platform == "cpu":
        return "there is no flash kernel for the CPU"
    if relative:
        return "model.positions is relative"
    if masked:
        return "its rows need a mask of their own"
    if dropout_rate:
        return "model.attention_dropout is set"
    if execution.platform != "gpu":
        return f"splash needs a length that is a multiple of 128, not {length}" if length % 128 else None
    if execution.precision != "bfloat16":
        return "cuDNN attention needs bfloat16"
    # JAX lets 256 through from Hopper on, but cuDNN has that gradient for Hopper alone.
    if head_dim % 8 or head_dim > 128:
        return f"cuDNN attention needs heads of at most 128 and a multiple of 8, not {head_dim}"
    if isolated and not execution.hopper:
        return "cuDNN isolates documents only on Hopper and later GPUs"
    return None


def attend(
    query: Float[Array, "batch queries heads dim"],
    key: Float[Array, "batch keys kv_heads dim"],
    value: Float[Array, "batch keys kv_heads dim"],
    visibility: Visibility,
    execution: Execution,
    dropout_rate: float = 0,
    dropout_key: Array | None = None,
) -> Float[Array, "batch queries heads dim"]:
    """Queries arrive already scaled."""
    _, length, _, head_dim = query.shape
    dropout_rate = 0 if dropout_key is None else dropout_rate
    isolated = visibility.segments is not None
    masked = (
        visibility.mask is not None
        or visibility.key_segments is not None
        or key.shape[1] != length
        or bool(visibility.window and not visibility.causal)
    )
    relative = visibility.relative is not None
    # cuDNN sets memory aside for every segment that a row may have: without a bound, more than XLA needs.
    unbounded = execution.platform == "gpu" and isolated and not execution.most_segments
    if unbounded or flash_obstacle(
        execution,
        length,
        head_dim,
        isolated=isolated,
        dropout_rate=dropout_rate,
        relative=relative,
        masked=masked,
    ):
        return xla_attention(query, key, value, visibility, dropout_rate, dropout_key)
    if execution.platform == "gpu":
        kernel = functools.partial(flash.cudnn, most_segments=execution.most_segments or 1)
    else:
        kernel = functools.partial(flash.splash, interpret=execution.platform == "tpu-interpreter")
    window = visibility.window if visibility.window and visibility.window < length else None
    return flash.on_each_shard(
        functools.partial(kernel, causal=visibility.causal, window=window),
        query,
        key,
        value,
        visibility.segments,
    )


def xla_attention(
    query: Array,
    key: Array,
    value: Array,
    visibility: Visibility,
    dropout_rate: float = 0,
    dropout_key: Array | None = None,
) -> Array:
    length, heads = query.shape[1:3]
    key, value = (jnp.repeat(x, heads // x.shape[2], axis=2) for x in (key, value))
    query, key, value = (transposed_copy(x, 1, 2) for x in (query, key, value))
    # Short rows gain nothing from blocks unless these skip keys.
    blocks, block = [], query_block(length) if visibility.causal else max(512, query_block(length))
    for start in range(0, length, block):
        queries = slice(start, min(start + block, length))
        banded = visibility.window if visibility.mask is None else None
        keys = slice(
            max(0, visibility.remembered + start - banded + 1) if banded else 0,
            visibility.remembered + queries.stop if visibility.causal else key.shape[2],
        )
        scores = product(query[:, :, queries], key[:, :, keys].mT, "float32")
        if visibility.relative is not None:
            scores += visibility.relative.between(queries, keys)
        # Finite, so that a query which sees nothing gives rubbish that is ignored, not NaN.
        allowed = visibility.allowed(queries, keys)[:, None]
        scores = jnp.where(allowed, scores, -1e30)
        odds = jnp.exp(scores - jax.lax.stop_gradient(scores.max(-1, keepdims=True)))
        block_key = None if dropout_key is None else jax.random.fold_in(dropout_key, start)
        mixed = product(
            dropout(odds.astype(value.dtype), dropout_rate, block_key), value[:, :, keys], "float32"
        )
        # Dividing last leaves the softmax, and its gradient, one pass less over the scores.
        blocks.append((mixed / odds.sum(-1, keepdims=True)).astype(value.dtype))
    return transposed_copy(jnp.concatenate(blocks, axis=2), 1, 2)
