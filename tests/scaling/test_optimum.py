"""The best size for a budget, against the closed form for a known law."""

import numpy as np
import pytest
import scipy.optimize

from lmscale.scaling import optimum
from lmscale.scaling.analysis import analyse
from lmscale.scaling.points import Point

BUDGETS = (1e18, 1e19, 1e20, 1e21)


def loss(params, tokens):
    return 1.7 + 400 / params**0.34 + 410 / tokens**0.28


def best_size(flops):
    """Hoffmann et al. 2022, equation 4."""
    return (0.34 * 400 / (0.28 * 410)) ** (1 / 0.62) * (flops / 6) ** (0.28 / 0.62)


def run(params, flops, cost=lambda params: 6 * params):
    tokens = flops / cost(params)
    return Point("", params, tokens, flops, loss(params, tokens), f"{params:g}")


def around_the_best(factors, budgets=BUDGETS):
    return [run(best_size(flops) * factor, flops) for flops in budgets for factor in factors]


def test_all_three_approaches_find_the_best_size():
    sizes = 2e7 * 2.0 ** np.arange(9)
    analysis = analyse([run(n, c) for c in np.geomspace(1e18, 1e21, 7) for n in sizes], 100)
    answers = {answer.approach: answer for answer in analysis.allocate(1e22)}
    for approach, tolerance in {"chinchilla": 1e-3, "isoflop": 0.1, "envelope": 0.1}.items():
        assert answers[approach].params.value == pytest.approx(best_size(1e22), rel=tolerance)
        assert 6 * answers[approach].params.value * answers[approach].tokens.value == pytest.approx(1e22)


def test_the_envelope_of_training_curves_is_not_bent_by_the_sweeps_edges():
    points = [run(n, c) for c in (1e18, 1e19, 1e20) for n in 2e7 * 2.0 ** np.arange(8)]
    flops = np.geomspace(1e16, 1e20, 200)
    curves = {p.size: [(flops, loss(p.params, flops / (6 * p.params)))] for p in points}
    law = analyse(points, 100, curves=curves).laws["envelope"]
    assert law.coefficients["a"].value == pytest.approx(0.28 / 0.62, abs=0.005)


def test_one_length_per_size_gives_no_envelope():
    points = [run(n, 6e9 * n) for n in 2e7 * 2.0 ** np.arange(8)]
    tokens = np.geomspace(1e6, 1e9, 50)
    curves = {p.size: [(6 * p.params * tokens, loss(p.params, tokens))] for p in points}
    assert "more than one length" in analyse(points, 100, curves=curves).refusals["envelope"]


@pytest.mark.parametrize(("factors", "advice"), [((0.05, 0.1, 0.3), "larger"), ((3, 10, 30), "smaller")])
def test_a_budget_whose_loss_only_falls_or_rises_has_no_optimum(factors, advice):
    analysis = analyse(around_the_best((0.3, 1, 3)) + around_the_best(factors, [1e22]), 100)
    assert analysis.isoflops[-1].params is None
    assert analysis.isoflops[-1].advice == f"unbracketed: add {advice} sizes"
    assert len(analysis.laws["isoflop"].points) == len(BUDGETS)


def test_an_off_centre_grid_shows_as_disagreement_with_the_parametric_fit():
    centred, skewed = (analyse(around_the_best(f), 100) for f in ((0.5, 1, 2), (0.3, 1, 5, 30, 200)))
    assert abs(centred.disagreement(centred.isoflops[0])) < 0.01
    budget = skewed.isoflops[0]
    assert abs(skewed.disagreement(budget)) > 0.1
    assert skewed.disagreement(budget) == pytest.approx(budget.params / best_size(1e18) - 1, abs=1e-3)


def test_the_allocation_spends_the_budget_in_the_runs_own_flops():
    def cost(params):
        return 6 * params * (1 + 200 / params ** (1 / 3))

    points = [run(best_size(c) * f, c, cost) for c in BUDGETS for f in (0.2, 0.5, 1, 2, 5)]
    answer = analyse(points, 100).allocate(1e21)[0]
    truth = scipy.optimize.minimize_scalar(lambda x: run(np.exp(x), 1e21, cost).value, (18, 24))
    assert answer.params.value == pytest.approx(np.exp(truth.x), rel=0.01)
    assert cost(answer.params.value) * answer.tokens.value == pytest.approx(1e21, rel=0.01)


def test_the_envelope_of_many_close_and_noisy_sizes_follows_the_frontier():
    random = np.random.default_rng(0)
    pairs = zip(10 ** random.uniform(7, 10, 3000), 10 ** random.uniform(9, 12, 3000), strict=True)
    points = [Point("", n, d, 6 * n * d, loss(n, d) * random.lognormal(0, 0.005)) for n, d in pairs]
    optima = optimum.envelope(points, {}, optimum.FlopsPerToken(points))
    slope, _ = np.polyfit(*np.log([(point.flops, point.params) for point in optima]).T, 1)
    assert slope == pytest.approx(0.28 / 0.62, abs=0.07)
