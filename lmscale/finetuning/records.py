"""A split's records, from a file or the hub, and which of their columns are which."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from etils import epath

from lmscale.data.cells import find_field, fold, is_missing, text_of, without_point
from lmscale.data.tables import placed_rows
from lmscale.errors import UserError
from lmscale.evaluation.task import Row, Rows, blaming
from lmscale.finetuning.settings import ColumnSettings

logger = logging.getLogger(__name__)

_IDS = ("id", "idx", "index")
_OPTIONAL = "input"  # after an instruction


class Item(NamedTuple):
    id: str
    texts: tuple[str, ...]
    answer: Any  # None if it is only to be predicted
    place: str  # such as `file, line 3`


class Found(NamedTuple):
    """The columns that were chosen in a split."""

    split: str
    present: Sequence[str]
    texts: Sequence[str]
    labels: Sequence[str]  # one, or none if it is unlabelled


@dataclass(frozen=True)
class Split:
    name: str  # for messages
    path: epath.Path | None
    given: Callable[[], Rows] | None = None  # in place of what the path's extension implies
    columns: ColumnSettings = field(default_factory=ColumnSettings)
    labelled: bool = True
    partial: bool = False  # an excerpt of a published split, or a stand-in for it
    earlier: list[Found] = field(default_factory=list)  # shared by a task's splits, which must agree

    def rows(self, likely: Sequence[str]) -> Rows:
        if self.given:
            return self.given()
        assert self.path is not None
        named = [
            self.columns.text,
            self.columns.pair,
            *self.columns.choices,
            self.labelled and self.columns.label,
        ]
        return placed_rows(self.path, [name for name in named if name], likely=likely)


class Usual(NamedTuple):
    """The names under which a shape's columns are found without being told."""

    texts: Sequence[str]  # likeliest first; a pair is "first + second"
    labels: Sequence[str]


def read_items(
    split: Split, usual: Usual, convert: Callable[[Row, list[Any], Any], tuple[Sequence[str], Any]]
) -> Iterator[Item]:
    """`convert` gets a record, its texts' cells and its label's, and gives an item's texts and answer."""
    likely = [name for option in (*usual.texts, *usual.labels) for name in option.split(" + ")]
    if not (rows := list(split.rows(likely))):
        return
    # A JSON record may leave out a field that others have.
    present = list(dict.fromkeys(name for _, row in rows for name in row))
    found = find_columns(split, usual, present)
    own_id = next((name for name in present if fold(name) in _IDS), "")
    for number, (place, row) in enumerate(rows):
        with blaming(place):
            cells = [
                _cell(row, name, side > 0 and fold(name) == _OPTIONAL)
                for side, name in enumerate(found.texts)
            ]
            texts, answer = convert(row, cells, _cell(row, found.labels[0]) if found.labels else None)
            name = text_of(str(number if is_missing(row.get(own_id)) else row[own_id]))
        yield Item(name, tuple(texts), answer, place)


def _cell(row: Row, name: str, is_optional: bool = False) -> Any:
    if not is_missing(row.get(name)):
        return row[name]
    if not is_optional:
        raise ValueError(f"its {name} is {'empty' if name in row else 'missing'}")
    return ""


def find_columns(split: Split, usual: Usual, present: Sequence[str]) -> Found:
    given = split.columns

    def found(options: Iterable[str], taken: Sequence[str | None]) -> list[str]:
        for option in options:
            names = [find_field(name, present, split.name) for name in option.split(" + ")]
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
    chosen = Found(split.name, present, texts, labels)
    for earlier in split.earlier:
        _check_alike(earlier, chosen)
    split.earlier.append(chosen)
    return chosen


def _check_alike(first: Found, second: Found) -> None:
    """Files may name their columns differently, but none may give up a column that the other is read by."""

    def keys(names: Sequence[str]) -> set[str]:
        return set(map(fold, names)) - {_OPTIONAL}

    for setting, one, other in ("text", first.texts, second.texts), ("label", first.labels, second.labels):
        either_has = keys(one) <= keys(second.present) or keys(other) <= keys(first.present)
        if keys(one) and keys(other) and keys(one) != keys(other) and either_has:
            raise UserError(
                f"{first.split} would be read by {' and '.join(one)}, but {second.split} by "
                f"{' and '.join(other)}. Give the files the same columns, or set --config.columns.{setting}."
            )


def label_of(cell: Any) -> str:
    """1, "1" and the "1.0" of a column with gaps are one label."""
    if not (text := text_of(cell).strip()):
        raise ValueError("its label is empty")
    return without_point(text)
