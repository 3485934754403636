"""Drawing demonstrations, and fitting them into a model's context."""

import array
import functools
import hashlib
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from lmscale.evaluation.interface import LanguageModel
from lmscale.evaluation.shelf import Shelf
from lmscale.evaluation.task import Form, Item, Prompt


def identities(item: Item) -> tuple[int, int]:
    """Items that share either would give each other away: copies in any case, spacing or order of choices,
    and items that differ only in their wrong choices."""

    def key(parts: Sequence[str]) -> int:
        folded = [" ".join(part.casefold().split()) for part in parts]
        digest = hashlib.sha256("\n".join(folded[:2] + sorted(folded[2:])).encode()).digest()
        return int.from_bytes(digest[:8], signed=True)

    whole = key([item.group] if item.group else [item.question, item.ending or "", *item.choices])
    return whole, key([item.solved]) if item.answers else whole


class Pool:
    """The demonstrations that a task can draw."""

    def __init__(self, items: Iterable[Item]) -> None:
        self.texts = Shelf(str)
        keys = array.array("q")
        for item in items:
            if item.answers:
                self.texts.append(item.solved)
                keys.extend(identities(item))
        self._order = np.argsort(keys) // 2
        self._sorted = np.sort(keys)
        self.fingerprint = hashlib.sha256(self.texts.fingerprint.encode() + keys.tobytes()).hexdigest()

    def _copies(self, item: Item) -> set[int]:
        keys = identities(item)
        spans = zip(self._sorted.searchsorted(keys), self._sorted.searchsorted(keys, "right"), strict=True)
        return {index for start, end in spans for index in self._order[start:end].tolist()}

    def available(self, items: Iterable[Item]) -> int:
        """How many demonstrations every one of these items can be given."""
        return len(self.texts) - max(len(self._copies(item)) for item in items)

    def draw(
        self, items: Iterable[Item], shots: int, seed: int, fixed: bool, spare: bool
    ) -> Iterator[tuple[Item, list[str]]]:
        """Each item with its demonstrations, never itself or a copy.

        The main random stream is lm-evaluation-harness's. Replacements come from another, so that one
        replacement changes no other item's prompt.
        """
        rng, size = random.Random(seed), len(self.texts)
        text, drawn = functools.lru_cache(2 * shots)(self.texts.__getitem__), None
        for item in items:
            if drawn is None or not fixed:
                drawn = rng.sample(range(size), min(shots + spare, size)) if shots else []
            own = self._copies(item) if shots else set()
            kept = [index for index in drawn if index not in own][:shots]
            if len(kept) < shots:
                banned = own.union(kept)
                others = random.Random(f"{seed} {drawn}").sample(range(size), min(shots + len(own), size))
                kept += [index for index in others if index not in banned][: shots - len(kept)]
            yield item, [text(index) for index in kept]


@dataclass(frozen=True)
class Draft:
    """An item and the demonstrations that it is meant to get."""

    form: Form
    item: Item
    demonstrations: list[str]

    def prompt(self, keep: slice = slice(None)) -> Prompt:
        shown = "".join(text + self.form.separator for text in self.demonstrations[keep])
        return Prompt(self.form.description + shown, self.item)


@dataclass(frozen=True)
class Fitted:
    prompt: Prompt
    shots_used: int
    truncated: bool  # the model sees only the end of the prompt


def fit(model: LanguageModel, drafts: Sequence[Draft], drop: bool) -> list[Fitted]:
    """Drops whole demonstrations until each item's longest choice fits, so all its choices share one prompt.

    The first ones are kept, which leaves the prompts a common prefix. Without `drop` the model cuts the
    prompt's start, as lm-evaluation-harness does, and the demonstrations that survive whole are counted.
    """
    tails, reserve = _longest_tails(model, drafts), drafts[0].form.method.reserve(model)

    def keep(draft: Draft, shots: int) -> slice:
        return slice(shots) if drop else slice(len(draft.demonstrations) - shots, None)

    # Bisect for the most that fit, trying all of them first; -1 stands for "not even the question".
    fits, too_many = [-1] * len(drafts), [len(draft.demonstrations) + 1 for draft in drafts]
    trials = {index: len(draft.demonstrations) for index, draft in enumerate(drafts)}
    while trials:
        texts = [drafts[i].prompt(keep(drafts[i], shots)).prefix + tails[i] for i, shots in trials.items()]
        for (i, shots), spare in zip(trials.items(), model.spare_tokens(texts), strict=True):
            (fits if spare >= reserve else too_many)[i] = shots
        trials = {i: (fits[i] + too_many[i]) // 2 for i in trials if too_many[i] - fits[i] > 1}
    return [
        Fitted(draft.prompt(slice(max(shots, 0))), max(shots, 0), shots < 0)
        if drop
        else Fitted(draft.prompt(), max(shots, 0), shots < len(draft.demonstrations))
        for draft, shots in zip(drafts, fits, strict=True)
    ]


def _longest_tails(model: LanguageModel, drafts: Sequence[Draft]) -> list[str]:
    """Each item's question with the choice that takes the most tokens."""
    options = [
        ["".join(pair) for pair in draft.form.method.pairs(Prompt("", draft.item))] for draft in drafts
    ]
    contested = [text for texts in options if len(texts) > 1 for text in texts]
    spare = dict(zip(contested, model.spare_tokens(contested) if contested else [], strict=True))
    return [min(texts, key=lambda text: spare.get(text, 0)) for texts in options]
