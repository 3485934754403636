"""A workdir's runs, and which of them may share a line or a fit."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeGuard, TypeVar

from etils import epath

from lmscale import results
from lmscale.errors import UserError
from lmscale.report import notation
from lmscale.report.history import History
from lmscale.report.settings import ReportSettings
from lmscale.results import BUDGETS, Experiment, RunSummary, Score
from lmscale.scaling import run_table
from lmscale.scaling.run_table import RunTable

Item = TypeVar("Item")
Key = TypeVar("Key")


SHAPES = ("model.width", "model.layers")  # swept settings that make another size


@dataclass(frozen=True)
class Sweep:
    workdir: epath.Path
    experiment: Experiment
    settings: ReportSettings
    runs: list[RunSummary]  # smallest first
    histories: dict[str, History] = field(default_factory=dict)  # of running and finished runs
    table: RunTable | None = None  # if the runs are rows of someone's table

    @property
    def finished(self) -> list[RunSummary]:
        return [run for run in self.runs if run.status == "finished"]

    @property
    def pretraining(self) -> "Sweep":
        """The runs that plots against size and compute, and laws, are about."""
        return dataclasses.replace(self, runs=[run for run in self.runs if run.from_scratch])

    @functools.cached_property
    def sizes(self) -> dict[str, int]:
        return {run.size: run.params for run in self.runs}

    def history(self, run: RunSummary) -> History:
        return self.histories.get(run.name, History())


def read_sweep(workdir: epath.Path) -> Sweep:
    experiment, runs = results.read_experiment(workdir), results.read_summaries(workdir)
    if experiment is None and not runs:
        raise UserError(f"{workdir} holds no experiment. Give --workdir the folder that a run wrote.")
    experiment = experiment or Experiment(job="", command="")
    if table := run_table.load(workdir):
        return sweep_of_table(workdir, experiment, table)
    runs = [_size_from_shape(run) for run in _told_apart_by_data(workdir, _told_apart_by_objective(runs))]
    runs, notes = _without_outdated_scores(runs, experiment.scored_with)
    if repeating := [run for run in runs if (run.epochs or 0) > 1 and run.job == "pretrain"]:
        most = max(repeating, key=lambda run: run.epochs or 0)
        notes.append(
            f"Text is repeated in {len(repeating)} run(s): {most.name} makes {most.epochs:,.1f} passes over it."
        )
    experiment = dataclasses.replace(experiment, notes=(*experiment.notes, *notes))
    healthy = [run.name for run in runs if run.status in ("running", "finished")]
    histories = {name: History.of(results.read_metrics(workdir / name)) for name in healthy}
    return Sweep(workdir, experiment, ReportSettings.from_stored(experiment.report), runs, histories)


def sweep_of_table(workdir: epath.Path, experiment: Experiment, table: RunTable) -> Sweep:
    runs = [
        RunSummary(
            name=row.name,
            size=notation.count(row.params),
            status="finished",
            params=round(row.params),
            params_no_embedding=round(row.params),
            precision="",
            tokens=round(row.tokens),
            flops=row.flops,
            variant=row.group,
            scores=(Score("validation", None, "val_loss", row.loss),),
        )
        for row in sorted(table.rows, key=lambda row: (row.params, row.tokens))
    ]
    return Sweep(workdir, experiment, ReportSettings.from_stored(experiment.report), runs, table=table)


def _without_outdated_scores(
    runs: list[RunSummary], current: Collection[str]
) -> tuple[list[RunSummary], list[str]]:
    """New tasks or settings reach the runs one by one. Scores from before must not stand beside the new ones."""
    kept, outdated = [], []
    for run in runs:
        losses = tuple(score for score in run.scores if score.task == "validation")
        if current and run.scored_with not in current and losses != run.scores:
            run = dataclasses.replace(run, scores=losses)
            outdated.append(run.name)
        kept.append(run)
    note = (
        f"The task scores of {', '.join(outdated)} are left out: they were made with other settings, data or code "
        "than the latest command's. Include those runs in the command to score them again."
    )
    return kept, [note] * bool(outdated)


def _told_apart_by_objective(runs: list[RunSummary]) -> list[RunSummary]:
    if len({run.objective for run in runs if run.from_scratch}) < 2:
        return runs
    return [
        dataclasses.replace(run, variant={**run.variant, "objective.name": run.objective})
        if run.from_scratch
        else run
        for run in runs
    ]


def _told_apart_by_data(workdir: epath.Path, runs: list[RunSummary]) -> list[RunSummary]:
    """Runs copied into one folder may differ in data that no sweep names. Their losses are not comparable."""
    paths = {run.name: workdir / run.name / "config.json" for run in runs if run.from_scratch}
    corpora = {
        name: results.read_versioned(path).get("corpus") for name, path in paths.items() if path.exists()
    }

    def swept_data(run: RunSummary) -> str:
        return repr(sorted(item for item in run.variant.items() if item[0].startswith("data.")))

    groups = group_by((run for run in runs if run.name in corpora), swept_data).values()
    if all(len({corpora[run.name] for run in same}) == 1 for same in groups):
        return runs
    return [
        dataclasses.replace(run, variant={**run.variant, "corpus": corpora.get(run.name)})
        if run.from_scratch
        else run
        for run in runs
    ]


def _size_from_shape(run: RunSummary) -> RunSummary:
    shape = [f"{name.removeprefix('model.')} {run.variant[name]}" for name in SHAPES if name in run.variant]
    variant = {name: value for name, value in run.variant.items() if name not in SHAPES}
    return dataclasses.replace(run, size=", ".join([run.size, *shape]), variant=variant)


def final_loss(run: RunSummary, metric: str = "val_loss") -> float | None:
    """The validation loss, where there is one that a log axis and a law can take."""
    losses = (s.value for s in run.scores if s.task == "validation" and s.metric == metric)
    return next((loss for loss in losses if is_finite(loss) and loss > 0), None)


def is_finite(value: float | None) -> TypeGuard[float]:
    return value is not None and math.isfinite(value)


def group_by(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def describe_variant(run: RunSummary, ignore: Collection[str] = ()) -> str:
    """The swept settings in words. Values keep every digit, since runs are grouped by this text."""
    return ", ".join(f"{k} = {_exact(v)}" for k, v in sorted(run.variant.items()) if k not in ignore)


def _exact(value: Any) -> str:
    is_short = is_number(value) and float(f"{value:g}") == value
    return f"{value:g}".replace("e+0", "e").replace("e+", "e") if is_short else str(value)


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def split(runs: Sequence[RunSummary], pooling: Collection[str] = ()) -> dict[str, list[RunSummary]]:
    """Groups of runs that differ only in size, seed and the settings in `pooling`, by their description."""
    ignore = {"seed", *pooling}

    def order(run: RunSummary) -> list[tuple[str, float, str]]:
        kept = sorted((k, v) for k, v in run.variant.items() if k not in ignore)
        return [(k, v if is_number(v) else 0, str(v)) for k, v in kept]

    return group_by(sorted(runs, key=order), lambda run: describe_variant(run, ignore))


def families(runs: Sequence[RunSummary]) -> dict[str, list[RunSummary]]:
    """Runs that one scaling law can describe."""
    return split(runs, pooling=BUDGETS)


def ladders(runs: Sequence[RunSummary]) -> dict[str, list[RunSummary]]:
    """Runs that one line against size can join. Each size may have a budget of its own, but only one."""
    budgets = {(run.size, *(run.variant.get(name) for name in BUDGETS)) for run in runs}
    return families(runs) if len(budgets) == len({run.size for run in runs}) else split(runs)


def showcase(groups: Mapping[str, Sequence[RunSummary]]) -> str:
    """For a figure with room for one group: the one with the most sizes, then the lowest loss."""

    def rank(name: str) -> tuple[int, float]:
        runs = groups[name]
        return -len({run.size for run in runs}), min(final_loss(run) or math.inf for run in runs)

    return min(groups, key=rank)
