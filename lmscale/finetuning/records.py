"""A split's records, from a file or the hub, and which of their columns are which."""

import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from etils import epath

from lmscale.data.delimited import fold
from lmscale.errors import UserError
from lmscale.evaluation.task import Row, Rows, blaming
from lmscale.evaluation.tasks.sources import records
from lmscale.finetuning.settings import ColumnSettings

logger = logging.getLogger(__name__)

_IDS = ("id", "idx", "index")


class Item(NamedTuple):
    id: str
    texts: tuple[str, ...]
    answer: Any  # None if it is only to be predicted
    place: str  # such as `file, line 3`


@dataclass(frozen=True)
class Split:
    name: str  # for messages
    path: epath.Path | None
    given: Callable[[], Rows] | None = None  # in place of what the path's extension implies
    columns: ColumnSettings = field(default_factory=ColumnSettings)
    labelled: bool = True
    partial: bool = False  # an excerpt of a published split, or a stand-in for it

    def rows(self) -> Rows:
        if self.given:
            return self.given()
        assert self.path is not None
        named = [
            self.columns.text,
            self.columns.pair,
            *self.columns.choices,
            self.labelled and self.columns.label,
        ]
        return records(self.path, required=[name for name in named if name])


class Usual(NamedTuple):
    """The names under which a shape's columns are found without being told."""

    texts: Sequence[str]  # likeliest first; a pair is "first + second"
    labels: Sequence[str]


def read_items(
    split: Split, usual: Usual, convert: Callable[[Row, list[Any], Any], tuple[Sequence[str], Any]]
) -> Iterator[Item]:
    """`convert` gets a record, its texts' cells and its label's, and gives an item's texts and answer."""
    rows = iter(split.rows())
    if (first := next(rows, None)) is None:
        return
    texts, label = find_columns(split, usual, list(first[1]))
    own_id = next((name for name in first[1] if fold(name) in _IDS), None)
    for number, (place, row) in enumerate(itertools.chain([first], rows)):
        with blaming(place):
            if label and (row[label] is None):
                raise ValueError(f"its {label} is empty")
            cells, answer = convert(row, [row[name] for name in texts], row[label] if label else None)
        yield Item(str(row.get(own_id or "", number)), tuple(cells), answer, place)


def find_columns(split: Split, usual: Usual, present: Sequence[str]) -> tuple[list[str], str | None]:
    """The texts' columns and the label's."""
    by_name, given = {fold(name): name for name in present}, split.columns

    def found(options: Iterable[str], taken: Sequence[str | None]) -> list[str]:
        for option in options:
            names = [by_name.get(fold(name)) for name in option.split(" + ")]
            if all(name and name not in taken for name in names):
                return [str(name) for name in names]
        return []

    def lacking(what: str, setting: str) -> UserError:
        return UserError(
            f"Cannot tell which column of {split.name} holds {what}: it has {str(list(present))[:200]}. "
            f"Give it a header row, and name the column with --config.columns.{setting}."
        )

    texts = found([" + ".join(filter(None, [given.text, given.pair]))], ()) if given.text else []
    labels = found([given.label] if given.label else usual.labels, texts)
    if not given.text:
        rest = [name for name in present if name not in labels and fold(name) not in _IDS]
        halves = {fold(name) for option in usual.texts if " + " in option for name in option.split(" + ")}
        only = rest if labels and len(rest) == 1 and fold(rest[0]) not in halves - {"question"} else []
        texts = found(usual.texts, labels) or only
    if not texts:
        raise lacking("the text", "text")
    if not split.labelled:
        labels = []
    elif not labels:
        raise lacking("the label", "label")
    if split.path and not split.given:
        wanted = f" and predicting {labels[0]!r}" if labels else ""
        logger.info("%s: reading %s%s.", split.path.name, " with ".join(map(repr, texts)), wanted)
    return texts, next(iter(labels), None)


def text_of(cell: Any) -> str:
    if isinstance(cell, Mapping | list) or cell is None:
        raise ValueError(f"{str(cell)[:40]} is not a text")
    text = str(cell)
    text.encode()  # JSON can spell half a character, which no tokenizer takes.
    return text


def label_of(cell: Any) -> str:
    """1, "1" and the "1.0" of a column with gaps are one label."""
    text = text_of(cell).strip()
    if not text:
        raise ValueError("its label is empty")
    whole, _, decimals = text.partition(".")
    return whole if whole.lstrip("-").isdecimal() and not decimals.strip("0") else text
