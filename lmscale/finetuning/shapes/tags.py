"""A class for each word, such as an entity's tag or a part of speech."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Array

from lmscale.finetuning import metrics
from lmscale.finetuning.layouts.tags import read_tagged
from lmscale.finetuning.packing import Example
from lmscale.finetuning.records import Item, Split
from lmscale.finetuning.shapes import base, labels
from lmscale.finetuning.template import Template
from lmscale.objectives.base import Batch, Tally
from lmscale.objectives.method import unigram_loss


@dataclass(frozen=True)
class Tags(base.Shape):
    """A word is tagged at its first piece or, by a decoder, at its last. Long sentences are read in parts."""

    head, per_token = "tokens", True

    @classmethod
    def read(cls, split: Split) -> Iterable[Item]:
        return read_tagged(split)

    @classmethod
    def labels_in(cls, train: Sequence[Item], held_out: Sequence[Item]) -> tuple[str, ...]:
        return labels.distinct(tag for item in (*train, *held_out) for tag in item.answer)

    def checked(self, items: Sequence[Item], numbered: Sequence[str]) -> list[Item]:
        spell = labels.speller(self.labels, numbered)
        return [item._replace(answer=tuple(spell(tag, item.place) for tag in item.answer)) for item in items]

    def encode(self, items: Sequence[Item], template: Template) -> base.Encoded:
        index_of, room, examples = (
            {label: index for index, label in enumerate(self.labels)},
            template.room(1),
            [],
        )
        encoded = template.encode_with_places([" ".join(item.texts) for item in items])
        for index, (item, (ids, _, stops)) in enumerate(zip(items, encoded, strict=True)):
            starts = np.cumsum([0, *(len(word) + 1 for word in item.texts)])
            # From 1; a space that is a token of its own belongs to no word.
            words = np.where(np.isin(stops, starts), 0, np.searchsorted(starts, stops))
            side = slice(None, None, -1 if template.model.causal else 1)
            tagged = np.arange(len(ids))[side][np.unique(words[side], return_index=True)[1]]
            words = words * np.isin(np.arange(len(ids)), tagged)
            tags = np.array([0, *(index_of[tag] for tag in item.answer or self.labels[:1] * len(item.texts))])
            for start in range(0, max(len(ids), 1), room):
                part = slice(start, start + room)
                text = template.joined([ids[part]], word=words[part], tag=tags[words[part]])
                examples.append(template.example([text], item=index))
        return base.Encoded(examples)

    def losses(self, logits: Array, rows: Batch) -> Tally:
        return base.tallied(base.cross_entropy(logits, rows["tag"]), rows["word"] > 0)

    def predict(
        self, items: Sequence[Item], examples: Sequence[Example], logits: Sequence[np.ndarray]
    ) -> list[base.Prediction]:
        # A word of which the tokenizer leaves nothing is still scored.
        tags = [["O" if "O" in self.labels else self.labels[0]] * len(item.texts) for item in items]
        for example, own in zip(examples, logits, strict=True):
            words = example.texts[0]["word"]
            for word, tag in zip(words[words > 0], own[words > 0].argmax(-1), strict=True):
                tags[example.values["item"]][word - 1] = self.labels[tag]
        return [{"prediction": own} for own in tags]

    def trivial(self, items: Sequence[Item]) -> list[Any]:
        commonest = statistics.mode(tag for item in items for tag in item.answer)
        return [[commonest] * len(item.texts) for item in items]

    def trivial_loss(self, examples: Sequence[Example]) -> float:
        return unigram_loss(np.concatenate([text["tag"][text["word"] > 0] for (text,), *_ in examples]))

    def measures(self, items: Sequence[Item], said: Sequence[Any]) -> metrics.Measures:
        chunked = all(labels.CHUNK_TAG.fullmatch(label) for label in self.labels)
        return metrics.of_tags(said, [item.answer for item in items], chunked)
