"""An objective's held-out metrics, each with its standard error and what a trivial predictor scores."""

import math
from collections.abc import Mapping

import numpy as np

from lmscale.objectives.base import Batch, Tally, Validated, Variables
from lmscale.results import Score


def held_out(objective: Validated, variables: Variables, batch: Batch) -> Mapping[str, Tally]:
    return objective.held_out(variables, batch)


def scores_of(tallies: Mapping[str, Tally], baselines: Mapping[str, float], items: int) -> list[Score]:
    """In the order of `baselines`, then the rest. A tally named METRIC/baseline measures that metric's baseline."""
    measured = {name for name in tallies if name.endswith("/baseline")}
    baselines = {
        **baselines,
        **{name.removesuffix("/baseline"): ratio(*tallies[name])[0] for name in measured},
    }
    return [
        Score("validation", None, metric, *ratio(*tallies[metric]), baselines.get(metric), items=items)
        for metric in dict.fromkeys([*baselines, *tallies])
        if metric not in measured
    ]


def ratio(sums: np.typing.ArrayLike, counts: np.typing.ArrayLike) -> tuple[float, float | None]:
    """A ratio of sums, and a standard error that takes the rows to be independent."""
    above, below = np.asarray(sums, np.float64), np.asarray(counts, np.float64)
    rows, total = len(above), float(below.sum()) or math.nan
    value = float(above.sum()) / total
    spread = np.square(above - value * below).sum()
    return value, math.sqrt(spread * rows / (rows - 1)) / total if rows > 1 else None
