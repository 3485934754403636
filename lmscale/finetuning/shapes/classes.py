"""A class for one text or a pair."""

import abc
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Array

from lmscale.data.cells import text_of
from lmscale.errors import UserError
from lmscale.finetuning import metrics
from lmscale.finetuning.packing import Example
from lmscale.finetuning.records import Item, Split, Usual, label_of, read_items
from lmscale.finetuning.shapes import base, labels
from lmscale.finetuning.template import Template
from lmscale.models.heads import states_at
from lmscale.objectives.base import Batch, Tally
from lmscale.objectives.method import unigram_loss

TEXTS = (
    *("#1 String + #2 String", "sentence1 + sentence2", "question1 + question2", "premise + hypothesis"),
    *("text + text_pair", "text_a + text_b", "text1 + text2", "question + sentence", "question + passage"),
    *("question + context", "question + answer", "text", "sentence", "review", "content", "input"),
)
LABELS = (
    "label",
    "gold_label",
    "labels",
    "class",
    "target",
    "category",
    "sentiment",
    "is_duplicate",
    "Quality",
)


@dataclass(frozen=True)
class WholeText(base.Shape):
    """GPT-1's transformations for classification, entailment and, with `both_orders`, similarity."""

    head = "classes"

    both_orders: bool = False

    @abc.abstractmethod
    def target(self, answer: Any) -> float: ...

    def encode(self, items: Sequence[Item], template: Template) -> base.Encoded:
        if self.both_orders and len(items[0].texts) == 1:
            raise UserError(f"both_orders is for pairs, but {items[0].place} has one text.")
        columns = [template.encode(column) for column in zip(*(item.texts for item in items), strict=True)]
        examples, cut = [], 0
        for index, (item, *parts) in enumerate(zip(items, *columns, strict=True)):
            orders = [template.fitted(order) for order in (parts, parts[::-1])[: 1 + self.both_orders]]
            texts = [template.joined(order) for order, _ in orders]
            examples.append(template.example(texts, item=index, label=self.target(item.answer)))
            cut += orders[0][1]
        return base.Encoded(examples, cut)

    def logits(self, head: base.Head, states: Array, rows: Batch) -> Array:
        return head(states_at(states, rows["summary"]).sum(2))


@dataclass(frozen=True)
class Classes(WholeText):
    positive: str | None = None  # the class whose F1 is the task's

    @classmethod
    def read(cls, split: Split) -> Iterable[Item]:
        def convert(_: Any, texts: list[Any], label: Any) -> tuple[list[str], str | None]:
            return list(map(text_of, texts)), None if label is None else label_of(label)

        return read_items(split, Usual(TEXTS, LABELS), convert)

    @classmethod
    def labels_in(cls, train: Sequence[Item], held_out: Sequence[Item]) -> tuple[str, ...]:
        found = labels.distinct(item.answer for item in train)
        if len(found) < 2 or len(found) > max(20, len(train) / 2):
            raise UserError(
                f"The {len(train):,} training examples have {len(found):,} different label(s), which are no "
                "classes. Check columns.label, set task=number or task=text, or name them with --config.labels."
            )
        return found

    def checked(self, items: Sequence[Item], numbered: Sequence[str]) -> list[Item]:
        spell = labels.speller(self.labels, numbered)
        return [item._replace(answer=spell(item.answer, item.place)) for item in items]

    def target(self, answer: str | None) -> int:
        return 0 if answer is None else self.labels.index(answer)

    def losses(self, logits: Array, rows: Batch) -> Tally:
        return base.tallied(base.cross_entropy(logits, rows["label"]), rows["example"] >= 0)

    def predict(
        self, items: Sequence[Item], examples: Sequence[Example], logits: Sequence[np.ndarray]
    ) -> list[base.Prediction]:
        return [
            {
                "prediction": self.labels[own.argmax()],
                "probabilities": dict(zip(self.labels, base.probabilities(own), strict=True)),
            }
            for own in logits
        ]

    def trivial(self, items: Sequence[Item]) -> list[str]:
        return [statistics.mode(item.answer for item in items)] * len(items)

    def trivial_loss(self, examples: Sequence[Example]) -> float:
        return unigram_loss(np.array([example.values["label"] for example in examples]))

    def measures(self, items: Sequence[Item], said: Sequence[str]) -> metrics.Measures:
        true = [self.target(item.answer) for item in items]
        positive = [label.casefold() for label in self.labels].index(self.positive) if self.positive else None
        return metrics.of_classes(list(map(self.target, said)), true, len(self.labels), positive)
