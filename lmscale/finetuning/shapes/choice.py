"""One of several candidates. Each is read after the question, and a softmax runs over their scores."""

import re
import statistics
import string
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from lmscale.data.delimited import fold
from lmscale.errors import UserError
from lmscale.evaluation.metrics import Metric
from lmscale.evaluation.task import Row
from lmscale.finetuning import metrics
from lmscale.finetuning.packing import Example
from lmscale.finetuning.records import Item, Split, Usual, label_of, read_items, text_of
from lmscale.finetuning.shapes import base
from lmscale.finetuning.template import Template
from lmscale.models.heads import states_at
from lmscale.objectives.base import Batch, Tally

USUAL = Usual(
    (
        *("context + question", "passage + question", "article + question", "premise + question", "question"),
        *("startphrase", "ctx", "goal", "premise", "context", "sentence", "text"),
    ),
    ("label", "answerKey", "answer", "target"),
)
MOST_CHOICES = 26


@dataclass(frozen=True)
class Choice(base.Shape):
    """An item's texts are the question and then the candidates, and its answer is an index among these, from 0."""

    head = "choice"

    @classmethod
    def read(cls, split: Split) -> Iterable[Item]:
        def convert(row: Row, texts: list[Any], label: Any) -> tuple[list[str], Any]:
            if isinstance(texts[-1], Mapping):  # as ARC and CommonsenseQA are distributed
                row, texts = texts[-1], [*texts[:-1], texts[-1]["stem"]]
            choices, keys = _candidates(row, split.columns.choices)
            answer = None if label is None else _index(label_of(label), choices, keys)
            return [" ".join(map(text_of, texts)), *choices], answer

        return _numbered(list(read_items(split, USUAL, convert)))

    def encode(self, items: Sequence[Item], template: Template) -> base.Encoded:
        encoded, examples, cut = iter(template.encode([text for item in items for text in item.texts])), [], 0
        for index, item in enumerate(items):
            question, *choices = (next(encoded) for _ in item.texts)
            # A passage loses its start, since the question is at its end.
            pairs = [template.fitted([question[::-1], choice]) for choice in choices]
            texts = [template.joined([asked[::-1], choice]) for (asked, choice), _ in pairs]
            examples.append(template.example(texts, item=index, label=item.answer or 0))
            cut += any(lost for _, lost in pairs)
        return base.Encoded(examples, cut)

    def logits(self, head: base.Head, states: Array, rows: Batch) -> Array:
        return jnp.where(rows["first"] >= 0, head(states_at(states, rows["summary"]))[..., 0], -1e30)

    def losses(self, logits: Array, rows: Batch) -> Tally:
        return base.tallied(base.cross_entropy(logits, rows["label"]), rows["example"] >= 0)

    def predict(
        self, items: Sequence[Item], examples: Sequence[Example], logits: Sequence[np.ndarray]
    ) -> list[base.Prediction]:
        return [
            {
                "prediction": int(own.argmax()),
                "choice": item.texts[1 + own.argmax()],
                "probabilities": base.probabilities(own[: len(item.texts) - 1]),
            }
            for item, own in zip(items, logits, strict=True)
        ]

    def trivial(self, items: Sequence[Item]) -> list[int]:
        return [statistics.mode(item.answer for item in items)] * len(items)

    def trivial_loss(self, examples: Sequence[Example]) -> float:
        return float(np.log([len(example.texts) for example in examples]).mean())

    def measures(self, items: Sequence[Item], said: Sequence[int]) -> metrics.Measures:
        return {Metric("acc"): np.equal(said, [item.answer for item in items])}


def _candidates(row: Row, named: Sequence[str]) -> tuple[list[str], list[str]]:
    """Their texts, and what the file calls them, if anything."""
    names = named or [name for name in row if fold(name) in ("choices", "options", "endings")][:1]
    if not names:
        names = [
            name
            for name in row
            if re.fullmatch(r"(choice|option|ending|sol)[ _]?(\d+|[a-z])|[a-h]", fold(name))
        ]
        names.sort(key=lambda name: (len(name), fold(name)))
    cells = row[names[0]] if len(names) == 1 else [row[name] for name in names]
    keys = []
    if isinstance(cells, Mapping):
        cells, keys = cells["text"], cells["label"]
    elif isinstance(cells, list) and cells and isinstance(cells[0], Mapping):
        cells, keys = ([cell[name] for cell in cells] for name in ("text", "label"))
    cells = list(cells) if isinstance(cells, list) else []
    while cells and cells[-1] in (None, ""):
        cells.pop()
    if not 2 <= len(cells) <= MOST_CHOICES:
        raise ValueError(
            f"it has {len(cells)} candidates, not 2 to {MOST_CHOICES}; columns.choices names them"
        )
    return list(map(text_of, cells)), [fold(str(key)) for key in keys]


def _index(label: str, choices: Sequence[str], keys: Sequence[str]) -> int | str:
    """A number is left as text: only the whole file tells what it means."""
    if fold(label) in keys:
        return keys.index(fold(label))
    if label.isdecimal():
        return label
    letters = list(string.ascii_lowercase[: len(choices)])
    for names in (letters, [fold(choice) for choice in choices]):
        if fold(label) in names:
            return names.index(fold(label))
    raise ValueError(f"its label {label[:40]!r} is no candidate's number, letter or text")


def _numbered(items: list[Item]) -> list[Item]:
    numbered = [item for item in items if isinstance(item.answer, str)]
    if not numbered:
        return items
    indices = [[int(item.answer) - first for item in numbered] for first in (0, 1)]
    sizes = [len(item.texts) - 1 for item in numbered]
    readings = {
        tuple(own) for own in indices if all(0 <= n < size for n, size in zip(own, sizes, strict=True))
    }
    texts = [[text.strip() for text in item.texts[1:]] for item in numbered]
    if all(item.answer in own for item, own in zip(numbered, texts, strict=True)):
        as_text = tuple(own.index(item.answer) for item, own in zip(numbered, texts, strict=True))
        readings = {as_text} if len(numbered) < len(items) else readings | {as_text}
    if len(readings) != 1:
        raise UserError(
            f"From {numbered[0].place} on, cannot tell whether a label counts the candidates from 0 or from 1, "
            "or is a candidate's text. Write the labels as letters: A, B, and so on."
        )
    chosen = iter(readings.pop())
    return [item._replace(answer=next(chosen)) if isinstance(item.answer, str) else item for item in items]
