"""The best size for a compute budget, by the three approaches of Hoffmann et al. 2022."""

import itertools
import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from lmscale.scaling.laws import Estimate, Law, NoFit
from lmscale.scaling.points import Point, by_budget, cluster

Curve = tuple[np.ndarray, np.ndarray]  # FLOPs so far, and loss


class FlopsPerToken:
    """What a token costs at any size, in the runs' own count of parameters and FLOPs.

    That is not 6N: attention and the output layer add shares that fade as N^(-1/3) and N^(-2/3). A table
    with one ratio throughout, such as 6N or 8N, keeps it.
    """

    def __init__(self, points: Sequence[Point]) -> None:
        params = np.array([float(point.params) for point in points])
        excess = np.log([point.flops / (6 * point.params * point.tokens) for point in points])
        self.smallest = params.min()
        terms = self._terms(params)
        unexplained = excess - terms @ np.linalg.lstsq(terms, excess)[0]
        # FLOPs in a table are often rounded, so one ratio need only fit about as well as the fading shares.
        self.constant = excess.mean() if excess.std() < max(0.003, 1.2 * unexplained.std()) else 0.0
        self.fading = np.zeros(2) if self.constant else np.linalg.lstsq(terms, excess)[0]

    def _terms(self, params: np.ndarray) -> np.ndarray:
        width = np.cbrt(np.maximum(params / self.smallest, 0.25))  # not trusted far below the smallest run
        return np.stack([1 / width, 1 / width**2], -1)

    def __call__(self, params: np.ndarray) -> np.ndarray:
        return 6 * params * np.exp(self.constant + self._terms(params) @ self.fading)


def envelope(
    points: Sequence[Point], curves: Mapping[str, Sequence[Curve]], cost: FlopsPerToken
) -> list[Point]:
    """Approach 1: each compute at which a larger size takes over the lowest loss from a smaller one.

    The best size there lies between the two. The sweep's edges cannot distort a crossing, as they would the
    range over which a size wins.
    `curves` holds training curves by size. Without them, a size's final losses make up its curve.
    """
    sizes = cluster(points, "params")
    if sum(len(cluster(same, "tokens")) > 1 for same in sizes) < 3:
        # Midway through its schedule a run is worse than one made for that length, so curves alone mislead.
        raise NoFit("Needs at least 3 sizes that were each trained for more than one length.")
    lines = [
        [curve for name in dict.fromkeys(point.size for point in same) for curve in curves.get(name, ())]
        or [tuple(np.array(sorted((point.flops, point.value) for point in same)).T)]
        for same in sizes
    ]
    finals = np.log([point.flops for point in points])
    grid = np.linspace(finals.min(), finals.max(), 1500)
    losses = np.array(
        [
            np.min([np.interp(grid, np.log(x), np.log(y), left=np.inf, right=np.inf) for x, y in own], 0)
            for own in lines
        ]
    )
    winner, optima = losses.argmin(0), []
    for small, large in itertools.pairwise(np.unique(winner[np.isfinite(losses).any(0)])):
        contested = np.isfinite(losses[[small, large]]).all(0) & np.isin(winner, (small, large))
        wins, by_small = grid[contested], winner[contested] == small
        if by_small.any() and not by_small.all():
            flops = float(np.exp(wins[by_small.sum()]))  # noisy curves cross many times; this is the balance
            optima.append(optimum_at(flops, math.sqrt(sizes[small][0].params * sizes[large][0].params), cost))
    return optima


def optimum_at(flops: float, params: float, cost: FlopsPerToken) -> Point:
    return Point(
        f"the optimum at {flops:.2g} FLOPs", params, flops / float(cost(np.array(params))), flops, params
    )


@dataclass(frozen=True)
class IsoFlop:
    """Approach 2: the runs of one budget, and the parabola through their loss against log size."""

    flops: float
    points: Sequence[Point]
    parabola: np.polynomial.Polynomial
    params: float | None  # at the parabola's minimum; None if the runs do not bracket one
    advice: str


def isoflops(points: Sequence[Point]) -> list[IsoFlop]:
    """Every budget at which three or more sizes were trained.

    Where budgets are not stated, one with under half the sizes of the fullest is taken for a coincidence.
    """
    budgets = [sorted(group, key=lambda point: point.params) for group in by_budget(points)]
    sizes = [len(cluster(group, "params")) for group in budgets]
    needed = 3 if all(point.budget for point in points) else max(3, max(sizes) // 2)
    return [_isoflop(group) for group, count in zip(budgets, sizes, strict=True) if count >= needed]


def _isoflop(points: Sequence[Point]) -> IsoFlop:
    flops = points[0].budget or statistics.geometric_mean(point.flops for point in points)
    x, losses = np.log([float(point.params) for point in points]), [point.value for point in points]
    parabola = np.polynomial.Polynomial.fit(x, losses, 2)
    slope, best = parabola.deriv(), int(np.argmin(losses))
    if best == len(points) - 1 or (best > 0 and slope(x[-1]) <= 0):
        return IsoFlop(flops, points, parabola, None, "unbracketed: add larger sizes")
    if best == 0 or slope(x[0]) >= 0:
        return IsoFlop(flops, points, parabola, None, "unbracketed: add smaller sizes")
    return IsoFlop(flops, points, parabola, float(np.exp(slope.roots()[0].real)), "")


def parametric_size(law: Law, cost: FlopsPerToken, budgets: Sequence[float] | np.ndarray) -> np.ndarray:
    """Approach 3: the size [1 + samples, budgets] that minimises Chinchilla's law at each budget."""
    a, b, alpha, beta = (law.coefficient_draws[name][:, None] for name in ("A", "B", "alpha", "beta"))
    flops = np.asarray(budgets, float)

    def loss(log_params: np.ndarray) -> np.ndarray:
        log_tokens = np.log(flops / cost(np.exp(log_params)))
        return np.logaddexp(np.log(a) - alpha * log_params, np.log(b) - beta * log_tokens)

    # The closed form needs FLOPs = 6ND exactly, so bisect on the sign of the slope.
    low, high = np.zeros((len(a), len(flops))), np.log(flops) + np.zeros_like(a)
    for _ in range(32):
        middle = (low + high) / 2
        falls = loss(middle + 1e-4) < loss(middle - 1e-4)
        low, high = np.where(falls, middle, low), np.where(falls, high, middle)
    return np.exp(low)


def parametric_loss(law: Law, params: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    """Chinchilla's law with each bootstrap sample at its own size and tokens."""
    c = {name: draws[:, None] for name, draws in law.coefficient_draws.items()}
    with np.errstate(over="ignore", divide="ignore"):
        return c["E"] + c["A"] / params ** c["alpha"] + c["B"] / tokens ** c["beta"]


@dataclass(frozen=True)
class Allocation:
    """One approach's answer to "for this much compute, what size and how many tokens?"."""

    flops: float
    approach: str
    params: Estimate
    tokens: Estimate
    loss: Estimate | None
