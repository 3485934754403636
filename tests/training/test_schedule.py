import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lmscale.errors import UserError
from lmscale.training.schedule import make_schedule
from lmscale.training.settings import TrainSettings


def schedule_of(length=10, **train):
    return make_schedule(TrainSettings(**train), length, flops_per_token=lambda length: 100)


def test_warm_up_and_cosine_equal_optax():
    schedule = schedule_of(steps=100, warmup_steps=10)
    rates = [schedule.rate(step) for step in range(1, 101)]
    np.testing.assert_allclose(
        rates, optax.warmup_cosine_decay_schedule(0, 1, 10, 100, 0.1)(np.arange(1, 101)), 1e-5
    )
    assert (rates[0], rates[9], rates[99]) == (0.1, 1, 0.1)
    assert rates[89] > 0.12


def test_counts_stay_exact_past_32_bits():
    schedule = schedule_of(length=2047, tokens=300 * 10**9, batch_size=257)
    step = 2**31 // (2047 * 257) + 1
    assert schedule.tokens_after(step - 1) < 2**31 < schedule.tokens_after(step) == step * 2047 * 257
    assert schedule.rows_of(schedule.steps).stop * 2047 == schedule.tokens


@given(st.integers(1, 10**7), st.integers(1, 300), st.integers(1, 40), st.floats(0, 1))
def test_a_token_budget_is_met_within_one_step(tokens, batch_size, ramp_from, ramp_fraction):
    schedule = schedule_of(
        tokens=tokens, batch_size=batch_size, ramp_from=ramp_from, ramp_fraction=ramp_fraction
    )
    assert tokens <= schedule.tokens < tokens + 10 * batch_size + 10
    sizes = [phase.rows for phase in schedule.phases]
    assert sizes == sorted(sizes)


@given(st.integers(1, 500), st.integers(1, 300), st.integers(1, 40), st.floats(0, 1))
def test_steps_read_each_row_once_and_in_order(steps, batch_size, ramp_from, ramp_fraction):
    schedule = schedule_of(
        steps=steps, batch_size=batch_size, ramp_from=ramp_from, ramp_fraction=ramp_fraction
    )
    assert schedule.steps == steps
    spans = [schedule.rows_of(step) for step in range(1, steps + 1)]
    assert [span.start for span in spans] == [0] + [span.stop for span in spans[:-1]]
    assert all(0 < schedule.rate(step) <= 1 for step in range(1, steps + 1))


@given(st.integers(5, 300), st.integers(1, 300), st.integers(0, 5), st.floats(0.05, 0.9))
def test_a_longer_wsd_run_shares_the_stable_steps(steps, more, warmup_steps, cooldown_fraction):
    shared = {"schedule": "wsd", "warmup_steps": warmup_steps, "cooldown_fraction": cooldown_fraction}
    short, long = schedule_of(steps=steps, **shared), schedule_of(steps=steps + more, **shared)
    assert all(short.rate(step) == long.rate(step) for step in range(1, (short.last_stable_step or 0) + 1))


def test_a_warm_up_longer_than_the_run_is_refused():
    with pytest.raises(UserError, match="warmup_steps=20 is longer than the run's 10 steps"):
        schedule_of(steps=10, warmup_steps=20)


def test_bert_s_rows_lengthen_while_its_rate_goes_by_steps():
    plain = {"steps": 100, "warmup_steps": 10, "schedule": "linear", "batch_size": 4}
    schedule = schedule_of(512, short_length=128, short_fraction=0.9, **plain)
    assert (schedule.length_of(90), schedule.length_of(91)) == (128, 512)
    assert schedule.tokens == 4 * (90 * 128 + 10 * 512)
    assert [schedule.rate(step) for step in range(1, 101)] == list(
        map(schedule_of(512, **plain).rate, range(1, 101))
    )
    by_tokens = schedule_of(512, short_length=128, short_fraction=0.9, batch_size=4, tokens=schedule.tokens)
    assert by_tokens.phases == schedule.phases
