"""Tagged words: a sentence a record, or CoNLL's word a line."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

from etils import epath

from lmscale.data.cells import find_field, list_in, text_of
from lmscale.data.delimited import split_tabs
from lmscale.data.reading import read_lines
from lmscale.data.tables import record_format
from lmscale.errors import UserError
from lmscale.finetuning.records import Item, Split, Usual, label_of, read_items
from lmscale.finetuning.shapes.labels import CHUNK_TAG

USUAL = Usual(("tokens", "words", "text", "sentence"), ("tags", "ner_tags", "labels", "label"))

_WORDS, _TAGS = ("word", "token", *USUAL.texts), ("tag", "ner", "ner_tag", *USUAL.labels)
_OPENING_LINES = 200
_LAYOUT = "Write a word a line with its tag last, and an empty line between sentences."

Line = tuple[int, list[str]]  # its number and cells


def read_tagged(split: Split) -> list[Item]:
    items = None
    if split.path and record_format(split.path) in (None, "tsv"):
        items = _conll(split, split.path)
    if items is None:
        items = list(read_items(split, USUAL, _convert))
    if len(items) > 2 and all(len(item.texts) == 1 for item in items):
        raise UserError(
            f"From {items[0].place} on, every sentence is one word. Give a sentence a row, or use CoNLL's "
            f"layout in a .txt or .tsv file. {_LAYOUT}"
        )
    return items


def _convert(_: Any, texts: list[Any], label: Any) -> tuple[list[str], tuple[str, ...] | None]:
    words, tags = texts[0], label
    if isinstance(words, str):  # "[ 1 ]" is three words
        words = (re.match(r"""\s*\[\s*["']""", words) and list_in(words)) or words.split()
    if isinstance(tags, str):
        tags = list_in(tags) or tags.split()
    if not isinstance(words, list) or not isinstance(tags, list | None):
        raise ValueError("its words and its tags must each be a list, or a text with spaces between them")
    if not words or (tags is not None and len(tags) != len(words)):
        raise ValueError(f"it has {len(words)} words and {len(tags or ())} tags")
    return list(map(text_of, words)), None if tags is None else tuple(map(label_of, tags))


def _lines(path: epath.Path) -> Iterator[Line]:
    for number, line in enumerate(read_lines(path), 1):
        cells = split_tabs(line) if "\t" in line else re.split(" +", line.strip(" \n"))
        yield number, [cell.strip(" ") for cell in cells]


def _conll(split: Split, path: epath.Path) -> list[Item] | None:
    """None for a table with a sentence a row."""
    opening = list(itertools.islice((line for line in _lines(path) if any(line[1])), _OPENING_LINES))
    start, word, tag = _header(split, opening)
    tag = tag if split.labelled else None
    if start and _is_table(opening, start, word if tag is None else tag):
        return None
    if not start and (split.columns.text or split.columns.label):
        return None
    lines = (line for line in _lines(path) if line[0] > start)
    groups = itertools.groupby(lines, lambda line: not any(line[1]) or line[1][0] == "-DOCSTART-")
    sentences = [list(group) for is_gap, group in groups if not is_gap]
    if not sentences:
        return []
    width = max(len(sentences[0][0][1]), 1 + split.labelled, 1 + word, 1 + (tag or 0))
    for number, cells in itertools.chain.from_iterable(sentences):
        # Named columns are safe from what follows them.
        if len(cells) <= max(word, tag or 0) if start else len(cells) != width:
            raise UserError(f"{path}, line {number}: {len(cells)} column(s), not {width}. {_LAYOUT}")
        if not cells[word] or not cells[-1 if tag is None else tag]:
            raise UserError(f"{path}, line {number}: the word or its tag is empty. {_LAYOUT}")
    if not start:
        _check_order(path, sentences, split.labelled)

    def item(index: int, sentence: Sequence[Line]) -> Item:
        tags = tuple(cells[-1 if tag is None else tag] for _, cells in sentence) if split.labelled else None
        words = tuple(cells[word] for _, cells in sentence)
        return Item(str(index), words, tags, f"{path}, line {sentence[0][0]}")

    return list(itertools.starmap(item, enumerate(sentences)))


def _is_table(opening: Sequence[Line], start: int, column: int) -> bool:
    """Whether, below the header, that column holds whole sentences."""
    header, *rows = (cells for number, cells in opening if number >= start)
    texts = (" ".join(cells) if len(header) == 1 else "".join(cells[column : column + 1]) for cells in rows)
    return any(re.search(r" |^\[.+,", text) for text in texts)


def _header(split: Split, opening: Sequence[Line]) -> tuple[int, int, int | None]:
    """Its line, or 0 if there is none, and the columns of the words and of the tags."""

    def column(cells: list[str], names: Sequence[str]) -> int | None:
        found = (find_field(name, cells, split.name) for name in names)
        return next((cells.index(name) for name in found if name), None)

    words = [split.columns.text] if split.columns.text else _WORDS
    tags = [split.columns.label] if split.columns.label else _TAGS
    for index, (number, cells) in enumerate(opening[:5]):
        word, tag = column(cells, words), column(cells, tags)
        if word == 0 and not split.columns.label and cells[-1].casefold() in ("tag", "label", "ner"):
            tag = len(cells) - 1  # In "word tag ner", the second holds parts of speech.
        if word is not None and tag is not None and word != tag:
            return number, word, tag
        is_lone = index == 0 and not split.labelled and not any(map(CHUNK_TAG.fullmatch, cells[1:]))
        if word is not None and is_lone and record_format(split.name) == "tsv":
            return number, word, None
    return 0, 0, None


def _check_order(path: epath.Path, sentences: Sequence[Sequence[Line]], labelled: bool) -> None:
    """Without a header, only the cells can show that the words are not first or the tags not last."""
    lines = list(itertools.chain.from_iterable(sentences))
    columns = [set(column) for column in zip(*(cells for _, cells in lines), strict=True)]
    has_tags = [len(column) > 1 and all(map(CHUNK_TAG.fullmatch, column)) for column in columns]
    counts = all(cells[0] == str(n) for own in sentences[:5] for n, (_, cells) in enumerate(own, 1))
    if counts and len(lines) > 1:
        fault = "the first column numbers the words"
    elif labelled and any(has_tags) and not has_tags[-1] and "O" not in columns[-1]:
        fault = f"the tags seem to be in column {has_tags.index(True) + 1} of {len(columns)}"
    elif labelled and any(" " in tag for tag in columns[-1]):
        fault = "the last column holds spaces, so it is no single tag"
    else:
        return
    raise UserError(
        f"{path}, from line {lines[0][0]} on: {fault}. Name two columns word and tag in a header row."
    )
