"""Task scores made comparable: averaged over seeds, and over tasks where their scales allow."""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from lmscale.report.sweep import group_by, is_finite
from lmscale.results import RunSummary, Score

MEAN = "Mean over tasks"


@dataclass(frozen=True)
class Task:
    """Scores are comparable only under one metric and one protocol."""

    name: str
    metric: str
    protocol: str = ""
    synthetic: bool = False

    @classmethod
    def of(cls, score: Score) -> "Task":
        return cls(score.task, score.metric, score.protocol, score.synthetic)

    @property
    def is_fraction(self) -> bool:
        return self.metric.startswith(("acc", "exact_match")) or "f1" in self.metric

    def title(self, beside: Iterable["Task"]) -> str:
        is_ambiguous = any(other.name == self.name and other.protocol != self.protocol for other in beside)
        return f"{self.name} ({self.protocol})" if is_ambiguous else self.name


@dataclass(frozen=True)
class Mark:
    """One point of a plot of scores."""

    task: Task
    size: str
    params: int
    shots: int | None
    value: float
    stderr: float | None
    baseline: float | None
    truncated: bool  # demonstrations or the start of a prompt did not fit the context


def is_truncated(score: Score) -> bool:
    lost_shots = score.shots is not None and score.shots_used is not None and score.shots_used < score.shots
    return lost_shots or bool(score.truncated)


def marks_of(run: RunSummary) -> list[Mark]:
    return [
        Mark(
            Task.of(s),
            run.size,
            run.params,
            s.shots,
            s.value,
            s.stderr if is_finite(s.stderr) else None,
            s.baseline,
            is_truncated(s),
        )
        for s in run.scores
        if s.primary and s.task != "validation" and is_finite(s.value)
    ]


def common_ground(runs: Sequence[RunSummary]) -> tuple[list[Task], set[int | None]]:
    """The most tasks and shot counts that every run has, so that all means are over the same things."""
    scored = [
        {(m.task, m.shots) for m in marks_of(run) if m.task.is_fraction} for run in runs if marks_of(run)
    ]
    everywhere = sorted(set.intersection(*scored), key=repr) if scored else []
    shots = {task: {k for _, k in pairs} for task, pairs in group_by(everywhere, lambda p: p[0]).items()}
    options = [([task for task in shots if wanted <= shots[task]], wanted) for wanted in shots.values()]
    return max(options, key=lambda option: len(option[0]) * len(option[1]), default=([], set()))


def mean_over_tasks(run: RunSummary, tasks: Sequence[Task], shots: set[int | None]) -> list[Mark]:
    chosen = [mark for mark in marks_of(run) if mark.task in tasks and mark.shots in shots]
    means = []
    for marks in group_by(chosen, lambda mark: mark.shots).values():
        errors = [mark.stderr for mark in marks if mark.stderr is not None]
        stderr = math.hypot(*errors) / len(marks) if len(errors) == len(marks) else None
        means.append(_average(marks, Task(MEAN, "accuracy"), stderr))
    return means


def mean_over_seeds(marks: Sequence[Mark]) -> list[Mark]:
    """Seeds share their test items, so more of them shrink only the seeds' part of the error."""
    means = []
    for seeds in group_by(marks, lambda mark: (mark.task, mark.size, mark.params, mark.shots)).values():
        stderr = seeds[0].stderr
        if len(seeds) > 1:
            items = statistics.fmean((mark.stderr or 0) ** 2 for mark in seeds)
            stderr = math.sqrt(items + statistics.variance(mark.value for mark in seeds) / len(seeds))
        means.append(_average(seeds, seeds[0].task, stderr))
    return sorted(means, key=lambda mark: (mark.params, mark.shots or 0))


def _average(marks: Sequence[Mark], task: Task, stderr: float | None) -> Mark:
    first, value = marks[0], statistics.fmean(mark.value for mark in marks)
    truncated = any(mark.truncated for mark in marks)
    return Mark(task, first.size, first.params, first.shots, value, stderr, chance(marks), truncated)


def chance(marks: Sequence[Mark]) -> float | None:
    """A task with no stated baseline, as when the answer is generated, counts as zero beside the others."""
    known = [mark.baseline for mark in marks if mark.baseline is not None]
    return sum(known) / len(marks) if known else None


def mean_label(tasks: Sequence[Task]) -> str:
    kind = "synthetic tasks" if all(task.synthetic for task in tasks) else "tasks"
    return f"Mean accuracy on {len(tasks)} {kind} (%)" if len(tasks) > 1 else "Accuracy (%)"
