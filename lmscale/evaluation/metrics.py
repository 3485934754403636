"""From a measure of each item to a task's value and its standard error."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

import numpy as np

if TYPE_CHECKING:
    from lmscale.evaluation.task import Item

RESAMPLES = 1000
Measure = float | list[float]


@dataclass(frozen=True)
class Metric:
    """The mean of one number per item or, with `combine`, a function of counts summed over the items."""

    name: str
    measure: Callable[[str, "Item"], Measure] | None = field(default=None, repr=False)  # of a prediction
    combine: Callable[[np.ndarray], float] | None = field(default=None, repr=False)
    chance: Literal["random_choice", "commonest_answer"] | None = None
    whole_group: bool = False  # a group of items scores its worst item's measure


def estimate(metric: Metric, measures: np.ndarray, groups: Sequence[str]) -> tuple[list[float], float | None]:
    """The value under each seed, and the standard error of their mean. `measures` is (seed, item, count)."""
    if metric.whole_group:
        names, index = np.unique(groups, return_inverse=True)
        measures = np.stack([measures[:, index == group].min(axis=1) for group in range(len(names))], axis=1)
    seeds, items, _ = measures.shape
    combine = metric.combine or (lambda sums: sums[0] / items)
    values = [float(combine(sums)) for sums in measures.sum(axis=1)]
    if items < 2:
        return values, None
    if metric.combine is None:
        variance = measures.mean(axis=0).var(ddof=1) / items
    else:
        rng = np.random.default_rng(0)
        weights = (np.bincount(rng.integers(items, size=items), minlength=items) for _ in range(RESAMPLES))
        variance = np.var([np.mean([combine(sums) for sums in w @ measures]) for w in weights], ddof=1)
    if seeds > 1:
        variance += np.var(values, ddof=1) / seeds
    return values, math.sqrt(variance)


def perplexity(sums: np.ndarray) -> float:
    """From (log-probability, units)."""
    return float(np.exp(-sums[0] / sums[1]))


def bits_per_unit(sums: np.ndarray) -> float:
    return float(-sums[0] / sums[1] / math.log(2))


def class_f1(name: str, classes: Sequence[str]) -> Metric:
    """The F1 of each of these classes against the rest, averaged."""

    def measure(prediction: str, item: "Item") -> list[float]:
        said, true = np.equal(classes, prediction), np.equal(classes, item.answers[0])
        return [*(2.0 * (said & true)).tolist(), *(1.0 * said + true).tolist()]

    def combine(sums: np.ndarray) -> float:
        hits, mentions = sums.reshape(2, -1)
        return float(np.mean(hits / np.maximum(mentions, 1)))

    return Metric(name, measure, combine)
