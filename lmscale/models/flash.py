"""Adapters to the two flash-attention kernels: cuDNN on GPUs and Pallas splash on TPUs."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Int

from lmscale.parallel.sharding import partition_spec


def on_each_shard(
    kernel: Callable[..., Array], query: Array, key: Array, value: Array, segments: Array | None
) -> Array:
    """Rows and heads are independent, so each device runs the kernel on its own and nothing is gathered."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.size <= 1:
        return kernel(query, key, value, segments)
    spec = partition_spec(key.shape, ("batch", None, "heads", None), mesh)
    in_specs = (spec, spec, spec, PartitionSpec(spec[0]))
    return jax.shard_map(kernel, in_specs=in_specs, out_specs=spec, check_vma=False)(
        query, key, value, segments
    )


def splash(
    query: Array,
    key: Array,
    value: Array,
    segments: Array | None,
    causal: bool,
    window: int | None,
    interpret: bool,
) -> Array:
    from jax.experimental.pallas.ops.tpu import splash_attention as tpu

    _, length, heads, _ = query.shape
    shape = (length, length)
    mask: tpu.Mask = tpu.CausalMask(shape) if causal else tpu.FullMask(shape)
    if window:
        mask = tpu.LocalMask(shape, window_size=(window - 1, 0), offset=0)
    block = math.gcd(length, 512)
    sizes = tpu.BlockSizes(
        block_q=block, block_kv=block, block_q_dkv=block, block_kv_dkv=block, use_fused_bwd_kernel=True
    )
    kernel = tpu.make_splash_mha_single_device(
        tpu.MultiHeadMask([mask] * heads), block_sizes=sizes, interpret=interpret
    )
    ids = None if segments is None else tpu.SegmentIds(segments, segments)
    return jax.vmap(kernel)(*(x.swapaxes(1, 2) for x in (query, key, value)), ids).swapaxes(1, 2)


def cudnn(
    query: Array,
    key: Array,
    value: Array,
    segments: Array | None,
    causal: bool,
    window: int | None,
    most_segments: int,
) -> Array:
    if segments is None:
        return jax.nn.dot_product_attention(
            query,
            key,
            value,
            scale=1.0,
            is_causal=causal,
            local_window_size=(window - 1, 0) if window else None,
            implementation="cudnn",
        )
    # JAX exposes cuDNN's packed layout only here.
    from jax._src.cudnn import fused_attention_stablehlo as fused

    # JAX scales the keys' offsets by the number of query heads, and takes a single segment for the plain layout.
    key, value = (jnp.repeat(x, query.shape[2] // x.shape[2], axis=2) for x in (key, value))
    lengths, offsets = packed_layout(segments, max(2, most_segments))
    mixed = fused.dot_product_attention(
        query,
        key,
        value,
        q_seqlen=lengths,
        kv_seqlen=lengths,
        q_offsets=offsets,
        kv_offsets=offsets,
        mask_type=fused.MaskType.PADDING_CAUSAL if causal else fused.MaskType.PADDING,
        sliding_window_length=window,
    )
    # cuDNN leaves tokens beyond the last segment unwritten. A bound that is too low must not pass for numbers.
    covered = jnp.maximum(lengths, 0).sum(1) == query.shape[1]
    return jnp.where(covered[:, None, None, None], mixed, jnp.nan)


def packed_layout(segments: Int[Array, "batch length"], most_segments: int) -> tuple[Array, Array]:
    """Each row's segment lengths and starts, padded with -1."""
    edges = jnp.pad(segments[:, 1:] != segments[:, :-1], ((0, 0), (1, 1)), constant_values=True)
    offsets = jax.vmap(lambda row: jnp.flatnonzero(row, size=most_segments + 1, fill_value=-1))(edges)
    return jnp.where(offsets[:, 1:] >= 0, jnp.diff(offsets), -1), jnp.where(
        offsets < segments.shape[1], offsets, -1
    )
