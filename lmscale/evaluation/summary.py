"""From per-item records to the scores of one task at one number of shots."""

import array
import collections
import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from lmscale.evaluation.metrics import Measure, Metric, estimate, value
from lmscale.evaluation.task import Record
from lmscale.results import Score

Columns = dict[str, np.ndarray]  # by name: (item, count)


def columns(rows: Iterable[Mapping[str, Measure]]) -> Columns:
    packed: dict[str, array.array] = collections.defaultdict(lambda: array.array("d"))
    count = 0
    for row in rows:
        count += 1
        for name, measure in row.items():
            packed[name].extend(measure if isinstance(measure, list) else [measure])
    return {name: np.asarray(numbers).reshape(count, -1) for name, numbers in packed.items()}


@dataclass(frozen=True)
class Tally:
    """The few numbers per item that outlive a trial's records."""

    measures: Columns
    shots_used: np.ndarray
    truncated: np.ndarray


def tally(records: Iterable[Record]) -> Tally:
    measures = columns(
        record["metrics"] | record["counts"] | {name: record[name] for name in ("shots_used", "truncated")}
        for record in records
    )
    shots_used, truncated = measures.pop("shots_used"), measures.pop("truncated")
    return Tally(measures, shots_used, truncated)


@dataclass(frozen=True)
class Summary:
    blank: Score  # what all the scores have in common
    metrics: Sequence[Metric]
    tallies: Sequence[Tally]  # one for each seed
    groups: np.ndarray  # of each item
    chance: Columns

    def scores(self) -> Iterator[Score]:
        everything = np.ones(len(self.groups), bool)
        for metric in self.metrics:
            score, by_seed = self._score(metric, everything)
            yield dataclasses.replace(score, primary=metric is self.metrics[0])
            if len(by_seed) > 1 and metric.name != "tied":
                spread = float(np.std(by_seed, ddof=1))
                stderr = spread / math.sqrt(2 * (len(by_seed) - 1))
                name = f"{metric.name}_seed_std"
                yield dataclasses.replace(score, metric=name, value=spread, stderr=stderr, baseline=None)

    def clean_scores(self, clean: np.ndarray) -> Iterator[Score]:
        name = "clean_fraction"
        (share,), stderr = estimate(Metric(name), clean[None, :, None].astype(float), self.groups)
        yield dataclasses.replace(self.blank, metric=name, value=share, stderr=stderr, items=len(clean))
        for metric in self.metrics:
            keep = ~np.isin(self.groups, self.groups[~clean]) if metric.whole_group else clean
            if keep.any() and metric.name != "tied":
                yield dataclasses.replace(self._score(metric, keep)[0], metric=f"{metric.name}_clean")

    def _score(self, metric: Metric, keep: np.ndarray) -> tuple[Score, list[float]]:
        measures = np.stack([tally.measures[metric.name][keep] for tally in self.tallies])
        groups, chance = self.groups[keep], self.chance.get(metric.name)
        by_seed, stderr = estimate(metric, measures, groups)
        shots_used = float(np.mean([tally.shots_used[keep] for tally in self.tallies]))
        score = dataclasses.replace(
            self.blank,
            metric=metric.name,
            value=float(np.mean(by_seed)),
            stderr=stderr,
            baseline=None if chance is None else value(metric, chance[keep], groups),
            items=len(groups),
            shots_used=None if self.blank.shots is None else shots_used,
            truncated=float(np.mean([tally.truncated[keep] for tally in self.tallies])),
        )
        return score, by_seed
