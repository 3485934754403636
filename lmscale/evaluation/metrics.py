"""From a measure of each item to a task's value and its standard error."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from lmscale.evaluation.task import Item

RESAMPLES = 1000
_LARGEST_EXPONENT = 300  # text without spaces is one huge word, whose perplexity must still fit in JSON
Measure = float | list[float]


@dataclass(frozen=True)
class Metric:
    """The mean of one number per item or, with `combine`, a function of counts summed over the items."""

    name: str
    measure: Callable[[str, "Item"], Measure] | None = field(default=None, repr=False)  # of a prediction
    combine: Callable[[np.ndarray], float] | None = field(default=None, repr=False)
    whole_group: bool = False  # a group of items is right only if all of them are


def estimate(metric: Metric, measures: np.ndarray, groups: np.ndarray) -> tuple[list[float], float | None]:
    """The value under each seed, and the standard error of their mean. `measures` is (seed, item, count).

    Items of one group, such as the turns of a conversation, are not independent: the group is the sample.
    """
    sums, sizes = _by_group(metric, measures, groups)
    values = _values(metric, sums, sizes)
    count = len(sizes)
    if count < 2:
        return values, None
    if metric.combine is None:
        residuals = sums[:, :, 0].mean(axis=0) - np.mean(values) * sizes
        variance = (residuals**2).sum() * count / (count - 1) / sizes.sum() ** 2
    else:
        rng = np.random.default_rng(0)
        weights = (np.bincount(rng.integers(count, size=count), minlength=count) for _ in range(RESAMPLES))
        variance = np.var([np.mean([metric.combine(total) for total in w @ sums]) for w in weights], ddof=1)
    if len(values) > 1:
        variance += np.var(values, ddof=1) / len(values)
    return values, math.sqrt(variance)


def value(metric: Metric, measures: np.ndarray, groups: np.ndarray) -> float:
    """Of (item, count) measures."""
    return _values(metric, *_by_group(metric, measures[None], groups))[0]


def _by_group(metric: Metric, measures: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each group's measures as (seed, group, count), and its weight in a mean."""
    order = np.argsort(groups, kind="stable")
    _, starts, sizes = np.unique(groups[order], return_index=True, return_counts=True)
    if metric.whole_group:
        return np.multiply.reduceat(measures[:, order], starts, axis=1), np.ones_like(sizes)
    return np.add.reduceat(measures[:, order], starts, axis=1), sizes


def _values(metric: Metric, sums: np.ndarray, sizes: np.ndarray) -> list[float]:
    combine = metric.combine or (lambda total: total[0] / sizes.sum())
    return [float(combine(total)) for total in sums.sum(axis=1)]


def perplexity(sums: np.ndarray) -> float:
    """From (log-probability, units)."""
    return math.exp(min(-sums[0] / max(sums[1], 1), _LARGEST_EXPONENT))


def bits_per_unit(sums: np.ndarray) -> float:
    return float(-sums[0] / max(sums[1], 1) / math.log(2))


def class_f1(name: str, classes: Sequence[str]) -> Metric:
    """The F1 of each of these classes against the rest, averaged."""

    def measure(prediction: str, item: "Item") -> list[float]:
        said, true = np.equal(classes, prediction), np.equal(classes, item.answers[0])
        return [*(2.0 * (said & true)).tolist(), *(1.0 * said + true).tolist()]

    def combine(sums: np.ndarray) -> float:
        hits, mentions = sums.reshape(2, -1)
        return float(np.mean(hits / np.maximum(mentions, 1)))

    return Metric(name, measure, combine)
