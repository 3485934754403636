"""What a workdir records about its runs: their settings, status and final scores. One host writes it.

Several processes may share a workdir. Each holds the lock of the run that it works on, and takes the
workdir's for a moment to change these records.
"""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

from lmscale import files, results
from lmscale.errors import UserError
from lmscale.jobs.configuring.request import Request
from lmscale.jobs.running.training_run import Run
from lmscale.jobs.running.workdir import (
    RunConfig,
    read_config,
    require_job,
    require_same_experiment,
    stored_configs,
)
from lmscale.results import Experiment, RunSummary
from lmscale.training.checkpoints import saved_steps


def register(
    request: Request,
    experiment: str,
    runs: Sequence[Run],
    elsewhere: Sequence[str],
    notes: Sequence[str],
    scored_with: Sequence[str],
) -> list[str]:
    """Adds the runs to the workdir, and returns every setting that any command has swept there.

    `elsewhere` names the runs of the sweep that other processes will do.
    """
    workdir, job, own = request.workdir, runs[0].config.job, [run.folder.name for run in runs]
    with files.locked(workdir, wait=True):
        stored, summaries = stored_configs(workdir, job), results.read_summaries(workdir)
        # Again, since another command may have begun since the runs were given their folders.
        before = require_job(workdir, experiment)
        for run in runs:
            require_same_experiment(workdir, run.folder.name, run.config, stored)
            if run.folder.name in stored:
                with files.locked(run.folder):  # A command that will be refused must change nothing.
                    pass
        others = {name: config for name, config in stored.items() if name not in (*own, *elsewhere)}
        _require_same_evaluation(runs, others)

        # The earlier stages of a chain keep their scores and their notes.
        stages = [summary for summary in summaries if summary.job != job]
        scored_with = tuple(sorted({*scored_with, *(summary.scored_with for summary in stages)}))
        notes = tuple(dict.fromkeys([*(before.notes if before and stages else ()), *notes]))
        planned = tuple(dict.fromkeys([*(summary.name for summary in stages), *stored, *own, *elsewhere]))
        report = dataclasses.asdict(runs[0].settings.report)
        results.write_experiment(
            workdir, Experiment(experiment, request.command, planned, notes, report, scored_with)
        )
        if not stored:
            _write_config(runs[0])  # From now on, a command with other settings is refused.
        swept = _swept([*stored.values(), *(run.config for run in runs)])
        for summary in (summary for summary in summaries if summary.name in stored):
            if summary.variant != (variant := {name: stored[summary.name].flat[name] for name in swept}):
                results.write_summary(workdir / summary.name, dataclasses.replace(summary, variant=variant))
    return swept


def begin(run: Run, swept: Sequence[str], held: contextlib.ExitStack) -> str:
    """Locks the run until `held` closes, and marks it as running unless nothing is left to do. Returns its status."""
    with files.locked(run.folder.parent, wait=True):
        held.enter_context(files.locked(run.folder))
        if config := read_config(run.folder):
            require_same_experiment(run.folder.parent, run.folder.name, run.config, {run.folder.name: config})
        summary, saved = results.read_summary(run.folder), saved_steps(run.folder / "checkpoints")
        if summary and summary.status == "finished" and saved and saved[-1] < run.plan.schedule.steps:
            summary = None  # Its last checkpoint was lost, and an earlier one must not pass for it.
        if summary and (summary.status == "diverged" or summary.scored_with == run.scored_with):
            return summary.status
        for remnant in (*run.folder.glob(files.PARTIAL), *run.folder.glob(f"*/{files.PARTIAL}")):
            remnant.unlink()
        # A finished run keeps its scores, and the settings behind them, until the new ones are ready.
        if not (summary and summary.status == "finished"):
            variant = {name: run.config.flat[name] for name in _swept([_write_config(run)], swept)}
            run.course.save_beside(run.folder)
            results.write_summary(run.folder, _blank_summary(run, variant))
        elif run.course.trains and not saved:
            raise UserError(
                f"{run.folder} is finished but its checkpoint is gone, so it cannot be scored again. "
                "--report rebuilds the report from its old scores; delete the folder to train it afresh."
            )
    return "running"


def end(run: Run, **outcome: Any) -> None:
    with files.locked(run.folder.parent, wait=True):
        summary = results.read_summary(run.folder)
        if outcome["status"] == "finished":
            _write_config(run)
            outcome["scored_with"] = run.scored_with
        if summary and (summary.status != "finished" or outcome["status"] == "finished"):
            results.write_summary(run.folder, dataclasses.replace(summary, **outcome))


def _write_config(run: Run) -> RunConfig:
    before = read_config(run.folder) or run.config
    own = sorted({*before.own, *run.config.own})
    config = dataclasses.replace(run.config, swept=_swept([before, run.config]), own=own)
    results.write_versioned(run.folder / "config.json", dataclasses.asdict(config))
    return config


def _blank_summary(run: Run, variant: dict[str, Any]) -> RunSummary:
    plan, params = run.plan, run.plan.workload.params
    spent = run.course.spent(plan.schedule.steps)
    return RunSummary(
        name=run.folder.name,
        size=run.config.size,
        status="running",
        params=params.total,
        params_no_embedding=params.no_embedding,
        precision=plan.execution.precision,
        tokens=spent.tokens or None,
        flops=spent.flops or None,
        seed=run.settings.seed,
        variant=variant,
        epochs=spent.epochs,
        job=run.config.job,
        objective=run.course.name,
        curves=tuple(run.course.curves),
    )


def _swept(configs: Sequence[RunConfig], known: Sequence[str] = ()) -> list[str]:
    return sorted({*known, *(name for config in configs for name in config.swept)})


def _require_same_evaluation(runs: Sequence[Run], others: dict[str, RunConfig]) -> None:
    """Scores in one report must be comparable, so new settings for them must reach every run."""
    mine = runs[0].config
    for name, other in others.items():
        free = {"eval.every", "eval.data_dir", *mine.own, *other.own}
        old, new = other.flat, mine.flat
        if differing := [
            key for key in new if key.startswith("eval.") and key not in free and old[key] != new[key]
        ]:
            raise UserError(
                f"{runs[0].folder.parent} also holds the run {name}, which was scored with another "
                f"{', '.join(differing)}. Include it in the command to score it again, or give another --workdir."
            )
