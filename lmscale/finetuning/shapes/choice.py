"""One of several candidates. Each is read after the question, and a softmax runs over their scores."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from lmscale.evaluation.metrics import Metric
from lmscale.finetuning import metrics
from lmscale.finetuning.layouts.choices import read_choices
from lmscale.finetuning.packing import Example
from lmscale.finetuning.records import Item, Split
from lmscale.finetuning.shapes import base
from lmscale.finetuning.template import Template
from lmscale.models.heads import states_at
from lmscale.objectives.base import Batch, Tally


@dataclass(frozen=True)
class Choice(base.Shape):
    """An item's texts are the question and then the candidates, and its answer is an index among these, from 0."""

    head = "choice"

    @classmethod
    def read(cls, split: Split) -> Iterable[Item]:
        return read_choices(split)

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
