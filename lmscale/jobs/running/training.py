"""What every job that trains does: take each run of a sweep to its end, and build the report."""

import contextlib
import dataclasses
import json
import logging
import time
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from etils import epath

from lmscale import files, results
from lmscale.errors import UserError
from lmscale.jobs import plan as planning
from lmscale.jobs.configuring.request import Request
from lmscale.jobs.configuring.sweep import Point, expand
from lmscale.jobs.running import registry
from lmscale.jobs.running.course import Course, TrainingJob
from lmscale.jobs.running.score_table import print_scores
from lmscale.jobs.running.training_run import KEPT_PROGRAMS, Run
from lmscale.jobs.running.workdir import RunConfig, assign_folders
from lmscale.parallel import hosts
from lmscale.parallel.mesh import this_machine
from lmscale.report.build import build_report
from lmscale.report.sweep import group_by
from lmscale.training.divergence import Diverged
from lmscale.training.signals import Signals

logger = logging.getLogger(__name__)

SOME_RUN_FAILED = 3
REPORT_SECONDS = 600
TRIAL = (
    "This is a trial: the real model on the built-in corpus, with the batch, length, steps and evaluation cut down. "
    "Its numbers say nothing about the full recipe."
)


def run_sweep(job: TrainingJob, request: Request, *, stage_of: str | None = None) -> int:
    """Returns the exit code. A stage of a chain leaves the report to the job that it is a stage of."""
    return run_stage(job, request, stage_of)[0]


def run_stage(job: TrainingJob, request: Request, stage_of: str | None) -> tuple[int, dict[str, epath.Path]]:
    """Also returns each run's folder, which has another name if the workdir held that run already."""
    signals = Signals()
    everything = expand(request, job.settings, job.defaults)
    points = planning.selected(everything, request.only)
    runs = prepare(job, request, points, signals, stage_of)
    notes = [TRIAL] * request.is_trial + list(
        dict.fromkeys(n for run in runs.values() for n in run.course.notes)
    )
    elsewhere = [point for point in everything if point not in points]
    scored_with = {run.scored_with for run in runs.values()}
    scored_with |= set(job.scored_with([point.settings for point in elsewhere]))
    swept = hosts.from_primary(
        lambda: registry.register(
            request,
            stage_of or job.name,
            list(runs.values()),
            [p.name for p in elsewhere],
            notes,
            sorted(scored_with),
        )
    )
    plans = {name: run.plan for name, run in runs.items()}
    if hosts.is_primary() and any(run.course.trains for run in runs.values()):
        planning.print_plans(points, plans)
    for note in notes:
        logger.info(note)
    epochs = max(run.course.spent(run.plan.schedule.steps).epochs or 0 for run in runs.values())
    if epochs > 1 and job.name == "pretrain":
        logger.warning("Text is repeated: the longest run makes %s passes over it.", f"{epochs:,.1f}")
    if request.is_trial:
        logger.info("For a full run: %s", _full_command(request))

    reported = time.monotonic()
    outcomes = []
    with signals.installed():
        for run in _in_turn([runs[p.name] for trunk in planning.trunks(points, plans) for p in trunk]):
            if time.monotonic() - reported > REPORT_SECONDS:
                hosts.from_primary(lambda: build_report(request.workdir))
                reported = time.monotonic()
            outcomes.append(_finish(run, swept))
    if not stage_of:
        conclude(request.workdir, [run.folder for run in runs.values()])
    if request.is_trial:
        logger.info("That was a trial. For a full run: %s", _full_command(request))
    code = SOME_RUN_FAILED if "failed" in outcomes or "finished" not in outcomes else 0
    return code, {name: run.folder for name, run in runs.items()}


def prepare(
    job: TrainingJob, request: Request, points: Sequence[Point], signals: Signals, stage_of: str | None = None
) -> dict[str, Run]:
    """Every check. Nothing is compiled, and nothing but tokens is written."""
    named = {point.name: point.settings for point in points}
    courses = job.courses(named, this_machine(), request.workdir)
    planning.require_fits({name: course.plan for name, course in courses.items()})
    scored_with = dict(zip(named, job.scored_with(list(named.values())), strict=True))
    configs = {point.name: _config(job, point, courses[point.name]) for point in points}
    folders = hosts.from_primary(lambda: assign_folders(request.workdir, configs, stage_of or job.name))
    return {
        name: Run(
            request.workdir / folders[name],
            courses[name],
            config,
            scored_with[name],
            signals,
            request.profile,
        )
        for name, config in configs.items()
    }


def _config(job: TrainingJob, point: Point, course: Course) -> RunConfig:
    settings = json.loads(json.dumps(dataclasses.asdict(course.settings)))
    settings["train"]["precision"] = course.plan.execution.precision
    return RunConfig(
        size=point.size,
        settings=settings,
        corpus=course.fingerprint,
        tokenizer_size=course.live_vocab,
        swept=list(point.swept),
        own=list(point.own),
        job=job.name,
        labels=list(course.labels),
        base=course.frozen_base,
    )


def _full_command(request: Request) -> str:
    return f"{request.command} --config.data.source=PATH" + (
        "" if request.workdir_is_default else " --workdir=NEW_FOLDER"
    )


def _in_turn(runs: Sequence[Run]) -> Iterator[Run]:
    """Runs that share compiled programs follow each other, so those of earlier models can be dropped."""
    for index, same_model in enumerate(group_by(runs, lambda run: run.plan.model).values()):
        if index and index % KEPT_PROGRAMS == 0:
            jax.clear_caches()
        for alike in group_by(same_model, lambda run: run.compiled_for).values():
            yield from alike


def _finish(run: Run, swept: Sequence[str]) -> str:
    """Takes a run to its end and returns its status. One run's failure does not end the sweep; a full disk does."""
    name = run.folder.name
    with contextlib.ExitStack() as stack:
        status = hosts.from_primary(lambda: registry.begin(run, swept, stack))
        if status != "running":
            logger.info("%s: already %s.", name, status)
            return status
        started = time.monotonic()
        try:
            scores, tables = run.complete()
            outcome: dict[str, Any] = {"status": "finished", "scores": tuple(scores), "tables": tuple(tables)}
            logger.info("%s: finished in %.0f s.", name, time.monotonic() - started)
        except Diverged as error:
            outcome = {"status": "diverged", "reason": str(error)}
            logger.warning("%s diverged: %s.", name, error)
        except Exception as error:
            # Hosts meet a UserError together. After any other, the rest are waiting for this one.
            if jax.process_count() > 1 and not isinstance(error, UserError):
                raise
            if isinstance(error, OSError) and error.errno in files.NO_ROOM:
                raise
            expected = isinstance(error, UserError | OSError)
            reason = " ".join((str(error) if expected else f"{type(error).__name__}: {error}").split())[:1000]
            outcome = {"status": "failed", "reason": reason}
            logger.error("error: %s failed: %s", name, reason, exc_info=not expected)
        hosts.from_primary(lambda: registry.end(run, **outcome))
        return str(outcome["status"])


def conclude(workdir: epath.Path, folders: Sequence[epath.Path] | None = None) -> None:
    """Builds the report, and prints those runs' scores, or all."""
    hosts.from_primary(lambda: _conclude(workdir, folders))


def _conclude(workdir: epath.Path, folders: Sequence[epath.Path] | None) -> None:
    # Another slice may finish a run meanwhile, and its report must not be replaced by an older one.
    reported = None
    while reported != (reported := repr(results.read_summaries(workdir))):
        build_report(workdir)
    shown = results.read_summaries(workdir) if folders is None else map(results.read_summary, folders)
    print_scores([summary for summary in shown if summary])
    logger.info("Report: %s", workdir / "report.html")
