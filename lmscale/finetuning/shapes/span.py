"""An answer that is copied from a passage, as in SQuAD."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from lmscale.evaluation.matching import SQUAD_METRICS
from lmscale.evaluation.task import open_answer
from lmscale.finetuning import metrics
from lmscale.finetuning.layouts.spans import read_spans
from lmscale.finetuning.packing import Example
from lmscale.finetuning.records import Item, Split
from lmscale.finetuning.shapes import base
from lmscale.finetuning.template import Template
from lmscale.objectives.base import Batch, Tally

QUESTION_TOKENS = 64


@dataclass(frozen=True)
class Span(base.Shape):
    """An item's answer lists texts with the characters at which they start. It is empty if there is none.

    A long passage is read in windows. One without the answer is taught to point at the text's summary token.
    """

    head, per_token, length = "span", True, 384

    stride: int = 128
    answer_tokens: int = 30
    unanswerable: bool = False

    @classmethod
    def read(cls, split: Split) -> Iterable[Item]:
        return read_spans(split)

    def encode(self, items: Sequence[Item], template: Template) -> base.Encoded:
        distinct = list(dict.fromkeys(item.texts[1] for item in items))
        passages = dict(zip(distinct, template.encode_with_places(distinct), strict=True))
        questions = template.encode([item.texts[0] for item in items])
        most, examples = min(QUESTION_TOKENS, template.room(2) // 2), []
        cut = {index for index, question in enumerate(questions) if len(question) > most}
        for index, (item, question) in enumerate(zip(items, questions, strict=True)):
            ids, starts, stops = passages[item.texts[1]]
            room = template.room(2) - len(question[:most])
            step, whole = min(self.stride, room), not item.answer
            for first in range(0, max(len(ids) - room, 0) + step, step):
                part = slice(first, first + room)
                text = template.joined([question[:most], ids[part]], starts=starts[part], stops=stops[part])
                nowhere = len(text["tokens"]) - 1 if template.summary == "last" else 0
                ends = [nowhere, nowhere]
                for answer, start in (item.answer or ())[:1]:
                    covered = (stops > start) & (starts < start + len(answer))
                    if covered[part].sum() == covered.sum() > 0:
                        inside = (text["stops"] > start) & (text["starts"] < start + len(answer))
                        ends, whole = np.flatnonzero(inside)[[0, -1]].tolist(), True
                examples.append(template.example([text], item=index, label=ends, nowhere=nowhere))
            if not whole:  # Every window cuts its answer.
                cut.add(index)
        return base.Encoded(examples, len(cut))

    def overlong(self, items: Sequence[Item], template: Template) -> int:
        shortest = [min((text for text, _ in item.answer), key=len) for item in items if item.answer]
        return sum(len(ids) > self.answer_tokens for ids in template.encode(shortest))

    def losses(self, logits: Array, rows: Batch) -> Tally:
        first, last, places = rows["first"], rows["last"], jnp.arange(logits.shape[1])
        own = ((places >= first) & (places <= last))[:, :, None]
        losses = base.cross_entropy(
            jnp.where(own, logits.mT[:, None], -1e30), rows["label"] + jnp.maximum(first, 0)
        )
        return base.tallied(losses.mean(-1), rows["example"] >= 0)

    def predict(
        self, items: Sequence[Item], examples: Sequence[Example], logits: Sequence[np.ndarray]
    ) -> list[base.Prediction]:
        best, none = [(-math.inf, 0, 0)] * len(items), [math.inf] * len(items)
        for example, own in zip(examples, logits, strict=True):
            index, text = example.values["item"], example.texts[0]
            none[index] = min(none[index], float(own[example.values["nowhere"]].sum()))
            if len(places := np.flatnonzero(text["stops"])):
                reach = places - places[:, None]
                allowed = (reach >= 0) & (reach < self.answer_tokens)
                scores = np.where(allowed, own[places, :1] + own[places, 1], -np.inf)
                first, last = places[list(np.unravel_index(scores.argmax(), scores.shape))]
                found = float(scores.max()), int(text["starts"][first]), int(text["stops"][last])
                best[index] = max(best[index], found)
        predictions: list[base.Prediction] = []
        for item, (score, start, stop), against in zip(items, best, none, strict=True):
            said = "" if self.unanswerable and against > score else item.texts[1][start:stop]
            start += len(said) - len(said.lstrip())
            predictions.append({"prediction": said.strip(), "start": start if said.strip() else None})
        return predictions

    def trivial(self, items: Sequence[Item]) -> list[str]:
        return [""] * len(items)

    def trivial_loss(self, examples: Sequence[Example]) -> float:
        return float(np.log([len(example.texts[0]["tokens"]) for example in examples]).mean())

    def measures(self, items: Sequence[Item], said: Sequence[str]) -> metrics.Measures:
        true = [open_answer("", [text for text, _ in item.answer] or [""]) for item in items]
        return metrics.of_texts(SQUAD_METRICS, said, true)

    def groups(self, items: Sequence[Item]) -> np.ndarray:
        passages: dict[str, int] = {}
        return np.array([passages.setdefault(item.texts[1], len(passages)) for item in items])
