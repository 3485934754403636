"""A number for one text or a pair."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Array

from lmscale.data.cells import text_of
from lmscale.data.numbers import parse_numbers
from lmscale.errors import UserError
from lmscale.finetuning import metrics
from lmscale.finetuning.packing import Example
from lmscale.finetuning.records import Item, Split, Usual, read_items
from lmscale.finetuning.shapes import base
from lmscale.finetuning.shapes.classes import TEXTS, WholeText
from lmscale.objectives.base import Batch, Tally

LABELS = ("label", "score", "target", "value", "rating", "similarity")


@dataclass(frozen=True)
class Number(WholeText):
    """A head can only reach numbers of a moderate size. It learns others standardised, and its label says how."""

    @classmethod
    def read(cls, split: Split) -> Iterable[Item]:
        items = list(
            read_items(split, Usual(TEXTS, LABELS), lambda _, texts, label: ([*map(text_of, texts)], label))
        )
        if not split.labelled:
            return items
        numbers = parse_numbers([item.answer for item in items], [item.place for item in items])
        return [item._replace(answer=number) for item, number in zip(items, numbers, strict=True)]

    @classmethod
    def labels_in(cls, train: Sequence[Item], held_out: Sequence[Item]) -> tuple[str, ...]:
        numbers = np.array([item.answer for item in train])
        if not np.ptp(numbers):
            raise UserError(f"Every training example has the label {numbers[0]:g}. Check columns.label.")
        mean, spread = float(numbers.mean()), float(numbers.std())
        return ("y",) if abs(mean) < 5 and 0.2 < spread < 5 else (f"(y - {mean!r}) / {spread!r}",)

    @cached_property
    def _mean_and_spread(self) -> tuple[float, float]:
        match = re.fullmatch(r"\(y - ([\d.e+-]+)\) / ([\d.e+-]+)", self.labels[0])
        return (float(match[1]), float(match[2])) if match else (0.0, 1.0)

    def target(self, answer: float | None) -> float:
        mean, spread = self._mean_and_spread
        return 0.0 if answer is None else (answer - mean) / spread

    def losses(self, logits: Array, rows: Batch) -> Tally:
        return base.tallied((logits[..., 0] - rows["label"]) ** 2, rows["example"] >= 0)

    def predict(
        self, items: Sequence[Item], examples: Sequence[Example], logits: Sequence[np.ndarray]
    ) -> list[base.Prediction]:
        mean, spread = self._mean_and_spread
        return [{"prediction": mean + spread * float(own[0])} for own in logits]

    def trivial(self, items: Sequence[Item]) -> list[Any]:
        return [np.mean([item.answer for item in items])] * len(items)

    def trivial_loss(self, examples: Sequence[Example]) -> float:
        return float(np.var([example.values["label"] for example in examples]))

    def measures(self, items: Sequence[Item], said: Sequence[float]) -> metrics.Measures:
        return metrics.of_numbers(said, [item.answer for item in items])
