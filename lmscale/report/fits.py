"""Scaling laws for a sweep: which runs go into which fit, and what was counted."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from lmscale.report import curves, scores
from lmscale.report.scores import Mark, Task
from lmscale.report.sweep import Sweep, families, final_loss, group_by
from lmscale.results import RunSummary
from lmscale.scaling import analysis as scaling
from lmscale.scaling.analysis import Analysis
from lmscale.scaling.laws import Law, NoFit
from lmscale.scaling.optimum import Allocation
from lmscale.scaling.points import Point

PARAMETER_COUNTS = {
    "total": "all, with embeddings",
    "no_embedding": "without embeddings and the output layer",
}
FLOP_COUNT = (
    "6 per weight of every matrix product and token, with the output projection and without the input "
    "lookup, plus attention to only those keys that the causal mask and window allow"
)


@dataclass(frozen=True)
class ScoreFit:
    task: Task
    shots: int | None
    chance: float
    law: Law | None
    refusal: str = ""


@dataclass(frozen=True)
class Family:
    """Runs that differ only in size, length and seed, and their laws."""

    name: str
    analysis: Analysis
    budgets: Sequence[float]
    allocations: Sequence[Allocation]
    scores: Sequence[ScoreFit]


@dataclass(frozen=True)
class Fits:
    families: Sequence[Family]
    parameter_count: str
    flop_count: str
    samples: int
    left_out: Sequence[Sequence[str]]  # (run, reason)
    unknown_holdouts: Sequence[str]

    @property
    def fitted(self) -> list[Family]:
        return [
            family for family in self.families if family.analysis.laws or any(s.law for s in family.scores)
        ]

    @property
    def leading(self) -> Family | None:
        """For a figure with room for one family: the one with the most laws, then the lowest loss."""
        return min(
            self.fitted,
            key=lambda family: (-len(family.analysis.laws), min(p.value for p in family.analysis.points)),
            default=None,
        )


def fit_sweep(sweep: Sweep) -> Fits:
    reasons = [(run, _why_not(sweep, run)) for run in sweep.runs]
    fitted, left_out = [], [(run.name, reason) for run, reason in reasons if reason]
    for name, runs in families([run for run, reason in reasons if not reason]).items():
        # Another seed of a held-out run would give its answer away.
        unseen = {(run.params, run.tokens) for run in runs if _is_held(sweep, run)}
        held = [run for run in runs if (run.params, run.tokens) in unseen]
        if used := [run for run in runs if (run.params, run.tokens) not in unseen]:
            fitted.append(_fit_family(sweep, name, used, held))
        else:
            left_out += [(run.name, "it is held out, and no run is left to forecast it from") for run in held]
    names = {*sweep.experiment.runs, *sweep.sizes, *(run.name for run in sweep.runs)}
    table = sweep.table
    return Fits(
        fitted,
        table.parameter_count if table else PARAMETER_COUNTS[sweep.settings.params],
        table.flop_count if table else FLOP_COUNT,
        sweep.settings.bootstrap,
        [*table.left_out, *left_out] if table else left_out,
        [name for name in sweep.settings.holdout if name not in names],
    )


def _why_not(sweep: Sweep, run: RunSummary) -> str:
    if run.status != "finished":
        status = "it has not finished" if run.status == "running" else f"it {run.status}"
        return status + (f" ({run.reason})" if run.reason else "")
    if not (run.tokens and run.flops):
        return "its training tokens and FLOPs are not known"
    if not _params(sweep, run):
        return "it has no parameters but embeddings"
    return "" if final_loss(run) else "it has no validation loss"


def _is_held(sweep: Sweep, run: RunSummary) -> bool:
    return run.name in sweep.settings.holdout or run.size in sweep.settings.holdout


def _params(sweep: Sweep, run: RunSummary) -> int:
    return run.params if sweep.settings.params == "total" else run.params_no_embedding


def _point(sweep: Sweep, run: RunSummary) -> Point:
    loss = final_loss(run)
    assert run.tokens and run.flops and loss
    budget = run.variant.get("train.flops")
    return Point(run.name, _params(sweep, run), run.tokens, run.flops, loss, run.size, budget)


def _fit_family(sweep: Sweep, name: str, used: list[RunSummary], held: list[RunSummary]) -> Family:
    analysis = scaling.analyse(
        [_point(sweep, run) for run in used],
        sweep.settings.bootstrap,
        [_point(sweep, run) for run in held],
        curves.by_size(sweep, used),
    )
    budgets = sweep.settings.budgets or analysis.default_budgets()
    allocations = [answer for flops in budgets for answer in analysis.allocate(flops)]
    return Family(name, analysis, budgets, allocations, list(_fit_scores(sweep, used + held, analysis)))


def _fit_scores(sweep: Sweep, runs: Sequence[RunSummary], analysis: Analysis) -> Iterator[ScoreFit]:
    tasks, shots = scores.common_ground(runs)

    def marks(run: RunSummary) -> list[Mark]:
        means = scores.mean_over_tasks(run, tasks, shots) if len(tasks) > 1 else []
        return means + [mark for mark in scores.marks_of(run) if mark.task.is_fraction]

    pairs = [(run, mark) for run in runs for mark in marks(run)]
    for (task, count), own in group_by(pairs, lambda pair: (pair[1].task, pair[1].shots)).items():
        points = [
            dataclasses.replace(_point(sweep, run), value=mark.value, stderr=mark.stderr or 0)
            for run, mark in own
        ]
        chance = scores.chance([mark for _, mark in own]) or 0
        try:
            law = scaling.fit_score(analysis, points, chance, sweep.settings.bootstrap)
            yield ScoreFit(task, count, chance, law)
        except NoFit as reason:
            yield ScoreFit(task, count, chance, None, str(reason))
