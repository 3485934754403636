"""What a workdir records about its runs: their settings, their status and their final scores. One host writes it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from lmscale import results
from lmscale.errors import UserError
from lmscale.jobs.configuring.request import Request
from lmscale.jobs.running.training_run import Run
from lmscale.jobs.running.workdir import RunConfig, stored_configs
from lmscale.results import Experiment, RunSummary
from lmscale.training.checkpoints import saved_steps


def register(
    request: Request,
    experiment: str,
    runs: Sequence[Run],
    elsewhere: Sequence[str],
    notes: Sequence[str],
    scored_with: Sequence[str],
) -> None:
    """Adds the runs to the workdir. `elsewhere` names those of the sweep that other processes will do."""
    workdir, job = request.workdir, runs[0].config.job
    stored, summaries = stored_configs(workdir, job), results.read_summaries(workdir)
    # The earlier stages of a chain keep their scores and their notes.
    stages = [summary for summary in summaries if summary.job != job]
    scored_with = sorted({*scored_with, *(summary.scored_with for summary in stages)})
    before = results.read_experiment(workdir)
    notes = list(dict.fromkeys([*(before.notes if before and stages else ()), *notes]))
    others = {
        name: config for name, config in stored.items() if name not in {run.folder.name for run in runs}
    }
    _require_same_evaluation(runs, {name: config for name, config in others.items() if name not in elsewhere})
    planned = dict.fromkeys(
        [*(summary.name for summary in stages), *stored, *(run.folder.name for run in runs), *elsewhere]
    )
    report = dataclasses.asdict(runs[0].settings.report)
    results.write_experiment(
        workdir,
        Experiment(experiment, request.command, tuple(planned), tuple(notes), report, tuple(scored_with)),
    )
    # Every run is labelled with every setting that any command has swept here.
    swept = _swept([*stored.values(), *(run.config for run in runs)])
    for name, config in stored.items():
        summary = results.read_summary(workdir / name)
        if summary and summary.variant != (variant := {setting: config.flat[setting] for setting in swept}):
            results.write_summary(workdir / name, dataclasses.replace(summary, variant=variant))


def begin(run: Run) -> str:
    """Marks the run as running, unless nothing is left to do. Returns its status."""
    summary = results.read_summary(run.folder)
    if summary and (summary.status == "diverged" or summary.scored_with == run.scored_with):
        return summary.status
    if (
        summary
        and summary.status == "finished"
        and run.course.trains
        and not saved_steps(run.folder / "checkpoints")
    ):
        raise UserError(
            f"{run.folder} is finished but its checkpoint is gone, so it cannot be scored again. "
            "--report rebuilds the report from its old scores; delete the folder to train it afresh."
        )
    # A finished run keeps its scores, and the settings behind them, until the new ones are ready.
    if not (summary and summary.status == "finished"):
        config = _write_config(run)
        run.course.save_beside(run.folder)
        swept = _swept([*stored_configs(run.folder.parent, config.job).values(), config])
        results.write_summary(run.folder, _blank_summary(run, {name: config.flat[name] for name in swept}))
    return "running"


def end(run: Run, **outcome: Any) -> None:
    summary = results.read_summary(run.folder)
    if outcome["status"] == "finished":
        _write_config(run)
        outcome["scored_with"] = run.scored_with
    if summary and (summary.status != "finished" or outcome["status"] == "finished"):
        results.write_summary(run.folder, dataclasses.replace(summary, **outcome))


def _write_config(run: Run) -> RunConfig:
    path = run.folder / "config.json"
    before = RunConfig(**results.read_versioned(path)) if path.exists() else run.config
    own = sorted({*before.own, *run.config.own})
    config = dataclasses.replace(run.config, swept=_swept([before, run.config]), own=own)
    results.write_versioned(path, dataclasses.asdict(config))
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


def _swept(configs: Sequence[RunConfig]) -> list[str]:
    return sorted({name for config in configs for name in config.swept})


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
