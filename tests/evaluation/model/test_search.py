import jax
import numpy as np
import pytest

from lmscale.evaluation.network import first_choice
from lmscale.evaluation.search import Search, categorical, choose_strategy, sampling_keys


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "weights"),
    [
        (1.0, None, 1.0, [0.15, 0.5, 0.05, 0.3]),
        (0.5, None, 1.0, np.square([0.15, 0.5, 0.05, 0.3])),
        (1.0, 3, 1.0, [0.15, 0.5, 0, 0.3]),
        (1.0, None, 0.79, [0, 0.5, 0, 0.3]),
        (1.0, None, 0.82, [0.15, 0.5, 0, 0.3]),
        (1.0, 3, 0.82, [0, 0.5, 0, 0.3]),
    ],
)
def test_samples_have_the_stated_distribution(temperature, top_k, top_p, weights):
    count, expected = 4000, np.divide(weights, np.sum(weights))
    search = Search.start(np.stack(list(sampling_keys(0, ["same"] * count))), 1, 1)
    strategy = choose_strategy(temperature, top_k, top_p, 1, 0.6, vocab=4)
    logits = np.tile(np.log([0.15, 0.5, 0.05, 0.3]), (count, 1))
    shares = np.bincount(jax.jit(strategy.choose)(logits, search), minlength=4) / count
    assert (np.abs(shares - expected) <= 4 * np.sqrt(expected * (1 - expected) / count)).all()


def test_the_first_of_tied_tokens_is_the_first_choice():
    logits = np.random.default_rng(0).integers(0, 200, (50, 512)).astype(np.float32)
    np.testing.assert_array_equal(jax.jit(first_choice)(logits), logits.argmax(-1))


def test_a_large_vocabulary_is_sampled_in_proportion():
    chances = {3: 0.1, 100: 0.4, 700: 0.2, 1999: 0.3}
    logits = np.full(2000, -np.inf, np.float32)
    logits[list(chances)] = np.log(list(chances.values())) + 5
    keys = jax.random.split(jax.random.key(0), 4000)
    counts = np.bincount(jax.jit(jax.vmap(categorical, (0, None)))(keys, logits))
    assert np.flatnonzero(counts).tolist() == list(chances)
    np.testing.assert_allclose(counts[list(chances)] / 4000, list(chances.values()), atol=0.025)
