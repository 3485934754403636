import jax
import numpy as np
import optax
import pytest
from flax import linen as nn

from lmscale.data.framing import Frame
from lmscale.models.settings import Execution, ModelSettings
from lmscale.models.transformer import logits
from lmscale.objectives.seq2seq import Pair, Seq2Seq, decoder_states, pair_rows

MODEL = ModelSettings(layers=1, encoder_layers=1, width=16, heads=2, context=16, vocab_size=60)
OBJECTIVE = Seq2Seq(MODEL, Execution(), live_vocab=50, label_smoothing=0.1)
FRAME = Frame(opening=(0,), decoder_start=(2, 0), end=2)
FIRST, SECOND = Pair.of(FRAME, [5, 6, 7], [8, 9]), Pair.of(FRAME, [10], [11, 12, 13])


@pytest.fixture(scope="module")
def variables():
    fresh = nn.unbox(jax.jit(OBJECTIVE.init)(jax.random.key(0)))
    return jax.tree.map(lambda x: np.asarray(x) * (8 if x.ndim > 1 else 1), fresh)


def test_a_pair_is_framed_as_bart_frames_it_and_only_its_text_and_end_are_scored():
    assert [part.tolist() for part in FIRST[:3]] == [[0, 5, 6, 7, 2], [2, 0, 8, 9], [-1, 8, 9, 2]]


def test_packed_pairs_score_as_they_do_alone_and_an_empty_row_scores_nothing(variables):
    other = FIRST._replace(source=FIRST.source + 1)
    rows = pair_rows([[FIRST, SECOND], [FIRST], [SECOND], [], [other]], 12, 10)
    sums, counts = jax.device_get(jax.jit(OBJECTIVE.held_out)(variables, rows)["val_loss"])
    assert counts.tolist() == [7, 3, 4, 0, 3]
    assert sums[0] == pytest.approx(sums[1] + sums[2], rel=1e-5)
    assert sums[3] == 0
    assert abs(sums[4] - sums[1]) > 1e-3


def test_label_smoothing_has_the_value_and_gradient_of_a_loss_on_smoothed_labels(variables):
    rows = pair_rows([[FIRST, SECOND], []], 12, 10)

    def ours(variables):
        terms, _ = OBJECTIVE.terms(variables, rows, jax.random.key(0))
        return sum(term.weight * term.sum / term.count for term in terms.values())

    def plain(variables):
        states = decoder_states(MODEL, Execution(), variables.params, rows)
        labels = optax.smooth_labels(jax.nn.one_hot(rows["targets"], 50), 0.1)
        losses = optax.softmax_cross_entropy(logits(variables.params, states, 50)[..., :50], labels)
        return losses.mean(where=rows["targets"] >= 0)

    got, wanted = (jax.jit(jax.value_and_grad(loss))(variables) for loss in (ours, plain))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-5), got, wanted)
