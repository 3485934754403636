"""ELMo's body, and the CNNs that read spellings and glyphs."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

from lmscale.data.forms import written_forms
from lmscale.data.whole_units import train_words
from lmscale.errors import UserError
from lmscale.models.lstm import CLIP, Steps, master_gates, recur
from lmscale.models.readers import GlyphCNN
from lmscale.models.settings import Execution, ModelSettings
from lmscale.models.transformer import abstract_params, encode
from lmscale.scaling.accounting import count_params, flops_per_token, reader_params

LSTM = {"body": "lstm", "causal": False, "tied": False, "layers": 2}
SPELT = ModelSettings(
    **LSTM, width=16, mlp_width=16, vocab_size=640, input="characters", filters=64, word_length=8
)
GLYPHS = ModelSettings(layers=1, width=128, vocab_size=128, tied=False, input="glyphs", font="any")
RANDOM = np.random.default_rng(0)


def drawn(shape, std=0.3):
    return RANDOM.normal(0, std, shape).astype(np.float32)


def size(tree):
    return sum(leaf.size for leaf in jax.tree.leaves(tree))


@functools.cache
def weights_of(model):
    return jax.tree.map(lambda x: drawn(x.shape), nn.unbox(abstract_params(model)))


@functools.partial(jax.jit, static_argnums=0)
def layers_of(model, params, rows):
    trace = encode(model, Execution(), params, rows, trace=True)[1]
    return jnp.stack([trace.embedded, *trace.states], axis=2)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_each_direction_agrees_with_torch_s_projected_lstm():
    torch = pytest.importorskip("torch", reason="compares with PyTorch")
    x, weights, upstream = drawn((7, 2, 4), 1), drawn((2, 2, 4, 24)), drawn((7, 2, 8))
    projections = drawn((2, 6, 4))
    peer = torch.nn.LSTM(4, 6, proj_size=4, bidirectional=True)
    state = {}
    for suffix, (kernel, recurrent), projection in zip(
        ("l0", "l0_reverse"), weights, projections, strict=True
    ):
        state |= {
            f"weight_ih_{suffix}": kernel.T,
            f"weight_hh_{suffix}": recurrent.T,
            f"weight_hr_{suffix}": projection.T,
        }
        state |= {f"bias_ih_{suffix}": np.zeros(24), f"bias_hh_{suffix}": np.repeat([0, 1, 0, 0], 6)}
    peer.load_state_dict({name: torch.tensor(value) for name, value in state.items()})
    expected = peer(torch.tensor(x))[0]
    expected.backward(torch.tensor(upstream))

    def both(weights, projections):
        steps = Steps(np.zeros((7, 2, 1), bool), np.ones((7, 2, 1), bool))
        states = jnp.dstack(
            [recur(bool(n), x @ weights[n, 0], weights[n, 1], projections[n], steps) for n in (0, 1)]
        )
        return jnp.vdot(states, upstream), states

    gradients, states = jax.jit(jax.grad(both, (0, 1), has_aux=True))(weights, projections)
    np.testing.assert_allclose(states, expected.detach(), atol=1e-5)
    for n, suffix in enumerate(("l0", "l0_reverse")):
        for name, ours in {"ih": gradients[0][n, 0], "hh": gradients[0][n, 1], "hr": gradients[1][n]}.items():
            np.testing.assert_allclose(ours.T, getattr(peer, f"weight_{name}_{suffix}").grad, atol=1e-5)


@pytest.mark.parametrize("body", ["lstm", "ordered_lstm"])
def test_each_half_reads_one_way_within_its_own_text(body):
    model = ModelSettings(**LSTM | {"body": body}, width=16, mlp_width=16, vocab_size=128)
    tokens = np.tile(np.arange(10), (2, 1))
    tokens[1, 4] = 99
    rows = {"tokens": tokens, "segments": np.tile(np.repeat([1, 2, 0], [2, 5, 3]), (2, 1))}
    first, second = layers_of(model, weights_of(model), rows)
    changed = (first != second).reshape(10, 3, 2, 8).any(-1)
    for layer, expected in enumerate([([4], [4]), *[([4, 5, 6], [2, 3, 4])] * 2]):
        assert tuple(np.flatnonzero(half).tolist() for half in changed[:, layer].T) == expected
    large = layers_of(model, jax.tree.map(lambda x: 30 * x, weights_of(model)), rows)
    assert np.abs(large[:, :, 1]).max() == CLIP < np.abs(large[:, :, 2]).max() <= 2 * CLIP


def test_master_gates_are_monotone():
    keep, write = map(np.asarray, jax.jit(master_gates)(drawn((20, 12), 2)))
    assert (np.diff(keep) >= 0).all() and (np.diff(write) <= 0).all() and keep.min() > 0
    np.testing.assert_allclose(np.stack([keep[:, -1], 1 - write[:, -1]]), 1, atol=1e-6)


def test_a_word_has_the_same_states_whether_or_not_it_has_an_id():
    text, found = "the café sat extraordinarily still", []
    for known in (text, "the sat"):
        tokenizer = train_words([known], 640)
        ids, places = tokenizer.encode_with_offsets([text])[0]
        assert tokenizer.decode(ids) == text and (len(ids) == 5) == (known == text)
        rows = {"tokens": np.pad(ids, (0, 40 - len(ids)))[None], "segments": np.arange(40)[None] < len(ids)}
        states = layers_of(SPELT, weights_of(SPELT) | {"forms": written_forms(SPELT, tokenizer)}, rows)[0]
        found.append((states[: len(ids)], np.searchsorted([3, 8, 12, 28], places[:, 0], side="right")))
    (whole, _), (spelt, words) = found
    np.testing.assert_allclose(spelt, whole[words], atol=1e-5)
    assert len(np.unique(whole[:, 0], axis=0)) == 5


@pytest.mark.parametrize("model", [SPELT, dataclasses.replace(SPELT, body="ordered_lstm"), GLYPHS])
def test_the_count_is_the_tree_s(model):
    tree = abstract_params(model)
    assert count_params(model).total == size(tree) - size(tree["forms"])


def test_the_papers_sizes():
    elmo = ModelSettings(**LSTM, width=1024, input="characters", vocab_size=793_471)
    assert round(count_params(elmo).no_embedding, -5) == 93_600_000
    assert reader_params(GLYPHS) == size(abstract_params(GLYPHS)["reader"]) == 138_432


def test_the_glyph_cnn_agrees_with_torch():
    torch = pytest.importorskip("torch", reason="compares with PyTorch")
    reader, glyphs = weights_of(GLYPHS)["reader"], RANDOM.integers(0, 256, (2, 36 * 36))
    layers = [
        [torch.tensor(layer[name]) for name in ("kernel", "bias")] for _, layer in sorted(reader.items())
    ]
    x = torch.tensor(glyphs / 255).float().reshape(2, 1, 36, 36).repeat(1, 3, 1, 1)
    for (kernel, bias), pool in zip(layers[:3], (2, 2, 1), strict=True):
        x = torch.max_pool2d(torch.conv2d(x, kernel.permute(3, 2, 0, 1), bias).relu(), pool)
    x = x.permute(0, 2, 3, 1).flatten(1)
    for kernel, bias in layers[3:]:
        x = (x @ kernel + bias).relu()
    ours = jax.jit(lambda: GlyphCNN(GLYPHS).apply({"params": reader}, glyphs, "float32"))()
    np.testing.assert_allclose(ours, x, atol=1e-5 * float(x.max()))


def test_flops_are_those_of_xla_s_count():
    """On rows of one token, because XLA counts a loop's body once."""
    model = ModelSettings(**LSTM, width=1024, input="characters", vocab_size=128)
    forward = jax.jit(lambda params, tokens: encode(model, Execution(), params, {"tokens": tokens})[0])
    counted = forward.lower(nn.unbox(abstract_params(model)), np.zeros((64, 1), np.int32)).cost_analysis()[
        "flops"
    ]
    assert 3 * counted / 64 == pytest.approx(flops_per_token(model, 1, predicted=0), rel=0.04)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lora_rank": 2}, "model.lora_rank is for a transformer"),
        ({"causal": True}, "reads both ways"),
        ({"tied": True}, "no table to tie"),
        ({"font": "any"}, "go together"),
        ({"input": "table"}, "model.word_length is for model.input=characters"),
    ],
)
def test_what_does_not_apply_is_refused(changes, message):
    with pytest.raises(UserError, match=message):
        dataclasses.replace(SPELT, **changes)
