import dataclasses
import math
import tracemalloc

import numpy as np
import pytest
import tokenizers

from lmscale.data.tokenizer import ByteTokenizer, HubTokenizer
from lmscale.errors import UserError
from lmscale.evaluation import model as model_module
from lmscale.evaluation.encoding import Encoder, Request
from lmscale.evaluation.model import Model
from lmscale.evaluation.prefix_tree import build_lanes


def logprobs(scores):
    return [score.logprob for score in scores]


@pytest.fixture(scope="module")
def uniform(make_plain):
    plain = make_plain("uniform")
    return plain.with_params(embedding=0 * plain.weights.params["embedding"]).model()


@pytest.fixture(scope="module")
def sunflower():
    """One piece spans the two words. There is no end-of-text token."""
    pieces = {piece: index for index, piece in enumerate(["sun", "flower", "sunflower"])}
    return HubTokenizer(tokenizers.Tokenizer(tokenizers.models.WordLevel(pieces)), None)


@pytest.mark.parametrize("scan", [False, True], ids=["unrolled", "scanned"])
def test_the_tree_equals_a_plain_forward_pass(each_plain, texts, scan):
    plain = dataclasses.replace(each_plain, scan=scan)
    contexts = ["", *texts(40, plain.weights.model.context), "q" * 300]
    pairs = [(context, rest) for context in contexts for rest in ("a", "abc", "abd")]
    pairs += [(context, plain.greedy(context, 1) or "a") for context in contexts[:8]]
    expected, greedy = zip(*(plain.score(*pair) for pair in pairs), strict=True)
    scores = plain.model().score(pairs)
    np.testing.assert_allclose(logprobs(scores), expected, atol=1e-4)
    assert [score.is_greedy for score in scores] == list(greedy) and any(greedy)
    assert [score.tokens for score in scores] == [len(rest) for _, rest in pairs]


def test_scores_do_not_depend_on_batch_size_order_or_portions(plain, texts, monkeypatch):
    pairs = list(zip(texts(16, 40), ["x" + text for text in texts(16, 20, seed=1)], strict=True))
    expected = [plain.score(*pair)[0] for pair in pairs]
    model = plain.model()
    for size in (1, 3, 16):
        scores = [score for start in range(0, 16, size) for score in model.score(pairs[start : start + size])]
        np.testing.assert_allclose(logprobs(scores), expected, atol=1e-4)
    np.testing.assert_allclose(logprobs(model.score(pairs[::-1])), expected[::-1], atol=1e-4)
    monkeypatch.setattr(model_module, "PORTION_CHARACTERS", 100)
    monkeypatch.setattr(model_module, "PORTION_TOKENS", 150)
    np.testing.assert_allclose(logprobs(plain.model(batch_tokens=3).score(pairs)), expected, atol=1e-4)


def test_memory_does_not_grow_with_the_tokens(plain, monkeypatch):
    monkeypatch.setattr(model_module, "PORTION_CHARACTERS", 20_000)
    monkeypatch.setattr(model_module, "PORTION_TOKENS", 2_000)

    def peak(count):
        pairs = [(f"{item} " + "x" * 4000, "a") for item in range(count)]
        tracemalloc.start()
        plain.model().score(pairs)
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    plain.model().score([("compile", "d")])
    assert peak(400) < 2 * peak(50)


def test_each_shared_token_is_computed_once():
    prefix = np.arange(1000, dtype=np.int32)
    requests = [
        Request(np.r_[prefix, item, 7, choice].astype(np.int32), 1) for item in range(50) for choice in (1, 2)
    ]
    (lane,) = build_lanes(requests, 1)
    assert len(lane.tokens) == 1000 + 50 * 2
    assert [len(lane.tokens) for lane in build_lanes(requests, 2)] == [1050, 1050]


def test_a_piece_that_spans_the_boundary_is_split(sunflower):
    (request,) = Encoder(sunflower, 8, False).pairs([("sun", "flower")])
    assert (request.tokens.tolist(), request.scored) == ([0, 1], 1)


def test_white_space_belongs_to_the_continuation(plain):
    first, second = plain.model().score([("A: ", "yes"), ("A:", " yes")])
    assert first == second and first.tokens == 4


@pytest.mark.parametrize("start_token", [False, True])
def test_an_empty_context_gets_exactly_one_start_token(start_token):
    empty, full = Encoder(ByteTokenizer(), 8, start_token).pairs([("", "a"), ("b", "a")])
    assert empty.tokens.tolist() == [256, 97]
    assert full.tokens.tolist() == [256] * start_token + [98, 97]


def test_a_uniform_model_scores_minus_n_log_v(uniform):
    assert logprobs(uniform.score([("", "abc"), ("xy", "abc")])) == pytest.approx([-3 * math.log(257)] * 2)


@pytest.mark.parametrize("stride", [1, 2, 4])
def test_a_document_has_each_token_scored_once(uniform, stride):
    windows = list(Encoder(ByteTokenizer(), 4, False).windows(list(range(10)), stride))
    assert [token for window in windows for token in window.tokens[-window.scored :]] == list(range(10))
    document, empty = uniform.score_documents(["0123456789", ""], stride)
    assert document.tokens == 10 and math.exp(-document.logprob / 10) == pytest.approx(257, rel=1e-5)
    assert (empty.tokens, empty.logprob) == (0, 0)


def test_stride_one_gives_every_token_a_full_context(plain):
    text = "".join(np.random.default_rng(0).choice(list("abc"), 80))
    expected = plain.score("", text[:64])[0] + sum(plain.score(text[:n], text[n])[0] for n in range(64, 80))
    assert plain.model().score_documents([text], 1)[0].logprob == pytest.approx(expected, abs=1e-3)


def test_spare_tokens_count_the_start_token(plain):
    assert plain.model().spare_tokens(["", "abc", "a" * 70]) == [63, 61, -6]
    assert plain.model(start_token=True).spare_tokens(["", "abc"]) == [63, 60]
    assert plain.model(start_token=True).fingerprint != plain.model().fingerprint


def test_bfloat16_stays_near_float32(plain, texts):
    model = dataclasses.replace(
        plain, weights=dataclasses.replace(plain.weights, precision="bfloat16")
    ).model()
    pairs = [(text, "ab") for text in texts(10, 40)]
    np.testing.assert_allclose(
        logprobs(model.score(pairs)), [plain.score(*pair)[0] for pair in pairs], atol=0.2
    )
    assert len(model.generate(["abc"], 4)[0]) == 4


def test_a_missing_start_token_is_refused(plain, sunflower):
    with pytest.raises(UserError, match="start_token=True needs a start token"):
        Model(plain.weights, sunflower, start_token=True)
    model = Model(plain.weights, sunflower)
    for call in (
        lambda: model.score([("", "sun")]),
        lambda: model.score_documents(["sun"]),
        lambda: model.generate([""], 1),
    ):
        with pytest.raises(UserError, match="no end-of-text token"):
            call()


def test_diverged_weights_give_an_error_and_no_number(plain):
    model = plain.with_params(position_embedding=np.nan * plain.weights.params["position_embedding"]).model()
    with pytest.raises(UserError, match="NaN"):
        model.score([("a", "b")])
    with pytest.raises(UserError, match="NaN"):
        model.generate(["a"], 4)


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        (("ab", "cd"), "list of pairs"),
        ([("a", None)], "list of pairs"),
        ([("a", "")], "has 0 tokens"),
        ([("a", "b" * 65)], "as a document"),
    ],
)
def test_bad_pairs_are_refused(plain, pairs, message):
    with pytest.raises(UserError, match=message):
        plain.model().score(pairs)


def test_nothing_in_gives_nothing_out(plain):
    model = plain.model()
    assert (
        model.score([]) == model.score_documents([]) == model.spare_tokens([]) == model.generate([], 4) == []
    )
