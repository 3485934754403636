"""Each metric as counts for every item, which can be summed and resampled."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from lmscale.evaluation.metrics import Metric
from lmscale.evaluation.task import Item

Measures = Mapping[Metric, np.ndarray]  # a number or a row of counts for each item

LOWER_IS_BETTER = ("rmse",)


def _f1(sums: np.ndarray) -> float:
    """From each class's hits, predictions and occurrences. A class with none of them does not count."""
    hits, said, true = sums.reshape(3, -1)
    met = said + true > 0
    return float(np.mean(2 * hits[met] / (said + true)[met])) if met.any() else 0.0


def _matthews(sums: np.ndarray) -> float:
    hits, said, true = sums.reshape(3, -1)
    count = true.sum()
    return _correlation(hits.sum() * count - said @ true, count**2 - said @ said, count**2 - true @ true)


def _pearson(sums: np.ndarray) -> float:
    count, x, y, xx, yy, xy = sums
    return _correlation(count * xy - x * y, count * xx - x**2, count * yy - y**2)


def _correlation(covariance: float, first: float, second: float) -> float:
    """A constant correlates with nothing."""
    return float(covariance / math.sqrt(first * second)) if min(first, second) > 1e-9 else 0.0


def of_classes(said: Sequence[int], true: Sequence[int], classes: int, positive: int | None) -> Measures:
    """F1 is that of the `positive` class, or else the mean over the classes."""
    guesses, answers = (np.equal.outer(side, np.arange(classes)) for side in (said, true))
    counts = np.stack([guesses & answers, guesses, answers], axis=1).astype(float)
    every = counts.reshape(len(counts), -1)
    name, chosen = ("macro_f1", every) if positive is None else ("f1", counts[:, :, positive])
    return {
        Metric("acc"): np.equal(said, true),
        Metric(name, combine=_f1): chosen,
        Metric("mcc", combine=_matthews): every,
    }


def of_numbers(said: Sequence[float], true: Sequence[float]) -> Measures:
    from scipy.stats import rankdata

    def moments(*sides: Sequence[float]) -> np.ndarray:
        x, y = (
            (np.asarray(side) - np.mean(side)) / np.ptp(side) if np.ptp(side) else np.zeros(len(side))
            for side in sides
        )
        return np.stack([np.ones_like(x), x, y, x * x, y * y, x * y], axis=1)

    errors = np.stack([np.subtract(said, true) ** 2, np.ones(len(true))], axis=1)
    return {
        Metric("spearman", combine=_pearson): moments(rankdata(said), rankdata(true)),
        Metric("pearson", combine=_pearson): moments(said, true),
        Metric("rmse", combine=lambda sums: math.sqrt(sums[0] / sums[1])): errors,
    }


def entities(tags: Sequence[str]) -> set[tuple[str, int, int]]:
    """Kind, start and stop, by the rules of CoNLL's scorer, which serve IOB1, IOB2, IOBES and BILOU."""
    found, kind, start, closed = set(), "", 0, True
    for index, tag in enumerate([*tags, "O"]):
        mark, _, own = tag.partition("-")
        if closed or own != kind or mark in "BSU":
            if kind:
                found.add((kind, start, index))
            kind, start = own, index
        closed = mark in "ELSU"
    return found


def of_tags(said: Sequence[Sequence[str]], true: Sequence[Sequence[str]], chunked: bool) -> Measures:
    def share(part: int, whole: int) -> dict:
        return {"combine": lambda sums: sums[part] / max(sums[whole], 1)}

    pairs = list(zip(said, true, strict=True))
    words = {Metric("acc", **share(0, 1)): np.array([[sum(map(str.__eq__, a, b)), len(b)] for a, b in pairs])}
    if not chunked:
        return words
    counts = np.array([[len(a & b), len(a), len(b)] for a, b in (map(entities, pair) for pair in pairs)])
    names = [Metric("f1", combine=_f1), Metric("precision", **share(0, 1)), Metric("recall", **share(0, 2))]
    return dict.fromkeys(names, counts) | words


def of_texts(metrics: Sequence[Metric], said: Sequence[str], true: Sequence[Item]) -> Measures:
    """With the metrics of few-shot evaluation."""
    return {metric: np.array(list(map(metric.measure, said, true))) for metric in metrics if metric.measure}
