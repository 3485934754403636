import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo as fused

from lmscale.models import flash
from lmscale.models.attention import Visibility, attend, flash_obstacle, xla_attention
from lmscale.models.product import product
from lmscale.models.settings import Execution
from lmscale.parallel.mesh import MeshShape, build_mesh
from tests.trainers import assert_trees_close

CASES = {"causal": (None, False), "banded": (40, False), "isolated": (None, True), "both": (40, True)}


def inputs(length, kv_heads=2, dim=16, dtype=jnp.float32):
    rng = np.random.default_rng(0)
    query, key, value = (rng.standard_normal((2, length, n, dim)) for n in (2, kv_heads, kv_heads))
    segments = np.cumsum(rng.random((2, length)) < 0.02, axis=1, dtype=np.int32)
    return tuple(jnp.asarray(x, dtype) for x in (query / dim**0.5, key, value)), segments


def with_gradients(function, arrays):
    @jax.jit
    def both(*arrays):
        output, pull_back = jax.vjp(function, *arrays)
        return output, pull_back(jnp.cos(jnp.arange(output.size)).reshape(output.shape).astype(output.dtype))

    return both(*arrays)


def visibility_of(case, segments):
    window, isolated = CASES[case]
    return Visibility(window=window, segments=segments if isolated else None)


def reference(visibility):
    """JAX's own attention, with the whole mask written out."""

    def function(query, key, value):
        index = np.arange(query.shape[1])
        distance = index[:, None] - index
        mask = (distance >= 0) & (distance < (visibility.window or len(index)))
        if visibility.segments is not None:
            mask = mask & (visibility.segments[:, None, :, None] == visibility.segments[:, None, None, :])
        arrays = (x.astype(jnp.float32) for x in (query, key, value))
        return jax.nn.dot_product_attention(*arrays, mask=mask, scale=1.0, implementation="xla")

    return function


@pytest.mark.parametrize("case", CASES)
def test_blockwise_attention_equals_the_plain_one(case):
    arrays, segments = inputs(300, kv_heads=1)
    visibility = visibility_of(case, segments)
    actual = with_gradients(lambda *x: xla_attention(*x, visibility), arrays)
    assert_trees_close(actual, with_gradients(reference(visibility), arrays), 2e-5)


@pytest.mark.parametrize("case", ["causal", "both"])
def test_splash_equals_plain_attention(case):
    arrays, segments = inputs(256, kv_heads=1)
    visibility, execution = visibility_of(case, segments), Execution("tpu-interpreter")
    assert "pallas_call" in str(jax.make_jaxpr(lambda *x: attend(*x, visibility, execution))(*arrays))
    actual = with_gradients(lambda *x: attend(*x, visibility, execution), arrays)
    assert_trees_close(actual, with_gradients(reference(visibility), arrays), 5e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
def test_cudnn_equals_plain_attention(case):
    arrays, segments = inputs(512, kv_heads=1, dim=64, dtype=jnp.bfloat16)
    visibility, execution = visibility_of(case, segments), Execution("gpu", "bfloat16", most_segments=32)
    actual = with_gradients(lambda *x: attend(*x, visibility, execution), arrays)
    assert_trees_close(actual, with_gradients(reference(visibility), arrays), 0.1)


def test_jax_reads_the_packed_layout_as_each_documents_span():
    lengths, offsets = flash.packed_layout(jnp.array([[1, 1, 1, 1, 1, 1], [1, 1, 2, 3, 3, 3]]), 3)
    heads = jnp.zeros((2, 6, 1, 1))
    lengths, _, starts, _ = fused._fix_seqlen_offsets(lengths, lengths, offsets, offsets, heads, heads)
    assert lengths.ravel().tolist() == [6, 2, 1, 3, 0, 0]
    assert starts.ravel().tolist() == [0, 6, 8, 9, 12, 12, 12, 12]


@pytest.mark.parametrize(("isolated", "most", "calls"), [(False, None, 2), (True, 32, 2), (True, None, 0)])
def test_jax_lowers_the_cudnn_calls_for_a_mesh_without_a_gpu(monkeypatch, isolated, most, calls):
    monkeypatch.setattr(fused, "check_cudnn_version", lambda: 91200)
    monkeypatch.setattr(fused, "check_compute_capability", lambda _: True)
    arrays, segments = inputs(64, kv_heads=1, dtype=jnp.bfloat16)
    visibility = Visibility(window=40, segments=segments if isolated else None)
    execution = Execution("gpu", "bfloat16", most_segments=most)
    gradient = jax.jit(jax.grad(lambda *x: attend(*x, visibility, execution).sum()))
    with jax.set_mesh(build_mesh(MeshShape(2, 1, 1), jax.devices("cpu")[:2])):
        program = gradient.trace(*map(np.asarray, arrays)).lower(lowering_platforms=("cuda",)).as_text()
    assert program.count("__cudnn$fmha") == calls


def test_a_row_with_more_segments_than_promised_gives_no_numbers(monkeypatch):
    monkeypatch.setattr(fused, "dot_product_attention", lambda query, *_, **__: query)
    ones, segments = jnp.ones((2, 4, 1, 8)), jnp.array([[1, 1, 2, 2], [1, 2, 3, 3]])
    mixed = jax.jit(lambda: flash.cudnn(ones, ones, ones, segments, True, None, most_segments=2))()
    assert np.isnan(mixed).all((1, 2, 3)).tolist() == [False, True]


def test_a_missed_kernel_has_a_reason():
    gpu = Execution("gpu", "bfloat16")
    assert flash_obstacle(gpu, 1024, 64, isolated=True) is None
    assert "bfloat16" in flash_obstacle(Execution("gpu"), 1024, 64)
    assert "attention_dropout" in flash_obstacle(gpu, 1024, 64, dropout_rate=0.1)
    assert "Hopper" in flash_obstacle(Execution("gpu", "bfloat16", hopper=False), 1024, 64, isolated=True)
    assert "at most 128" in flash_obstacle(gpu, 1024, 256)
    assert "128" in flash_obstacle(Execution("tpu"), 96, 64)


@pytest.mark.parametrize("shapes", [((7, 3), (3, 5)), ((2, 7, 5), (2, 5, 3))])
def test_the_fast_product_has_the_plain_ones_gradient(shapes):
    arrays = [np.random.default_rng(0).standard_normal(shape, np.float32) for shape in shapes]
    assert_trees_close(with_gradients(product, arrays), with_gradients(jnp.matmul, arrays))
