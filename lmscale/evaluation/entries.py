"""From a task and the settings to its items, demonstrations and trials. All data is read and checked here."""

import collections
import dataclasses
import functools
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from lmscale.errors import UserError
from lmscale.evaluation import contamination
from lmscale.evaluation.methods import Perplexity
from lmscale.evaluation.prompts import Pool, identities
from lmscale.evaluation.settings import EvalSettings
from lmscale.evaluation.shelf import Shelf
from lmscale.evaluation.summary import Columns, columns
from lmscale.evaluation.task import Form, Item, Row, Rows, Task, blaming
from lmscale.evaluation.trial import Trial

log = logging.getLogger(__name__)

COMMONEST_OF = 5000  # the commonest answer is looked for among this many items


@dataclass(frozen=True)
class Entry:
    """One task at one number of shots."""

    task: Task
    shots: int | None
    protocol: str
    trials: tuple[Trial, ...]  # one for each seed
    everything: Shelf[Item]  # the items, whatever eval.limit is

    @functools.cached_property
    def groups(self) -> np.ndarray:
        items = enumerate(self.trials[0].items)
        return np.fromiter(
            (identities(item)[0] if item.group else number for number, item in items), np.int64
        )

    @functools.cached_property
    def chance(self) -> Columns:
        trial, some = self.trials[0], itertools.islice(self.everything, COMMONEST_OF)
        counts = collections.Counter(answer for item in some for answer in dict.fromkeys(item.answers))
        # Of equals the last, so that the few items under eval.limit do not supply their own answer.
        commonest = max(reversed(counts), key=counts.__getitem__, default="")
        return columns(trial.form.method.guess(item, commonest) for item in trial.items)

    @property
    def texts(self) -> Iterator[str]:
        return map(_own_words, self.trials[0].items)

    @property
    def gram_length(self) -> int:
        return contamination.gram_length(map(_own_words, self.everything), self.task.generated)


def _own_words(item: Item) -> str:
    return item.solved if item.text is None else item.text


def load_entries(task: Task, settings: EvalSettings) -> Iterator[Entry]:
    harness = settings.protocol == "harness" and task.harness is not None
    if settings.protocol == "harness" and not harness:
        log.warning(
            "lm-evaluation-harness has no task like %s: it is scored and labelled as gpt3.", task.name
        )
    form = task.harness if harness and task.harness else task.gpt3
    data, few_shot = form.data or task.data, form.few_shot or form
    documents = isinstance(form.method, Perplexity)
    counts = [0] if documents else sorted(set(settings.shots))

    test, departure = data.test(settings.data_dir)
    shelves = {(few_shot if shots else form).item: Shelf(Item.restore) for shots in counts}
    for row in test:
        for make, shelf in shelves.items():
            for item in _items(make, [row]):
                shelf.append(item.stored())
    if not all(map(len, shelves.values())):
        raise UserError(f"The task {task.name} has no items.")

    departures, pool = [departure, *_departures(few_shot, settings)], Pool([])
    if counts[-1]:
        rows, departure = None, "test_demonstrations"
        if settings.draw_from == "train":
            rows, departure = data.train(settings.data_dir)
        departures.append(departure)
        pool = Pool(shelves[few_shot.item] if rows is None else _items(few_shot.item, rows))
    label = "+".join(filter(None, ["harness" if harness else "gpt3", *departures]))

    for shots in counts:
        shaped = _shape(few_shot if shots else form, settings)
        everything = shelves[shaped.item]
        items = _first(everything, settings.limit)
        if shots and shots > (available := pool.available(items)):
            raise UserError(
                f"{task.name} has only {available} demonstrations for an item, since none may show its own "
                f"answer, but eval.shots asks for {shots}. Ask for fewer."
            )
        seeds = range(settings.seed, settings.seed + (settings.seeds if shots else 1))
        fixed, spare = settings.demonstrations == "fixed", harness and data.draws_spare
        drawn = pool if shots else Pool([])
        trials = (Trial(task.name, shaped, items, drawn, shots, s, fixed, spare, not harness) for s in seeds)
        yield Entry(task, None if documents else shots, label, tuple(trials), everything)


def _first(items: Shelf[Item], limit: int | None) -> Shelf[Item]:
    if limit is None or limit >= len(items):
        return items
    first = Shelf(Item.restore)
    for item in itertools.islice(items, limit):
        first.append(item.stored())
    return first


def _shape(form: Form, settings: EvalSettings) -> Form:
    method = Perplexity(settings.stride) if isinstance(form.method, Perplexity) else form.method
    description = form.description if settings.description else ""
    return dataclasses.replace(form, method=method, description=description)


def _departures(form: Form, settings: EvalSettings) -> Iterable[str]:
    """How the settings depart from the protocol. A task's shot counts share these, to share a plot."""
    if isinstance(form.method, Perplexity):
        return [] if settings.stride is None else [f"stride{settings.stride}"]
    departures = {
        "fixed": settings.demonstrations == "fixed" and any(settings.shots),
        "no_description": not settings.description and bool(form.description),
        "start_token": settings.start_token,
    }
    return [name for name, departs in departures.items() if departs]


def _items(make: Callable[[Row], Item | list[Item]], rows: Rows) -> Iterator[Item]:
    for place, row in rows:
        with blaming(place):
            made = make(row)
            items = made if isinstance(made, list) else [made]
            for item in items:
                texts = (item.question, *item.answers, *item.choices)
                if not all(isinstance(text, str) for text in texts):
                    raise TypeError("its question, answers and choices must be texts")
                "".join(texts).encode()  # half of a surrogate pair would stop the tokenizer much later
        yield from items
