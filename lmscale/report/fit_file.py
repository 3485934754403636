"""fit.json: every law, unrounded."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from lmscale.report.fits import Family, Fits, ScoreFit
from lmscale.scaling.laws import Forecast, Law


def content(fits: Fits) -> dict[str, Any]:
    """With one group of runs, Chinchilla's coefficients also stand at the top."""
    groups = [_family(family) for family in fits.families]
    top = groups[0]["laws"].get("chinchilla", {}) if len(groups) == 1 else {}
    return _without_non_finite(
        {
            **top.get("coefficients", {}),
            **{key: top[key] for key in ("intervals", "objective", "largest_held_out") if top},
            "parameter_count": fits.parameter_count,
            "flop_count": fits.flop_count,
            "bootstrap_samples": fits.samples,
            "left_out": [{"run": run, "reason": reason} for run, reason in fits.left_out],
            "groups": groups,
        }
    )


def _family(family: Family) -> dict[str, Any]:
    analysis = family.analysis
    laws = {name: _law(law, family.budgets) for name, law in analysis.laws.items()}
    if "chinchilla" in laws:
        laws["chinchilla"]["size_exponent"] = dataclasses.asdict(analysis.size_exponent())
    return {
        "name": family.name,
        "laws": laws,
        "not_fitted": analysis.refusals,
        "allocations": [dataclasses.asdict(answer) for answer in family.allocations],
        "isoflop_budgets": [
            {
                "flops": budget.flops,
                "runs": len(budget.points),
                "best_params": budget.params,
                "advice": budget.advice,
                "disagreement_with_parametric_fit": analysis.disagreement(budget),
            }
            for budget in analysis.isoflops
        ],
        "scores": [_score(score, family.budgets) for score in family.scores],
    }


def _score(score: ScoreFit, budgets: Sequence[float]) -> dict[str, Any]:
    task = score.task
    outcome = _law(score.law, budgets) if score.law else {"not_fitted": score.refusal}
    return {
        "task": task.name,
        "metric": task.metric,
        "protocol": task.protocol,
        "shots": score.shots,
        **outcome,
    }


def _law(law: Law, budgets: Sequence[float]) -> dict[str, Any]:
    of_compute = law.form.variables == ("flops",)
    return {
        "formula": law.form.formula,
        "coefficients": {name: estimate.value for name, estimate in law.coefficients.items()},
        "intervals": {name: [estimate.low, estimate.high] for name, estimate in law.coefficients.items()},
        "bootstrap": law.bootstrap,
        "objective": law.objective,
        "points": [point.name for point in law.points],
        "largest_held_out": _forecast(law.check) if law.check else None,
        "held_out": [_forecast(forecast) for forecast in law.forecasts],
        "at_budgets": [{"flops": c, **dataclasses.asdict(law.predict(c))} for c in budgets if of_compute],
    }


def _forecast(forecast: Forecast) -> dict[str, Any]:
    return {
        "run": forecast.point.name,
        "flops": forecast.point.flops,
        "times_the_compute_fitted": forecast.reach,
        "actual": forecast.point.value,
        "predicted": forecast.predicted.value,
        "interval": [forecast.predicted.low, forecast.predicted.high],
        "relative_error": forecast.relative_error,
    }


def _without_non_finite(value: Any) -> Any:
    """JSON has no infinity, which the end of an interval can be."""
    if isinstance(value, dict):
        return {key: _without_non_finite(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_without_non_finite(inner) for inner in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
