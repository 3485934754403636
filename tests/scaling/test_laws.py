"""Fits against known laws, SciPy and Epoch AI's published optimum."""

import itertools
import math
import re

import numpy as np
import pytest
import scipy.optimize
import scipy.special
import scipy.stats

from lmscale.scaling import forms, laws, run_table
from lmscale.scaling.analysis import analyse, fit_score
from lmscale.scaling.laws import NoFit
from lmscale.scaling.points import Point, merge_repeats

GRID = list(itertools.product(np.geomspace(1e7, 1e10, 6), np.geomspace(1e9, 1e12, 6)))


def chinchilla(params, tokens):
    return 1.7 + 400 / params**0.34 + 410 / tokens**0.28


def runs(pairs, law=chinchilla, noise=0.0, seed=0):
    random = np.random.default_rng(seed)
    return [
        Point(f"{n:g}/{d:g}", n, d, 6 * n * d, law(n, d) * math.exp(noise * random.normal()))
        for n, d in pairs
    ]


def ladder(count):
    return [(n, 20 * n) for n in np.geomspace(1e6, 1e9, count)]


def values(law):
    return {name: estimate.value for name, estimate in law.coefficients.items()}


@pytest.mark.parametrize("repeats", [1, 100])
def test_noiseless_losses_give_back_the_law(repeats):
    law = analyse(runs(GRID) * repeats, 100).laws["chinchilla"]
    assert values(law) == pytest.approx({"E": 1.7, "A": 400, "B": 410, "alpha": 0.34, "beta": 0.28}, rel=1e-4)


def test_noise_opens_the_intervals_and_repeated_rows_do_not_close_them():
    noisy = runs(GRID, noise=0.01)
    once, often = (laws.fit(forms.CHINCHILLA, merge_repeats(noisy * n), 200) for n in (1, 100))
    for name, truth in {"alpha": 0.34, "beta": 0.28}.items():
        estimate = once.coefficients[name]
        assert abs(estimate.value - truth) < estimate.high - estimate.low < 0.1
        assert estimate.high - estimate.low > 0.01
        assert often.coefficients[name].low == pytest.approx(estimate.low, abs=1e-3)


def test_intervals_from_few_runs_are_students():
    points = runs(ladder(5), lambda n, d: (8.8e13 / n) ** 0.076, noise=0.01)
    exponent = laws.fit(forms.power_law("N", "params"), points, 20_000).coefficients["alpha_N"]
    line = scipy.stats.linregress(*np.log([(point.params, point.value) for point in points]).T)
    assert exponent.value == pytest.approx(-line.slope)
    assert (exponent.high - exponent.low) / 2 == pytest.approx(
        scipy.stats.t.ppf(0.975, 3) * line.stderr, rel=0.05
    )


def test_solver_reaches_scipys_optimum():
    points = runs(GRID, noise=0.02, seed=1)
    params, tokens, losses = np.array([(p.params, p.tokens, p.value) for p in points]).T

    def residuals(theta):
        e, a, b, alpha, beta = theta
        return np.log((np.exp(e) + np.exp(a) / params**alpha + np.exp(b) / tokens**beta) / losses)

    start = [math.log(1.7), math.log(400), math.log(410), 0.34, 0.28]
    peer = scipy.optimize.least_squares(
        residuals, start, loss="huber", f_scale=1e-3, x_scale="jac", ftol=1e-14, max_nfev=5000
    )
    law = laws.fit(forms.CHINCHILLA, points, 100)
    assert law.objective == pytest.approx(scipy.special.huber(1e-3, residuals(peer.x)).sum(), rel=1e-6)
    assert values(law)["alpha"] == pytest.approx(peer.x[3], abs=1e-3)


def test_epoch_ais_fit_of_chinchillas_runs(shared_data):
    columns = run_table.Columns(params="Model Size", flops="Training FLOP")
    table = run_table.read(
        shared_data / "scaling_chinchilla/svg_extracted_data.csv.gz", columns, drop_highest=5
    )
    analysis = analyse([Point(r.name, r.params, r.tokens, r.flops, r.loss) for r in table.rows], 300)
    law = analysis.laws["chinchilla"]
    assert law.objective == pytest.approx(1.01827e-3, rel=1e-5)
    assert values(law) == pytest.approx(
        {"E": 1.8172, "A": 477.8, "B": 2143.9, "alpha": 0.3473, "beta": 0.3672}, rel=1e-3
    )
    assert law.coefficient_draws["alpha"].std() == pytest.approx(0.0154, rel=0.25)
    assert law.coefficient_draws["beta"].std() == pytest.approx(0.0206, rel=0.25)
    answer = analysis.allocate(5.76e23)[0]
    assert answer.tokens.value / answer.params.value == pytest.approx(18, abs=0.5)
    assert len(analysis.isoflops) == 9
    for approach, published in {"envelope": 0.50, "isoflop": 0.49}.items():
        exponent = analysis.laws[approach].coefficients["a"]
        assert exponent.low < published < exponent.high


def test_kaplans_joint_law_comes_back():
    points = runs(GRID, lambda n, d: ((6.4e13 / n) ** (0.076 / 0.103) + 1.8e13 / d) ** 0.103)
    expected = {"N_c": 6.4e13, "D_c": 1.8e13, "alpha_N": 0.076, "alpha_D": 0.103}
    assert values(laws.fit(forms.KAPLAN, points, 100)) == pytest.approx(expected, rel=1e-4)


def test_kaplans_single_laws_hold_the_other_variable_fixed():
    fitted = analyse(runs(GRID, lambda n, d: 100 * n**-0.076 * d**-0.095), 100).laws
    assert values(fitted["kaplan_params"])["alpha_N"] == pytest.approx(0.076)
    assert values(fitted["kaplan_tokens"])["alpha_D"] == pytest.approx(0.095)


def test_loss_is_forecast_at_ten_thousand_times_the_compute():
    def truth(n, d):
        return 1.5 + 900 / (6 * n * d) ** 0.15

    analysis = analyse(runs(ladder(6), truth), 100, held_out=runs([(1e11, 2e12)], truth))
    (forecast,) = analysis.laws["gpt4"].forecasts
    assert forecast.reach == pytest.approx(1e4)
    assert abs(forecast.relative_error) < 1e-4


def test_the_check_does_not_see_the_largest_run():
    points = runs(ladder(6), lambda n, d: (8.8e13 / n) ** 0.076 * (1.05 if n > 9e8 else 1))
    check = laws.fit(forms.power_law("C", "flops"), points, 100).check
    assert check.point is points[-1]
    assert check.relative_error == pytest.approx(1 / 1.05 - 1)


def test_scores_are_forecast_no_more_surely_than_they_were_measured():
    def accuracy(n, d):
        return 0.25 + 0.75 * math.exp(-3000 / (6 * n * d) ** 0.2)

    analysis = analyse(runs(ladder(6)), 100)
    scores = [
        Point(p.name, p.params, p.tokens, p.flops, p.value, stderr=0.02) for p in runs(ladder(6), accuracy)
    ]
    forecast = fit_score(analysis, scores, 0.25, 200).predict(6e10 * 2e11)
    assert forecast.value == pytest.approx(accuracy(1e10, 2e11), abs=1e-5)
    assert forecast.high - forecast.low > 0.02


def test_scores_at_chance_are_not_forecast():
    with pytest.raises(NoFit, match="between chance and the ceiling"):
        fit_score(analyse(runs(ladder(6)), 100), runs(ladder(6), lambda n, d: 0.25), 0.25, 100)


@pytest.mark.parametrize(
    ("points", "law", "message"),
    [
        (runs(ladder(1)), "kaplan_compute", "at least 3 different compute budgets; has 1"),
        (runs(ladder(2)) * 50, "kaplan_compute", "has 2"),
        (runs(ladder(8)), "chinchilla", "Tokens follow size"),
        (runs([(n, 1e9) for n, _ in ladder(8)]), "chinchilla", "3 different token counts; has 1"),
        (runs([(1e8, d) for _, d in ladder(8)]), "chinchilla", "3 different sizes; has 1"),
        (runs(GRID, lambda n, d: 1.7 + 410 / d**0.28), "chinchilla", "do not change across their sizes"),
        (runs(ladder(6), lambda n, d: n**0.05), "kaplan_compute", "do not follow this law"),
        (
            runs(ladder(4), lambda n, d: 3 / n**0.001, noise=0.05, seed=3),
            "kaplan_compute",
            "noisy|do not follow",
        ),
    ],
)
def test_too_few_or_degenerate_runs_get_a_message(points, law, message):
    analysis = analyse(points, 100)
    assert law not in analysis.laws
    assert re.search(message, analysis.refusals[law])


@pytest.mark.parametrize("loss", [0.5, 1.0, 3.0])
def test_a_constant_loss_has_no_law(loss):
    assert not analyse(runs(GRID, lambda n, d: loss), 100).laws


def test_a_floor_that_fits_to_zero_still_has_an_interval():
    losses = [1.6, 1.53, 1.44, 1.37, 1.28, 1.2]  # falling a little faster than any power law with a floor
    points = [Point(str(n), 2**n, 1e6, 1e12 * 2**n, loss) for n, loss in enumerate(losses)]
    floor = laws.fit(forms.GPT4_LOSS, points, 200).coefficients["c"]
    assert floor.value < 1e-3 and floor.high > 0.1
