"""The evaluator's front: load the tasks once, then score any number of models on them."""

import contextlib
import dataclasses
import gzip
import itertools
import logging
import math
import time
import zlib
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from etils import epath

from lmscale import files
from lmscale.evaluation import contamination, tasks
from lmscale.evaluation.entries import Entry, load_entries
from lmscale.evaluation.interface import LanguageModel
from lmscale.evaluation.settings import EvalSettings
from lmscale.evaluation.summary import Summary, Tally, tally
from lmscale.evaluation.trial import Trial, read_records, saving
from lmscale.results import Score

__all__ = ["EvalSettings", "Suite", "load_suite"]

log = logging.getLogger(__name__)
LOG_SECONDS = 10  # quicker work goes unremarked, since a table of all scores follows


class Suite:
    def __init__(self, settings: EvalSettings, entries: Sequence[Entry]) -> None:
        self.settings = settings
        self.entries = entries
        self._clean: dict[str, np.ndarray] | None = None
        self._corpus: object = None

    @property
    def fingerprint(self) -> str:
        """Changes with anything but the model that could change a score."""
        trials = [(entry.protocol, trial.file_name("")) for entry in self.entries for trial in entry.trials]
        return files.fingerprint([trials, self.settings.contamination, self.settings.start_token])

    def evaluate(
        self,
        model: LanguageModel,
        folder: epath.Path | None,
        training_texts: Callable[[], Iterable[str]] | None = None,
        write: bool = True,
    ) -> list[Score]:
        """Every score of the model. Per-item records go under `folder`, and finished ones there are reused.

        On many hosts, all call this together with a folder that all can read, and one has `write` set.
        The corpus is read again only when `training_texts` is another function than last time.
        """
        clean = self._clean_items(training_texts)
        if self.settings.contamination and training_texts is None and folder is not None:
            log.warning("eval.contamination: the model's training text is unknown, so nothing was checked.")
        paths: dict[Trial, epath.Path] = {}
        if folder is not None and self.entries:
            key = model.fingerprint
            paths = {trial: folder / trial.file_name(key) for entry in self.entries for trial in entry.trials}
        # Decided now: the writing host cannot finish a trial until every host has joined its model calls.
        finished = {trial: _stored(trial, path) for trial, path in paths.items() if path.exists()}

        announced = -math.inf

        def run(trial: Trial) -> Tally:
            if stored := finished.get(trial):
                return stored
            nonlocal announced
            if folder is not None and time.monotonic() - announced > LOG_SECONDS:
                log.info("Scoring %s, %d-shot, on %d items", trial.task, trial.shots, len(trial.items))
                announced = time.monotonic()
            records = trial.records(model)
            return tally(saving(records, paths[trial]) if write and paths else records)

        scores: list[Score] = []
        for entry in self.entries:
            started = time.monotonic()
            first, tallies = entry.trials[0], [run(trial) for trial in entry.trials]
            blank = Score(entry.task.name, entry.shots, "", 0.0, protocol=entry.protocol)
            records = f"evals/{paths[first].name}" if paths else None
            blank = dataclasses.replace(blank, synthetic=entry.task.synthetic, records=records)
            blank = dataclasses.replace(blank, max_tokens=first.form.method.reserve(model) or None)
            summary = Summary(blank, first.form.method.metrics, tallies, entry.groups, entry.chance)
            found = list(summary.scores())
            if folder is not None:
                _log_result(found[0], tallies[0], slow=time.monotonic() - started > LOG_SECONDS)
            scores += found
            if clean:
                scores += summary.clean_scores(clean[entry.task.name])
        return scores

    def requests(self, task: str, shots: int, model: LanguageModel | None = None) -> list[tuple[str, str]]:
        """The (context, continuation) pairs that `evaluate` sends under the first seed, in order.

        A generation task's continuations are empty; `self.trial(task, shots).form.method` has its stop
        strings. Without a model, no demonstration is dropped.
        """
        trial = self.trial(task, shots)
        prompts = itertools.chain.from_iterable(trial.chunks(model))
        return [pair for fitted in prompts for pair in trial.form.method.pairs(fitted.prompt)]

    def trial(self, task: str, shots: int) -> Trial:
        return {(entry.task.name, entry.shots or 0): entry.trials[0] for entry in self.entries}[task, shots]

    def _clean_items(
        self, training_texts: Callable[[], Iterable[str]] | None
    ) -> dict[str, np.ndarray] | None:
        if not self.settings.contamination or training_texts is None or not self.entries:
            return None
        if training_texts != self._corpus:
            benchmarks = {e.task.name: contamination.Benchmark(e.texts, e.gram_length) for e in self.entries}
            self._clean, self._corpus = contamination.find_clean(benchmarks, training_texts()), training_texts
        return self._clean


def _stored(trial: Trial, path: epath.Path) -> Tally | None:
    """None if the file is damaged. An empty one is valid gzip."""
    with contextlib.suppress(EOFError, gzip.BadGzipFile, zlib.error, ValueError, KeyError, TypeError):
        if len((found := tally(read_records(path))).truncated) == len(trial.items):
            return found
    log.warning("%s is damaged, so its items are scored again.", path)
    return None


def _log_result(score: Score, tally: Tally, slow: bool) -> None:
    name = score.task if score.shots is None else f"{score.task}, {score.shots}-shot"
    if slow:
        log.info("%s: %s %.4f on %d items", name, score.metric, score.value, score.items)
    if score.shots and tally.shots_used.min() < score.shots:
        log.warning("%s: on average only %.1f demonstrations fit the context.", name, score.shots_used)
    if lost := int(tally.truncated.sum()):
        log.warning("%s: %d prompts were longer than the context and lost their start.", name, lost)


def load_suite(settings: EvalSettings) -> Suite:
    """Reads all the data, so that every mistake shows before a model is trained."""
    return Suite(settings, [e for task in tasks.resolve(settings) for e in load_entries(task, settings)])
