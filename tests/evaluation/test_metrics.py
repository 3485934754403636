import math

import numpy as np
import pytest
import scipy.stats

from lmscale.evaluation.metrics import Metric, estimate, perplexity

RIGHT = np.random.default_rng(0).random((1, 200, 1)).round()
ALONE = np.arange(200)


def test_the_error_of_a_mean_is_the_textbook_one():
    (value,), stderr = estimate(Metric("acc"), RIGHT, ALONE)
    assert (value, stderr) == pytest.approx((RIGHT.mean(), scipy.stats.sem(RIGHT.ravel())))


def test_one_item_has_no_error():
    assert estimate(Metric("acc"), RIGHT[:, :1], ALONE[:1])[1] is None


def test_repeating_the_items_of_a_group_does_not_shrink_the_error():
    repeated = estimate(Metric("acc"), np.tile(RIGHT, (1, 5, 1)), np.tile(ALONE, 5))
    assert repeated[1] == pytest.approx(estimate(Metric("acc"), RIGHT, ALONE)[1])


def test_a_whole_group_is_right_only_if_all_its_items_are():
    measures = np.array([1.0, 1, 1, 0, 1, 1]).reshape(1, 6, 1)
    assert estimate(Metric("em", whole_group=True), measures, np.array([7, 3, 7, 3, 7, 7]))[0] == [0.5]


def test_the_resampled_error_of_a_perplexity_agrees_with_the_delta_method():
    logprobs = np.random.default_rng(0).normal(-3, 1, 200)
    measures = np.stack([logprobs, np.ones(200)], axis=1)[None]
    (value,), stderr = estimate(Metric("perplexity", combine=perplexity), measures, ALONE)
    assert value == pytest.approx(math.exp(-logprobs.mean()))
    assert stderr == pytest.approx(value * scipy.stats.sem(logprobs), rel=0.1)


def test_seeds_add_their_spread_to_the_error():
    values, stderr = estimate(Metric("acc"), np.stack([np.zeros((200, 1)), np.ones((200, 1))]), ALONE)
    assert (values, stderr) == ([0, 1], pytest.approx(0.5))
