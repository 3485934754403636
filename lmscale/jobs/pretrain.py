"""The main job: train every run of a sweep, score it, and build the report."""

import contextlib
import dataclasses
import functools
import logging
import time
from collections.abc import Mapping, Sequence

import jax
from etils import epath

from lmscale import results
from lmscale.data.corpus import Corpus, check_source, prepare_corpus
from lmscale.data.settings import DataSettings
from lmscale.errors import UserError
from lmscale.evaluation.suite import load_suite
from lmscale.jobs import plan as planning
from lmscale.jobs import registry
from lmscale.jobs.pretrain_run import Run
from lmscale.jobs.request import Request
from lmscale.jobs.run_settings import RunSettings
from lmscale.jobs.score_table import print_scores
from lmscale.jobs.sweep import Point, expand
from lmscale.jobs.workdir import RunConfig, assign_folders, locked
from lmscale.parallel import hosts
from lmscale.parallel.mesh import Machine, this_machine
from lmscale.report.build import build_report
from lmscale.training.divergence import Diverged
from lmscale.training.signals import Signals

logger = logging.getLogger(__name__)

Settings = RunSettings
SOME_RUN_FAILED = 3
REPORT_SECONDS = 600
TRIAL = (
    "This is a trial: the real model on the built-in corpus, with the batch, length, steps and evaluation cut down. "
    "Its numbers say nothing about the full recipe."
)


def run(request: Request) -> int:
    signals = Signals()
    everything = expand(request)
    points = planning.selected(everything, request.only)
    runs = prepare(request, points, signals)
    notes, elsewhere = _notes(request, runs), [point.name for point in everything if point not in points]
    suites = {run.settings.eval: run.suite for run in runs.values()}
    suites |= {
        scoring: load_suite(scoring)
        for scoring in {point.settings.eval for point in everything} - set(suites)
    }
    scored_with = sorted({suite.fingerprint for suite in suites.values()})
    hosts.from_primary(lambda: registry.register(request, list(runs.values()), elsewhere, notes, scored_with))
    plans = {name: run.plan for name, run in runs.items()}
    if hosts.is_primary():
        planning.print_plans(points, plans)
    for note in notes:
        logger.info(note)
    if (epochs := max(run.corpus.epochs(run.plan.schedule.tokens) for run in runs.values())) > 1:
        logger.warning("Text is repeated: the longest run makes %s passes over it.", f"{epochs:,.1f}")
    if request.is_trial:
        logger.info("For a full run: %s", _full_command(request))

    reported = time.monotonic()
    outcomes = []
    with signals.installed():
        for group in planning.trunks(points, plans):
            for point in group:
                if time.monotonic() - reported > REPORT_SECONDS:
                    hosts.from_primary(lambda: build_report(request.workdir))
                    reported = time.monotonic()
                outcomes.append(_finish(runs[point.name]))
    hosts.from_primary(lambda: _conclude(request.workdir, [run.folder for run in runs.values()]))
    if request.is_trial:
        logger.info("That was a trial. For a full run: %s", _full_command(request))
    return SOME_RUN_FAILED if "failed" in outcomes or "finished" not in outcomes else 0


def prepare(request: Request, points: Sequence[Point], signals: Signals) -> dict[str, Run]:
    """Every check, the quick ones first. Nothing is compiled, and nothing but tokens is written."""
    machine = this_machine()
    for data in dict.fromkeys(point.settings.data for point in points):
        check_source(data)
    planning.require_fits({point.name: planning.plan_for(point, machine) for point in points})
    hosts.doing("loading tasks and text", may_take_long=True)
    suite_for, corpus_for = (
        functools.cache(load_suite),
        functools.cache(lambda data: _corpus(data, request.workdir)),
    )
    suites = {point.name: suite_for(point.settings.eval) for point in points}
    runs = {}
    for point in points:
        corpus = corpus_for(point.settings.data)
        point, plan = _resolved(point, corpus, machine)
        config = RunConfig.of(point, corpus.fingerprint, corpus.tokenizer.vocab_size)
        folder = request.workdir / point.name
        runs[point.name] = Run(
            folder, point.settings, config, plan, corpus, suites[point.name], signals, request.profile
        )
    folders = hosts.from_primary(
        lambda: assign_folders(request.workdir, {name: run.config for name, run in runs.items()})
    )
    return {
        name: dataclasses.replace(run, folder=request.workdir / folders[name]) for name, run in runs.items()
    }


def _corpus(data: DataSettings, workdir: epath.Path) -> Corpus:
    """A cluster's machines come and go, so there one host tokenizes into the workdir, which all can read."""
    if jax.process_count() == 1 and "://" not in str(workdir):
        return prepare_corpus(data)
    hosts.from_primary(lambda: prepare_corpus(data, workdir / "tokens").fingerprint)
    hosts.doing("reading the tokens", may_take_long=True)
    return prepare_corpus(data, workdir / "tokens")


def _resolved(point: Point, corpus: Corpus, machine: Machine) -> tuple[Point, planning.Plan]:
    plan = planning.plan_for(point, machine, corpus.tokenizer.vocab_size)
    corpus.check_fits(plan.schedule.length, plan.model.vocab)
    train = dataclasses.replace(point.settings.train, precision=plan.execution.precision)
    return dataclasses.replace(
        point, settings=dataclasses.replace(point.settings, model=plan.model, train=train)
    ), plan


def _notes(request: Request, runs: Mapping[str, Run]) -> list[str]:
    sizes = (
        f"The corpus {run.settings.data.source or 'builtin'} has {run.corpus.train_tokens:,} training and "
        f"{run.corpus.validation_tokens:,} validation tokens; {run.corpus.remainder(run.plan.schedule.length):,} "
        "fill no row and are left out."
        for run in runs.values()
    )
    return [TRIAL] * request.is_trial + list(dict.fromkeys(sizes))


def _full_command(request: Request) -> str:
    return f"{request.command} --config.data.source=PATH" + (
        "" if request.workdir_is_default else " --workdir=NEW_FOLDER"
    )


def _finish(run: Run) -> str:
    """Takes a run to its end and returns its status. One run's failure does not end the sweep."""
    name = run.folder.name
    with contextlib.ExitStack() as stack:
        status = hosts.from_primary(lambda: stack.enter_context(locked(run.folder)) or registry.begin(run))
        if status != "running":
            logger.info("%s: already %s.", name, status)
            return status
        started = time.monotonic()
        try:
            outcome = {"status": "finished", "scores": tuple(run.complete())}
            logger.info("%s: finished in %.0f s.", name, time.monotonic() - started)
        except Diverged as error:
            outcome = {"status": "diverged", "reason": str(error)}
            logger.warning("%s diverged: %s.", name, error)
        except Exception as error:
            # Hosts meet a UserError together. After any other, the rest are waiting for this one.
            if jax.process_count() > 1 and not isinstance(error, UserError):
                raise
            expected = isinstance(error, UserError | OSError)
            reason = " ".join((str(error) if expected else f"{type(error).__name__}: {error}").split())[:1000]
            outcome = {"status": "failed", "reason": reason}
            logger.error("error: %s failed: %s", name, reason, exc_info=not expected)
        hosts.from_primary(lambda: registry.end(run, **outcome))
        return str(outcome["status"])


def _conclude(workdir: epath.Path, folders: Sequence[epath.Path]) -> None:
    # Another slice may finish a run meanwhile, and its report must not be replaced by an older one.
    reported = None
    while reported != (reported := repr(results.read_summaries(workdir))):
        build_report(workdir)
    print_scores([summary for summary in map(results.read_summary, folders) if summary])
    logger.info("Report: %s", workdir / "report.html")
