"""The prefix tree against scoring each request alone."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from lmscale.evaluation.encoding import Request
from lmscale.evaluation.prefix_tree import build_lanes

IDS = st.lists(st.sampled_from([0, 1, 256, 70_000]), min_size=1, max_size=6)


@given(st.lists(st.tuples(IDS, IDS), min_size=1, max_size=12), st.integers(1, 8))
def test_every_scored_token_is_predicted_from_its_own_prefix(pairs, count):
    requests = [Request(np.array(context + rest, np.int32), len(rest)) for context, rest in pairs]
    found = [[] for _ in pairs]
    for lane in build_lanes(requests, count):
        path, prefixes = [], []
        for token, depth in zip(lane.tokens.tolist(), lane.positions.tolist(), strict=True):
            prefixes.append(path := [*path[:depth], token])
        assert len(set(map(tuple, prefixes))) == len(prefixes)
        for owner, prediction in zip(lane.owners, lane.predictions, strict=True):
            found[owner].append([*prefixes[lane.nodes[prediction]], lane.targets[prediction]])
    assert found == [[context + rest[: n + 1] for n in range(len(rest))] for context, rest in pairs]


@st.composite
def related_pairs(draw):
    """Cut from a few texts, so that they share starts, repeat, and may exceed the context."""
    texts = draw(st.lists(st.text("abé", min_size=30, max_size=70), min_size=1, max_size=3))
    context = st.builds(lambda text, end: text[:end], st.sampled_from(texts), st.integers(0, 70))
    return draw(st.lists(st.tuples(context, st.text("abé", min_size=1, max_size=5)), min_size=1, max_size=12))


@settings(max_examples=25)
@given(pairs=related_pairs())
def test_scores_equal_those_of_plain_forward_passes(plain, pairs):
    expected, greedy = zip(*(plain.score(*pair) for pair in pairs), strict=True)
    scores = plain.model().score(pairs)
    np.testing.assert_allclose([score.logprob for score in scores], expected, atol=1e-4)
    assert tuple(score.is_greedy for score in scores) == greedy
