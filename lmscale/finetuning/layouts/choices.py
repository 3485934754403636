"""Questions with candidates, which are a list or have a column each."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from lmscale.data.answers import Choices, label_key, only_reading
from lmscale.data.cells import fold, is_missing, list_in, text_of
from lmscale.errors import UserError
from lmscale.evaluation.task import Row
from lmscale.finetuning.records import Item, Split, Usual, label_of, read_items

USUAL = Usual(
    (
        *("context + question", "passage + question", "article + question", "premise + question", "question"),
        *("startphrase", "ctx", "goal", "premise", "context", "sentence", "text"),
    ),
    ("label", "answerKey", "answer", "target"),
)
MOST_CHOICES = 26


def read_choices(split: Split) -> list[Item]:
    """An item's texts are the question and then the candidates, and its answer is an index among these."""

    def convert(row: Row, texts: list[Any], label: Any) -> tuple[list[str], Any]:
        if isinstance(texts[-1], Mapping):  # as ARC and CommonsenseQA are distributed
            row, texts = texts[-1], [*texts[:-1], texts[-1]["stem"]]
        choices, keys = _candidates(row, split.columns.choices)
        answer: Any = None
        if label is not None:
            key = label_key(label_of(label))
            answer = keys.index(key) if key in keys else (text_of(label).strip(), choices)
        return [" ".join(map(text_of, texts)), *(text for _, text in choices)], answer

    items = list(read_items(split, USUAL, convert))
    reading = only_reading((item.place, item.answer) for item in items if isinstance(item.answer, tuple))
    items = [
        item._replace(answer=reading(*item.answer)) if isinstance(item.answer, tuple) else item
        for item in items
    ]
    for item in items:
        if item.answer is not None and not item.texts[1 + item.answer].strip():
            raise UserError(f"{item.place}: its label names an empty candidate. Correct or remove it.")
    return items


def _candidates(row: Row, named: Sequence[str]) -> tuple[Choices, list[str]]:
    """With the labels that the record itself gives them, if any."""
    names = list(named) or [name for name in row if fold(name) in ("choices", "options", "endings")][:1]
    for pattern in r"(choice|option|ending|sol)[ _]?(\d+|[a-z])", "[a-h]":
        names = names or sorted(
            (name for name in row if re.fullmatch(pattern, fold(name))),
            key=lambda name: (len(name), fold(name)),
        )
    cells, keys = [row[name] for name in names], []
    if len(names) == 1 and isinstance(cells[0], Mapping):
        cells, keys = list(cells[0]["text"]), cells[0]["label"]
    elif len(names) == 1:
        cells = list_in(cells[0]) or []
        if cells and isinstance(cells[0], Mapping):
            cells, keys = ([cell[name] for cell in cells] for name in ("text", "label"))
    texts = ["" if is_missing(cell) else text_of(cell) for cell in cells]
    while texts and not texts[-1].strip():
        texts.pop()
    if not 2 <= len(texts) <= MOST_CHOICES:
        raise ValueError(
            f"it has {len(texts)} candidates, not 2 to {MOST_CHOICES}; columns.choices names them"
        )
    fields = names if len(names) > 1 else names * len(texts)
    return list(zip(fields, texts, strict=False)), [label_key(str(key)) for key in keys[: len(texts)]]
