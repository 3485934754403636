"""Runs as the laws see them."""

import dataclasses
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

# Budgets meant to be equal differ a little, since every run is rounded to whole batches.
TOLERANCE = {"params": 1.02, "tokens": 1.03, "flops": 1.1}


@dataclass(frozen=True)
class Point:
    name: str
    params: float
    tokens: float
    flops: float
    value: float  # what a law predicts; the final loss unless stated
    size: str = ""
    budget: float | None = None  # the IsoFLOP budget that the run was made for
    stderr: float = 0.0  # of a task score, from its test items


def merge_repeats(points: Sequence[Point]) -> list[Point]:
    """Averages seeds and repeated rows, which would narrow the intervals and leak into the check."""
    repeats: dict[tuple[float, float], list[Point]] = {}
    for point in points:
        repeats.setdefault((point.params, point.tokens), []).append(point)
    return [
        dataclasses.replace(
            same[0],
            name=same[0].name + (f" and {len(same) - 1} more" if len(same) > 1 else ""),
            value=statistics.fmean(point.value for point in same),
        )
        for _, same in sorted(repeats.items())
    ]


def cluster(points: Sequence[Point], field: str) -> list[list[Point]]:
    """Groups of points whose `field` is all but equal, in ascending order. The fullest form first."""
    left = sorted(points, key=lambda point: getattr(point, field))
    logs = np.log([float(getattr(point, field)) for point in left])
    groups = []
    while left:
        ends = np.searchsorted(logs, logs + math.log(TOLERANCE[field]), side="right")
        start = int(np.argmax(ends - np.arange(len(left))))
        members = slice(start, ends[start])
        groups.append(left[members])
        del left[members]
        logs = np.delete(logs, members)
    return sorted(groups, key=lambda group: getattr(group[0], field))


def by_budget(points: Sequence[Point]) -> list[list[Point]]:
    """Runs of equal compute: by their stated budget where all have one, otherwise by their FLOPs."""
    if not all(point.budget for point in points):
        return cluster(points, "flops")
    return [[p for p in points if p.budget == budget] for budget in sorted({p.budget or 0 for p in points})]


def frontier(points: Sequence[Point]) -> list[Point]:
    """The best run of each budget, unless a cheaper run beats it.

    With one run per size nothing was chosen between, so all stay: dropping the unlucky ones would bias a fit.
    """
    best = [min(group, key=lambda point: point.value) for group in by_budget(points)]
    if len(cluster(points, "params")) == len(points):
        return best
    lowest = np.minimum.accumulate([point.value for point in best])
    return [point for point, record in zip(best, lowest, strict=True) if point.value == record]
