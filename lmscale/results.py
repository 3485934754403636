"""What an experiment leaves on disk. Jobs write these records; tables, fits and plots read nothing else."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from etils import epath

from lmscale import files
from lmscale.errors import UserError

FORMAT_VERSION = 1
BUDGETS = ("train.steps", "train.tokens", "train.flops")  # the settings that give a run's length
_MADE_AGAIN = "Delete it and repeat the command that wrote it; the checkpoints stay in use."


@dataclass(frozen=True)
class Score:
    """One number of results.csv."""

    task: str
    shots: int | None  # None where demonstrations do not apply, as for the validation loss
    metric: str
    value: float
    stderr: float | None = None
    baseline: float | None = None  # what chance or a trivial predictor scores
    protocol: str = ""
    primary: bool = False  # the task's headline metric, which plots and averages use
    items: int | None = None
    shots_used: float | None = None  # mean number of demonstrations that fitted the context
    synthetic: bool = False
    records: str | None = None  # the per-item file, relative to the run's folder
    truncated: float | None = None  # share of the prompts that lost their start
    max_tokens: int | None = None  # that a generated answer could have


@dataclass(frozen=True)
class Table:
    """Something for the report to show as it is, such as samples."""

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Any]]


@dataclass(frozen=True)
class Curve:
    """Two keys of metrics.jsonl, for the report to plot with a line for each run."""

    x: str
    y: str
    x_label: str
    y_label: str


@dataclass(frozen=True)
class RunSummary:
    """summary.json: what one run is and how far it got."""

    name: str
    size: str  # the model's name; runs that differ only in their `variant` share it
    status: Literal["running", "finished", "diverged", "failed"]
    params: int  # unpadded, with embeddings
    params_no_embedding: int
    precision: str
    tokens: int | None = None  # None for an imported checkpoint
    flops: float | None = None
    seed: int | None = None
    variant: Mapping[str, Any] = field(default_factory=dict)  # swept settings, by dotted name
    reason: str = ""  # why it diverged or failed
    scores: tuple[Score, ...] = ()
    epochs: float | None = None  # passes over the most repeated source
    scored_with: str = ""  # changes with the tasks' data and settings
    job: str = "pretrain"
    objective: str = "causal"  # losses are comparable only within one
    curves: tuple[Curve, ...] = ()
    tables: tuple[Table, ...] = ()

    @property
    def from_scratch(self) -> bool:
        """Whether its loss follows from its own size and tokens, as scaling laws assume."""
        return self.job in ("pretrain", "translate")


@dataclass(frozen=True)
class Experiment:
    """experiment.json: how to reproduce a workdir, and what its report should say."""

    job: str
    command: str
    runs: tuple[str, ...] = ()  # as planned; those not yet started have no folder
    notes: tuple[str, ...] = ()
    report: Mapping[str, Any] = field(default_factory=dict)  # the report's settings
    scored_with: tuple[str, ...] = ()  # if any: task scores that were made otherwise are out of date


def write_versioned(path: epath.Path, content: Mapping[str, Any]) -> None:
    files.write_json(path, {"format": FORMAT_VERSION, **content})


def read_versioned(path: epath.Path, if_damaged: str = "Restore it from a copy.") -> dict[str, Any]:
    return without_version(path, files.read_json(path, if_damaged))


def without_version(path: epath.Path, content: Any) -> dict[str, Any]:
    version = content.pop("format", None) if isinstance(content, dict) else None
    if not isinstance(version, int):
        raise UserError(f"{path} was not written by lmscale: it has no format version.")
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format {version}; this lmscale reads up to {FORMAT_VERSION}. Upgrade it."
        )
    return content


def write_summary(folder: epath.Path, summary: RunSummary) -> None:
    write_versioned(folder / "summary.json", dataclasses.asdict(summary))


def read_summary(folder: epath.Path) -> RunSummary | None:
    if not (folder / "summary.json").exists():
        return None
    content = read_versioned(folder / "summary.json", _MADE_AGAIN)
    for name, kind in ("scores", Score), ("curves", Curve), ("tables", Table):
        content[name] = tuple(kind(**entry) for entry in content.get(name, ()))
    return RunSummary(**content)


def read_summaries(workdir: epath.Path) -> list[RunSummary]:
    """Every run in the workdir, smallest first."""
    summaries = filter(None, (read_summary(path.parent) for path in workdir.glob("*/summary.json")))
    return sorted(summaries, key=lambda run: (run.params, run.tokens or 0, run.name))


def write_experiment(workdir: epath.Path, experiment: Experiment) -> None:
    write_versioned(workdir / "experiment.json", dataclasses.asdict(experiment))


def read_experiment(workdir: epath.Path) -> Experiment | None:
    if not (workdir / "experiment.json").exists():
        return None
    content = read_versioned(workdir / "experiment.json", _MADE_AGAIN)
    content.update({name: tuple(value) for name, value in content.items() if isinstance(value, list)})
    return Experiment(**content)


def read_metrics(folder: epath.Path) -> list[dict[str, Any]]:
    """metrics.jsonl, without a last line that is still being written or that a crash cut short."""
    path, lines = folder / "metrics.jsonl", []
    for number, line in enumerate(path.read_bytes().split(b"\n")[:-1] if path.exists() else (), 1):
        try:
            lines.append(json.loads(line))
        except ValueError as error:
            raise UserError(f"{path}, line {number}, is damaged. Delete that line.") from error
    return lines
