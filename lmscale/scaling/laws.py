"""Fits one law to runs, with bootstrap intervals and a held-out check, or says why it cannot."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lmscale.scaling import solver
from lmscale.scaling.forms import Form
from lmscale.scaling.points import Point, cluster

RESAMPLE_FROM = 30  # resamples of fewer points too often leave a coefficient undetermined
MAX_EXPONENT = 5
LEAST_EFFECT = 1e-4
FLAT = 0.05  # a coefficient that moves no prediction by more than this, per unit, has all but dropped out
NOUNS = {"params": "sizes", "tokens": "token counts", "flops": "compute budgets"}


class NoFit(Exception):
    """The runs cannot support this law. The message says what they lack."""


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float | None  # the 95% bootstrap interval, if the fit had points to spare
    high: float | None

    @classmethod
    def of(cls, draws: np.ndarray) -> "Estimate":
        """From the best fit's value followed by those of the bootstrap samples."""
        low, high = np.nanpercentile(draws[1:], [2.5, 97.5]).tolist() if len(draws) > 1 else (None, None)
        return cls(float(draws[0]), low, high)


@dataclass(frozen=True)
class Forecast:
    """What a law expects of a run that it was not fitted to."""

    point: Point
    predicted: Estimate
    reach: float  # the run's compute over that of the largest run fitted

    @property
    def relative_error(self) -> float | None:
        return self.predicted.value / self.point.value - 1 if self.point.value else None


@dataclass(frozen=True)
class Law:
    form: Form
    points: Sequence[Point]
    centre: np.ndarray
    thetas: np.ndarray  # the best fit, then one row per bootstrap sample
    objective: float
    check: Forecast | None = None  # of the largest point, by a refit without it
    forecasts: tuple[Forecast, ...] = ()  # of the runs that the user held out

    def draws(self, *variables: np.ndarray | Sequence[float]) -> np.ndarray:
        """Predictions [1 + samples, n], by the best fit and then by each bootstrap sample."""
        with np.errstate(all="ignore"):
            values, _ = self.form.model(
                self.thetas, np.log(np.array(variables, float)) - self.centre[:, None]
            )
            return np.exp(values.clip(-700, 700)) if self.form.is_log else values

    def predict(self, *variables: float) -> Estimate:
        return Estimate.of(self.draws(*([value] for value in variables))[:, 0])

    def forecast(self, point: Point) -> Forecast:
        predicted = self.predict(*(getattr(point, name) for name in self.form.variables))
        return Forecast(point, predicted, point.flops / max(fitted.flops for fitted in self.points))

    @functools.cached_property
    def coefficient_draws(self) -> dict[str, np.ndarray]:
        with np.errstate(all="ignore"):
            return self.form.coefficients(self.thetas.T, self.centre)

    @functools.cached_property
    def coefficients(self) -> dict[str, Estimate]:
        return {name: Estimate.of(draws) for name, draws in self.coefficient_draws.items()}

    @property
    def bootstrap(self) -> str:
        return "resampled points" if len(self.points) >= RESAMPLE_FROM else "simulated noise"


def fit(form: Form, points: Sequence[Point], samples: int, held_out: Sequence[Point] = ()) -> Law:
    """`points` must be distinct runs: see `merge_repeats`."""
    law = _fit(form, points, samples, spare=1)
    _require_effect(law)
    for name in form.exponents:
        exponent = law.coefficients[name]
        if not 0 < exponent.value < MAX_EXPONENT:
            raise NoFit(
                f"The runs do not follow this law: its exponent {name} comes out at {exponent.value:.2g}."
            )
        if exponent.low is not None and exponent.low <= 0:
            raise NoFit(f"The runs are too few or too noisy to tell the exponent {name} from zero.")
    *smaller, largest = sorted(points, key=lambda point: (point.flops, point.params))
    try:
        check = _fit(form, smaller, samples, spare=0).forecast(largest)
    except NoFit:
        check = None
    return dataclasses.replace(law, check=check, forecasts=tuple(map(law.forecast, held_out)))


def _fit(form: Form, points: Sequence[Point], samples: int, spare: int) -> Law:
    unknowns = len(form.starts(0.0)[0])
    _require_spread(form, points, unknowns + spare)
    logs = np.log([[float(getattr(point, name)) for point in points] for name in form.variables])
    centre = logs.mean(1)
    values = np.array([point.value for point in points])
    targets, ones = np.log(values) if form.is_log else values, np.ones(len(points))

    def model(theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return form.model(theta, logs - centre[:, None])

    starts = np.array(form.starts(targets.mean()))
    thetas, costs = solver.minimise(model, starts, targets, ones, form.delta)
    best = thetas[np.nanargmin(costs)][None]
    law = Law(form, points, centre, best, float(np.nanmin(costs)))
    if not (freedom := len(points) - unknowns):
        return law

    random = np.random.default_rng(0)
    weights: np.ndarray = ones
    if len(points) >= RESAMPLE_FROM:
        weights = random.multinomial(len(points), ones / len(points), samples)
    else:
        # Few points say little about the noise, so its size is drawn too. For a line this gives Student's t.
        fitted = model(best)[0]
        noise = np.sqrt(((fitted - targets) ** 2).sum() / random.chisquare(freedom, (samples, 1)))
        # A few scores can lie on a curve by luck, but they are no surer than their test items make them.
        noise = np.maximum(noise, [point.stderr for point in points])
        targets = fitted + noise * random.standard_normal((samples, len(points)))
    refits, costs = solver.minimise(model, best.repeat(samples, 0), targets, weights, form.delta)
    if abs(model(best)[1]).max(-1).min() < FLAT:
        # At a floor of zero the objective is flat, so a sample that starts there could never find another.
        others, other_costs = solver.minimise(
            model, starts[:1].repeat(samples, 0), targets, weights, form.delta
        )
        refits = np.where((other_costs < costs)[:, None], others, refits)
    return dataclasses.replace(law, thetas=np.concatenate([best, refits]))


def _require_effect(law: Law) -> None:
    """A term that explains nothing fits with any exponent, and the bootstrap would not show it."""
    for index, name in enumerate(law.form.variables):
        ends = np.exp(law.centre)[:, None].repeat(2, 1)
        ends[index] = np.quantile([float(getattr(point, name)) for point in law.points], [0, 1])
        if math.isclose(*law.draws(*ends)[0], rel_tol=LEAST_EFFECT):
            raise NoFit(f"The runs do not follow this law: results do not change across their {NOUNS[name]}.")


def _require_spread(form: Form, points: Sequence[Point], needed: int) -> None:
    is_joint = len(form.variables) > 1
    for name in form.variables:
        have, want = len(cluster(points, name)), 3 if is_joint else needed
        if have < want:
            raise NoFit(f"Needs at least {want} different {NOUNS[name]}; has {have}.")
    if len(points) < needed:
        raise NoFit(f"Needs at least {needed} runs of different size or length; has {len(points)}.")
    if is_joint:
        params, tokens = np.log([(float(point.params), float(point.tokens)) for point in points]).T
        if np.ptp(tokens - np.polyval(np.polyfit(params, tokens, 1), params)) < np.log(1.3):
            raise NoFit(
                "Tokens follow size in these runs, so their effects cannot be told apart. "
                "Train some sizes for more than one length."
            )
