import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.special

from lmscale.objectives.cross_entropy import IGNORED, summed_cross_entropy
from tests.trainers import assert_trees_close

LIVE = 100
rng = np.random.default_rng(0)
HIDDEN, TABLE = rng.standard_normal((3, 7, 8), np.float32), rng.standard_normal((128, 8), np.float32)
TABLE[LIVE:] *= 100
TARGETS = np.where(rng.random((3, 7)) < 0.2, IGNORED, rng.integers(0, LIVE, (3, 7)))


@pytest.mark.parametrize("chunk", [4, 1000])
def test_equals_optax_over_the_live_rows(chunk):
    def plain(hidden, table):
        losses = optax.softmax_cross_entropy_with_integer_labels(
            hidden @ table[:LIVE].T, np.maximum(TARGETS, 0)
        )
        return 0.5 * jnp.where(TARGETS == IGNORED, 0, losses).sum()

    def fused(hidden, table):
        return 0.5 * summed_cross_entropy(hidden, table, TARGETS, LIVE, chunk)

    assert_trees_close(*(jax.jit(jax.value_and_grad(f, (0, 1)))(HIDDEN, TABLE) for f in (fused, plain)))


def test_bfloat16_logits_are_summed_in_float32():
    # Small whole numbers, so that the logits themselves are exact in bfloat16.
    hidden, table = rng.integers(-2, 3, (40, 100, 8)), rng.integers(-2, 3, (128, 8))
    targets = rng.integers(0, LIVE, (40, 100))
    logprobs = scipy.special.log_softmax((hidden @ table[:LIVE].T).astype(np.float64), axis=-1)
    loss = summed_cross_entropy(
        jnp.asarray(hidden, jnp.bfloat16), jnp.asarray(table, jnp.float32), targets, LIVE, 512
    )
    assert loss.dtype == jnp.float32
    assert float(loss) == pytest.approx(-np.take_along_axis(logprobs, targets[..., None], -1).sum(), rel=1e-6)
