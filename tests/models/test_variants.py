"""Encoders, encoder-decoders, shared layers, adapters and LoRA: all settings of the one transformer."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

from lmscale.models.attention import Visibility
from lmscale.models.block import Source
from lmscale.models.heads import init_heads
from lmscale.models.layers import dropout
from lmscale.models.parts import fold_lora, split
from lmscale.models.settings import Execution, ModelSettings
from lmscale.models.transformer import abstract_params, encode, encoder_params, init_params
from lmscale.nested import merge
from lmscale.scaling.accounting import count_params
from tests.trainers import assert_trees_close, noisy_params, random_rows

ENCODER = ModelSettings(
    layers=2, width=32, heads=4, context=16, vocab_size=128, causal=False, post_norm=True, embedding_norm=True
)
TOKENS = random_rows(2, 15)


@functools.partial(jax.jit, static_argnums=(0, 3))
def states(model, params, rows, execution=Execution()):  # noqa: B008
    return encode(model, execution, params, rows, trace=True)


def size(tree):
    return sum(leaf.size for leaf in jax.tree.leaves(tree))


@pytest.mark.parametrize(
    "changes",
    [
        {"segment_types": 2, "pooler": "tanh", "embedding_width": 8, "shared": "attention", "tied": False},
        {"adapter_width": 4, "lora_rank": 2, "shared": "all"},
        {"causal": True, "encoder_layers": 3, "post_norm": False, "qk_norm": True, "lora_rank": 2},
    ],
)
def test_the_count_is_the_tree_s(changes):
    model = dataclasses.replace(ENCODER, **changes)
    pooler = jax.eval_shape(lambda: init_heads(model, jax.random.key(0), {"pair": None})).get("pooler")
    assert count_params(model).total == size(abstract_params(model)) + size(pooler)


def test_shared_layers_are_the_same_layer_again_scanned_or_not():
    shared = dataclasses.replace(ENCODER, shared="mlp")
    params = noisy_params(shared)
    repeated = jax.tree.map(lambda x: np.broadcast_to(x, (2, *x.shape[1:])), params["layers"])
    expected = states(ENCODER, params | {"layers": repeated}, {"tokens": TOKENS})
    for scan in (False, True):
        assert_trees_close(states(shared, params, {"tokens": TOKENS}, Execution(scan=scan)), expected)
    assert_trees_close(expected[1].states[-1], expected[0], 0)


def test_packed_examples_see_all_of_themselves_and_nothing_else():
    params, positions = noisy_params(ENCODER), np.tile(np.arange(8), (2, 2))
    rows = {"tokens": TOKENS.copy(), "positions": positions, "segments": np.tile(np.arange(16) // 8, (2, 1))}
    rows["tokens"][1] = rows["tokens"][0]
    rows["tokens"][1, 7] += 1
    first, second = states(ENCODER, params, rows)[0]
    np.testing.assert_allclose(first[8:], second[8:], atol=1e-6)
    assert np.abs(first[0] - second[0]).max() > 1e-4


def test_fresh_adapters_and_lora_change_nothing_and_lora_folds_away():
    adapted = dataclasses.replace(ENCODER, adapter_width=4, lora_rank=2)
    base, rows = noisy_params(ENCODER), {"tokens": TOKENS}
    fresh = jax.jit(lambda: nn.unbox(init_params(adapted, jax.random.key(1))))()
    assert_trees_close(states(adapted, merge(fresh, base), rows)[0], states(ENCODER, base, rows)[0])
    trained, frozen = split(fresh, "lora")
    assert size(trained) == 2 * 2 * (4 * 64 + 2 * 160) and size(trained) + size(frozen) == size(fresh)
    params = merge(merge(fresh, base), jax.tree.map(lambda x: x + 0.05, trained))
    expected = states(adapted, params, rows)[0]
    assert np.abs(expected - states(ENCODER, base, rows)[0]).max() > 0.01
    assert_trees_close(states(ENCODER, fold_lora(adapted, params), rows)[0], expected, 1e-4)


def test_a_decoder_reads_its_own_source_only():
    model = dataclasses.replace(ENCODER, causal=True, encoder_layers=1, positions="sinusoidal")
    params, halves = jax.device_put(noisy_params(model)), np.tile(np.arange(16) // 8, (2, 1))

    @jax.jit
    def decoded(sources):
        read, _ = encode(
            model.encoder, Execution(), encoder_params(params), {"tokens": sources, "segments": halves}
        )
        source = Source(read, Visibility(causal=False, segments=halves, key_segments=halves))
        return encode(model, Execution(), params, {"tokens": TOKENS, "segments": halves}, source=source)[0]

    change = np.abs(decoded(TOKENS) - decoded(TOKENS + (np.arange(16) == 15))).max(axis=(0, 2))
    assert change[:8].max() == 0 < change[8:].min()


def test_dropout_is_even_and_uncorrelated():
    kept = [np.asarray(dropout(jnp.ones((64, 32, 64)), 0.25, jax.random.key(seed)) > 0) for seed in (0, 1)]
    assert kept[0].mean() == pytest.approx(0.75, abs=0.005)
    for other in (kept[1], *(np.roll(kept[0], 1, axis) for axis in range(3))):
        assert abs(np.corrcoef(kept[0].ravel(), other.ravel())[0, 1]) < 0.01
