"""The evaluator's front: load the tasks once, then score any number of models on them."""

import dataclasses
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from etils import epath

from lmscale.errors import UserError
from lmscale.evaluation import contamination, tasks
from lmscale.evaluation.interface import LanguageModel
from lmscale.evaluation.methods import Perplexity
from lmscale.evaluation.prompts import Pool
from lmscale.evaluation.settings import EvalSettings
from lmscale.evaluation.summary import Summary, Tally, commonest_answer_share, tally
from lmscale.evaluation.task import Form, Item, Row, Task, blaming
from lmscale.evaluation.trial import Trial, read_records, saving
from lmscale.results import Score

__all__ = ["EvalSettings", "Suite", "load_suite"]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Entry:
    """One task at one number of shots."""

    task: Task
    shots: int | None
    protocol: str
    trials: tuple[Trial, ...]  # one for each seed
    commonest_answer: float
    texts: Sequence[str]  # of each item, for the contamination check


class Suite:
    def __init__(self, settings: EvalSettings, entries: Sequence[Entry]) -> None:
        self.settings = settings
        self.entries = entries
        self._clean: dict[str, np.ndarray] | None = None
        self._corpus: object = None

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
        paths: dict[Trial, epath.Path] = {}
        if folder is not None and self.entries:
            key = model.fingerprint
            paths = {trial: folder / trial.file_name(key) for entry in self.entries for trial in entry.trials}
        # Decided now: the writing host cannot finish a trial until every host has joined its model calls.
        finished = {trial for trial, path in paths.items() if path.exists()}

        def run(trial: Trial) -> Tally:
            if trial in finished:
                return tally(read_records(paths[trial]))
            records = trial.records(model)
            return tally(saving(records, paths[trial]) if write and paths else records)

        scores: list[Score] = []
        for entry in self.entries:
            first, tallies = entry.trials[0], [run(trial) for trial in entry.trials]
            blank = Score(entry.task.name, entry.shots, "", 0.0, protocol=entry.protocol)
            records = f"evals/{paths[first].name}" if paths else None
            blank = dataclasses.replace(blank, synthetic=entry.task.synthetic, records=records)
            summary = Summary(blank, first.form.method.metrics, first.items, tallies, entry.commonest_answer)
            found = list(summary.scores())
            if folder is not None:
                _log_result(found[0], tallies[0])
            scores += found
            if clean:
                scores += summary.clean_scores(clean[entry.task.name][: len(first.items)])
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
            benchmarks = {
                e.task.name: contamination.Benchmark(e.texts, e.task.generated) for e in self.entries
            }
            self._clean, self._corpus = contamination.find_clean(benchmarks, training_texts()), training_texts
        return self._clean


def _log_result(score: Score, tally: Tally) -> None:
    name = score.task if score.shots is None else f"{score.task}, {score.shots}-shot"
    log.info("%s: %s %.4f on %d items", name, score.metric, score.value, score.items)
    if score.shots and tally.shots_used.min() < score.shots:
        log.warning("%s: on average only %.1f demonstrations fit the context.", name, score.shots_used)
    if tally.truncated:
        log.warning(
            "%s: %d prompts were longer than the context and lost their start.", name, tally.truncated
        )


def load_suite(settings: EvalSettings) -> Suite:
    """Reads all the data, so that every mistake shows before a model is trained."""
    return Suite(settings, [entry for task in tasks.resolve(settings) for entry in _entries(task, settings)])


def _entries(task: Task, settings: EvalSettings) -> Iterator[Entry]:
    harness = settings.protocol == "harness" and task.harness is not None
    if settings.protocol == "harness" and not harness:
        log.warning(
            "lm-evaluation-harness has no task like %s: it is scored and labelled as gpt3.", task.name
        )
    form = task.harness if harness and task.harness else task.gpt3
    data = form.data or task.data
    documents = isinstance(form.method, Perplexity)
    counts = [0] if documents else sorted(set(settings.shots))
    rows = list(data.test_rows(settings.data_dir))
    plain = _items(form, rows)
    if not plain:
        raise UserError(f"The task {task.name} has no items.")
    texts = [item.text or item.solved for item in plain] if settings.contamination else []
    pool = Pool([])
    for shots in counts:
        shaped = _shape(form.few_shot if shots and form.few_shot else form, settings)
        everything = plain if shaped.item is form.item else _items(shaped, rows)
        items = everything[: settings.limit]
        if shots and not pool.texts:
            train = data.train_rows(settings.data_dir) if settings.draw_from == "train" else None
            pool = Pool(everything if train is None else _items(shaped, train))
        if shots and shots > (available := pool.available(items)):
            raise UserError(
                f"{task.name} has only {available} demonstrations for an item, since none may show its own "
                f"answer, but eval.shots asks for {shots}. Ask for fewer."
            )
        seeds = range(settings.seed, settings.seed + (settings.seeds if shots else 1))
        fixed, spare = settings.demonstrations == "fixed", harness and data.draws_spare
        trials = tuple(
            Trial(task.name, shaped, items, pool, shots, s, fixed, spare, not harness) for s in seeds
        )
        label = _label("harness" if harness else "gpt3", form, settings)
        yield Entry(task, None if documents else shots, label, trials, commonest_answer_share(plain), texts)


def _shape(form: Form, settings: EvalSettings) -> Form:
    method = Perplexity(settings.stride) if isinstance(form.method, Perplexity) else form.method
    return dataclasses.replace(
        form, method=method, description=form.description if settings.description else ""
    )


def _label(protocol: str, form: Form, settings: EvalSettings) -> str:
    """The protocol's name, followed by every departure from it."""
    documents = isinstance(form.method, Perplexity)
    departures = {
        "fixed": settings.demonstrations == "fixed" and not documents,
        "test_demonstrations": settings.draw_from == "test" and not documents,
        "no_description": not settings.description and bool((form.few_shot or form).description),
        "start_token": settings.start_token and not documents,
        f"stride{settings.stride}": settings.stride is not None and documents,
    }
    return "+".join([protocol, *(name for name, departs in departures.items() if departs)])


def _items(form: Form, rows: Iterable[tuple[str, Row]]) -> list[Item]:
    items: list[Item] = []
    for place, row in rows:
        with blaming(place):
            made = form.item(row)
        items += made if isinstance(made, list) else [made]
    return items
