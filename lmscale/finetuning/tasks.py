"""The tasks that can be named: each one's shape, labels, metric and files."""

import difflib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from etils import epath

from lmscale.data.builtin import RULES
from lmscale.data.delimited import split_tabs, tab_rows
from lmscale.data.reading import read_lines
from lmscale.data.tables import is_typed, placed_rows
from lmscale.errors import UserError
from lmscale.evaluation.task import Row, Rows
from lmscale.evaluation.tasks.sources import Hub
from lmscale.finetuning import synthetic
from lmscale.finetuning.shapes.base import Shape
from lmscale.finetuning.shapes.choice import Choice
from lmscale.finetuning.shapes.classes import Classes
from lmscale.finetuning.shapes.number import Number
from lmscale.finetuning.shapes.span import Span
from lmscale.finetuning.shapes.tags import Tags
from lmscale.finetuning.shapes.text import Generation


@dataclass(frozen=True)
class Task:
    name: str
    shape: type[Shape]
    labels: tuple[str, ...] = ()  # in the order in which files number them
    metric: str | None = None  # if not its shape's first
    options: Mapping[str, Any] = field(default_factory=dict)  # fields of its shape
    symmetric: bool = False  # the order of a pair means nothing
    length: int | None = None
    folder: str = ""  # under files.data_dir
    files: Mapping[str, str] = field(default_factory=dict)  # by split; ` | ` parts alternatives
    stand_ins: tuple[str, ...] = ()  # alternatives that hold other examples than the published split
    read: Callable[[epath.Path], Rows] | None = None  # for files without a header
    hub: Hub | None = None
    generate: Callable[[str], Rows] | None = None


def _glue(
    folder: str, shape: type[Shape], *labels: str, dev: Mapping[str, str] | None = None, **rest: Any
) -> Task:
    name = folder.lower().replace("-", "")
    files = {"train": "train.tsv", **(dev or {"dev": "dev.tsv"})}
    hub = Hub("nyu-mll/glue", "validation_matched" if dev else "validation", config=name)
    return Task(name, shape, labels, length=128, folder=f"glue/{folder}", files=files, hub=hub, **rest)


def _cola(path: epath.Path) -> Iterator[tuple[str, Row]]:
    """Only the unlabelled test set has a header."""
    opening = [] if is_typed(path) else map(split_tabs, itertools.islice(read_lines(path), 30))
    if not any(len(cells) == 4 and cells[2] in ("", "*") for cells in opening):
        yield from placed_rows(path, likely=("sentence", "label"))
        return
    for number, (_, label, _, sentence) in tab_rows(path, (4,)):
        yield f"{path}, line {number}", {"sentence": sentence, "label": label}


def _squad(name: str, version: str, repo: str, *stand_ins: str, **rest: Any) -> Task:
    files = {"train": f"train-{version}.json", "dev": " | ".join([f"dev-{version}.json", *stand_ins])}
    return Task(
        name, Span, folder="squad", files=files, stand_ins=stand_ins, hub=Hub(repo, "validation"), **rest
    )


def _synthetic(make: Callable[..., Row], *labels: str, **rest: Any) -> Task:
    return Task(make.__name__, Classes, labels, generate=functools.partial(synthetic.rows, make), **rest)


_ENTAILS = ("entailment", "not_entailment")
_MNLI_DEV = {"dev": "dev_matched.tsv", "dev_mismatched": "dev_mismatched.tsv"}
_CONLL = {
    "train": "eng.train | train.txt",
    "dev": "eng.testa | valid.txt | dev.txt",
    "test": "eng.testb | test.txt",
}
_WNUT = {"train": "wnut17train.conll", "dev": "emerging.dev.conll", "test": "emerging.test.annotated"}
_CSQA = {"train": "train_rand_split.jsonl", "dev": "dev_rand_split.jsonl"}

OWN: dict[str, type[Shape]] = {
    "classes": Classes,
    "number": Number,
    "tags": Tags,
    "span": Span,
    "choice": Choice,
    "text": Generation,
}
TASKS = {
    task.name: task
    for task in [
        *(Task(name, shape) for name, shape in OWN.items()),
        _glue("CoLA", Classes, "unacceptable", "acceptable", metric="mcc", read=_cola),
        _glue("SST-2", Classes, "negative", "positive"),
        _glue(
            "MRPC",
            Classes,
            "not_equivalent",
            "equivalent",
            options={"positive": "equivalent"},
            symmetric=True,
        ),
        _glue("STS-B", Number, symmetric=True),
        _glue(
            "QQP", Classes, "not_duplicate", "duplicate", options={"positive": "duplicate"}, symmetric=True
        ),
        _glue("MNLI", Classes, "entailment", "neutral", "contradiction", dev=_MNLI_DEV),
        _glue("QNLI", Classes, *_ENTAILS),
        _glue("RTE", Classes, *_ENTAILS),
        _glue("WNLI", Classes, *_ENTAILS[::-1]),
        _squad("squad", "v1.1", "rajpurkar/squad", "xquad.en.json"),
        _squad("squad2", "v2.0", "rajpurkar/squad_v2", options={"unanswerable": True}),
        Task("conll2003", Tags, folder="conll2003", files=_CONLL),
        Task("wnut17", Tags, folder="wnut17", files=_WNUT),
        Task(
            "commonsenseqa",
            Choice,
            folder="commonsenseqa",
            files=_CSQA,
            hub=Hub("tau/commonsense_qa", "validation"),
        ),
        _synthetic(synthetic.which_rule, *RULES),
        _synthetic(synthetic.same_rule, "different", "same", symmetric=True),
    ]
}


def find_task(name: str) -> Task:
    key = name.strip().lower().replace("-", "")
    if key not in TASKS:
        close = difflib.get_close_matches(key, TASKS, n=1)
        hint = f"Did you mean {close[0]}?" if close else f"There are {', '.join(TASKS)}."
        raise UserError(f"There is no task {name!r} to fine-tune on. {hint}")
    return TASKS[key]
