"""From per-item records to the scores of one task at one number of shots."""

import collections
import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from lmscale.evaluation.metrics import Metric, estimate
from lmscale.evaluation.task import Item, Record
from lmscale.results import Score


@dataclass(frozen=True)
class Tally:
    """The few numbers per item that outlive a trial's records."""

    measures: dict[str, np.ndarray]  # by metric: (item, count)
    shots_used: np.ndarray
    truncated: int


def tally(records: Iterable[Record]) -> Tally:
    measures, shots_used, truncated = collections.defaultdict(list), [], 0
    for record in records:
        for name, value in record["metrics"].items():
            measures[name].append(record["counts"].get(name, [value]))
        shots_used.append(record["shots_used"])
        truncated += record["truncated"]
    return Tally(
        {name: np.array(rows, float) for name, rows in measures.items()}, np.array(shots_used), truncated
    )


def commonest_answer_share(items: Sequence[Item]) -> float:
    """What always giving the same, best answer would score."""
    counts = collections.Counter(answer for item in items for answer in set(item.answers))
    return max(counts.values(), default=0) / len(items)


@dataclass(frozen=True)
class Summary:
    blank: Score  # what all the scores have in common
    metrics: Sequence[Metric]
    items: Sequence[Item]
    tallies: Sequence[Tally]  # one for each seed
    commonest_answer: float

    def scores(self) -> Iterator[Score]:
        everything = np.ones(len(self.items), bool)
        for metric in self.metrics:
            score, by_seed = self._score(metric, everything)
            yield dataclasses.replace(score, primary=metric is self.metrics[0])
            if len(by_seed) > 1 and metric.name != "tied":
                spread = float(np.std(by_seed, ddof=1))
                stderr = spread / math.sqrt(2 * (len(by_seed) - 1))
                name = f"{metric.name}_seed_std"
                yield dataclasses.replace(score, metric=name, value=spread, stderr=stderr, baseline=None)

    def clean_scores(self, clean: np.ndarray) -> Iterator[Score]:
        share = Metric("clean_fraction")
        (value,), stderr = estimate(share, clean[None, :, None].astype(float), ())
        yield dataclasses.replace(self.blank, metric=share.name, value=value, stderr=stderr, items=len(clean))
        for metric in self.metrics:
            keep = self._whole_groups(clean) if metric.whole_group else clean
            if keep.any() and metric.name != "tied":
                yield dataclasses.replace(self._score(metric, keep)[0], metric=f"{metric.name}_clean")

    def _whole_groups(self, keep: np.ndarray) -> np.ndarray:
        groups = np.array([item.group for item in self.items])
        return ~np.isin(groups, groups[~keep])

    def _score(self, metric: Metric, keep: np.ndarray) -> tuple[Score, list[float]]:
        items = [item for item, kept in zip(self.items, keep, strict=True) if kept]
        measures = np.stack([tally.measures[metric.name][keep] for tally in self.tallies])
        by_seed, stderr = estimate(metric, measures, [item.group for item in items])
        shots_used = float(np.mean([tally.shots_used[keep] for tally in self.tallies]))
        score = dataclasses.replace(
            self.blank,
            metric=metric.name,
            value=float(np.mean(by_seed)),
            stderr=stderr,
            baseline=self._chance(metric, items),
            items=len(items),
            shots_used=None if self.blank.shots is None else shots_used,
        )
        return score, by_seed

    def _chance(self, metric: Metric, items: Sequence[Item]) -> float | None:
        if metric.chance != "random_choice":
            return self.commonest_answer if metric.chance else None
        odds = np.array([len(item.gold) / len(item.choices) for item in items])
        if not metric.whole_group:
            return float(odds.mean())
        groups = np.array([item.group for item in items])
        return float(np.mean([odds[groups == group].prod() for group in np.unique(groups)]))
