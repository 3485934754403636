"""Everything that can be fitted to one family of runs, and the reason for whatever cannot."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from lmscale.scaling import forms, laws, optimum
from lmscale.scaling.laws import Estimate, Law, NoFit
from lmscale.scaling.optimum import Allocation, Curve, FlopsPerToken, IsoFlop
from lmscale.scaling.points import TOLERANCE, Point, cluster, frontier, merge_repeats

TITLES = {
    "chinchilla": "Loss from size and tokens (Chinchilla's approach 3)",
    "isoflop": "Best size from IsoFLOP parabolas (Chinchilla's approach 2)",
    "envelope": "Best size from the envelope of loss curves (Chinchilla's approach 1)",
    "gpt4": "Loss from compute, with a floor (GPT-4)",
    "kaplan_compute": "Loss from compute (Kaplan)",
    "kaplan_params": "Loss from size, at equal tokens (Kaplan)",
    "kaplan_tokens": "Loss from tokens, at equal size (Kaplan)",
    "kaplan": "Loss from size and tokens (Kaplan)",
}
APPROACHES = {"chinchilla": "parametric fit", "isoflop": "IsoFLOP parabolas", "envelope": "envelope"}


@dataclass(frozen=True)
class Analysis:
    points: list[Point]
    held_out: list[Point]
    laws: dict[str, Law]  # by the keys of TITLES
    refusals: dict[str, str]
    isoflops: list[IsoFlop]
    cost: FlopsPerToken

    def best_size(self, approach: str, budgets: Sequence[float] | np.ndarray) -> np.ndarray:
        """[1 + samples, budgets], by one of APPROACHES."""
        law = self.laws[approach]
        return (
            optimum.parametric_size(law, self.cost, budgets)
            if approach == "chinchilla"
            else law.draws(budgets)
        )

    def best_loss(self, budgets: Sequence[float] | np.ndarray) -> np.ndarray:
        """The compute-optimal frontier [1 + samples, budgets] of Chinchilla's law."""
        params = self.best_size("chinchilla", budgets)
        return optimum.parametric_loss(self.laws["chinchilla"], params, np.array(budgets) / self.cost(params))

    def allocate(self, flops: float) -> list[Allocation]:
        answers = []
        for approach in filter(self.laws.__contains__, APPROACHES):
            params = self.best_size(approach, [flops])[:, 0].clip(1, flops)
            loss = Estimate.of(self.best_loss([flops])[:, 0]) if approach == "chinchilla" else None
            tokens = Estimate.of(flops / self.cost(params))
            answers.append(Allocation(flops, approach, Estimate.of(params), tokens, loss))
        return answers

    def default_budgets(self) -> list[float]:
        largest = float(f"{max(point.flops for point in self.points):.0e}")
        return [float(f"{largest * 10**power:.0e}") for power in range(4)]

    def disagreement(self, isoflop: IsoFlop) -> float | None:
        """How far the parabola's best size is from the parametric fit's; a grid off centre biases it."""
        if isoflop.params is None or "chinchilla" not in self.laws:
            return None
        return isoflop.params / float(self.best_size("chinchilla", [isoflop.flops])[0, 0]) - 1

    def size_exponent(self) -> Estimate:
        """a in N_opt ∝ C^a, which Chinchilla's law implies where FLOPs are proportional to ND."""
        draws = self.laws["chinchilla"].coefficient_draws
        return Estimate.of(draws["beta"] / (draws["alpha"] + draws["beta"]))


def analyse(
    runs: Sequence[Point],
    samples: int,
    held_out: Sequence[Point] = (),
    curves: Mapping[str, Sequence[Curve]] | None = None,
) -> Analysis:
    """`runs` is not empty, and differs only in size, length and seed. `curves` are theirs, by size."""
    points, unseen = merge_repeats(runs), merge_repeats(held_out)
    cost, budgets, best = FlopsPerToken(points), optimum.isoflops(points), frontier(points)
    minima = [optimum.optimum_at(b.flops, b.params, cost) for b in budgets if b.params]

    def best_sizes(optima: list[Point], what: str) -> Law:
        if len(optima) < 3:
            raise NoFit(f"Needs at least 3 {what}; has {len(optima)}.")
        return laws.fit(forms.OPTIMAL_SIZE, optima, samples)

    def at_equal(field: str, form: forms.Form) -> Law:
        same, forecast = _at_equal(field, points, unseen)
        return laws.fit(form, same, samples, forecast)

    fitters: dict[str, Callable[[], Law]] = {
        "chinchilla": lambda: laws.fit(forms.CHINCHILLA, points, samples, unseen),
        "isoflop": lambda: best_sizes(minima, "budgets whose best size lies between a smaller and a larger"),
        "envelope": lambda: best_sizes(
            optimum.envelope(points, curves or {}, cost), "points at which a larger size overtakes a smaller"
        ),
        "gpt4": lambda: laws.fit(forms.GPT4_LOSS, best, samples, unseen),
        "kaplan_compute": lambda: laws.fit(forms.power_law("C", "flops"), best, samples, unseen),
        "kaplan_params": lambda: at_equal("tokens", forms.power_law("N", "params")),
        "kaplan_tokens": lambda: at_equal("params", forms.power_law("D", "tokens")),
        "kaplan": lambda: laws.fit(forms.KAPLAN, points, samples, unseen),
    }
    fitted, refusals = {}, {}
    for name, fitter in fitters.items():
        try:
            fitted[name] = fitter()
        except NoFit as reason:
            refusals[name] = str(reason)
    return Analysis(points, unseen, fitted, refusals, budgets, cost)


def _at_equal(
    field: str, points: Sequence[Point], unseen: Sequence[Point]
) -> tuple[list[Point], list[Point]]:
    """The most runs that share `field`, at its highest value on a tie, and the held-out runs that do too."""
    same = max(reversed(cluster(points, field)), key=len)
    level = getattr(same[0], field)
    return same, [p for p in unseen if abs(math.log(getattr(p, field) / level)) <= math.log(TOLERANCE[field])]


def fit_score(analysis: Analysis, scores: Sequence[Point], chance: float, samples: int) -> Law:
    """A score against compute, on the frontier that the loss picks: picking by score would bias it."""
    by_run = {(point.params, point.tokens): point for point in merge_repeats(scores)}

    def scored(points: Sequence[Point]) -> list[Point]:
        return [by_run[key] for point in points if (key := (point.params, point.tokens)) in by_run]

    used = scored(frontier(analysis.points))
    moving = [point for point in used if chance + 0.01 < point.value < 0.99]
    if len(used) >= 3 and len(moving) < 2:
        raise NoFit(f"Needs at least 2 runs that score between chance and the ceiling; has {len(moving)}.")
    return laws.fit(forms.gpt4_score(chance), used, samples, scored(analysis.held_out))
