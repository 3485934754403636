"""Batches of whole examples, packed into rows of one shape for the whole run."""

import itertools
import math
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from lmscale.data.corpus import PADDING
from lmscale.data.order import shuffled

Text = Mapping[str, np.ndarray]  # "tokens", and anything else that has a value for each token
Rows = dict[str, Any]

SAMPLED_STEPS = 32  # the fullest, on which the numbers of rows are compared


class Example(NamedTuple):
    texts: Sequence[Text]  # several for a choice or a preference: they share a row, and each sees only itself
    values: Mapping[str, Any] = MappingProxyType({})  # numbers or arrays, of one shape in all examples
    sources: Sequence[Text] = ()  # what an encoder reads for each of the texts


class Packing:
    """Step n, from 1, holds `batch_size` examples in the rows numbered from (n - 1) × `rows_per_step`.

    Rows are a multiple of `shards` and their length one of `unit`. `width` is the model's: the wider it is, the
    less the attention of a long row adds to its cost.
    """

    def __init__(
        self,
        examples: Sequence[Example],
        batch_size: int,
        steps: int | None = None,
        seed: int = 0,
        *,
        shards: int = 1,
        unit: int = 8,
        width: int = 768,
    ) -> None:
        """Without `steps`, each example comes once."""
        self.examples = examples
        self.steps = steps or math.ceil(len(examples) / batch_size)
        sizes = np.array([[_tokens(example.texts), _tokens(example.sources)] for example in examples])
        self.members = deal(sizes.sum(1), batch_size, self.steps, seed)
        real = self.members != PADDING
        dealt = sizes[self.members] * real[..., None]
        self._tokens_after = np.cumsum([0, *dealt.sum((1, 2))])
        self._examples_after = np.cumsum([0, *real.sum(1)])

        sample = dealt[np.argsort(-dealt.sum((1, 2)), kind="stable")[:SAMPLED_STEPS]]

        def cost(rows: int) -> float:
            return sum(rows * n * (1 + n / (3 * width)) for n in _spread(sample, rows, unit)[1])

        # Counts that divide well, since a step may have to be cut into equal passes.
        counts = sorted(shards * odd * 2**power for odd in (1, 3) for power in range(batch_size.bit_length()))
        self.rows_per_step = min((n for n in counts if n < batch_size + shards), key=cost)
        places, (self.length, self.source_length) = _spread(dealt, self.rows_per_step, unit)
        self._places = np.where(real, places, PADDING)
        numbers = np.arange(self.steps)[:, None] * self.rows_per_step + places
        self.slots = int(np.bincount(numbers[real]).max())  # most examples in a row
        self.parts = max(len(example.texts) for example in examples)  # most texts in an example

    @property
    def most_segments(self) -> int:
        return self.slots * self.parts + 1

    def tokens_after(self, step: int) -> int:
        """Without padding."""
        return int(self._tokens_after[step])

    def epochs_after(self, step: int) -> float:
        return int(self._examples_after[step]) / len(self.examples)

    def rows(self, numbers: np.ndarray | None = None) -> Rows:
        """Those rows, or all, as `transformer.encode` takes them. One that is numbered PADDING is empty.

        Besides the texts' columns there are "positions" and "segments", and the same for the sources under
        "source". Padding has segment 0, "targets" of -1 and 0 elsewhere. "example" (its index) and the values
        are (rows, slots); "first" and "last", the places of each text's ends, are (rows, slots, parts). Those
        three are PADDING where a slot or part is empty.
        """
        numbers = np.arange(self.steps * self.rows_per_step) if numbers is None else numbers
        chosen = np.full((len(numbers), self.slots), PADDING, np.int32)
        for slots, number in zip(chosen, numbers, strict=True):
            if number != PADDING:
                step, row = divmod(number, self.rows_per_step)
                members = self.members[step, self._places[step] == row]
                slots[: len(members)] = members
        rows = self._laid_out(chosen, "texts", self.length) | {"example": chosen}
        for name, value in self.examples[0].values.items():
            rows[name] = np.zeros((*chosen.shape, *np.shape(value)), _narrow(value))
            for place in zip(*np.nonzero(chosen != PADDING), strict=True):
                rows[name][place] = self.examples[chosen[place]].values[name]
        if self.source_length:
            rows["source"] = self._laid_out(chosen, "sources", self.source_length)
        return rows

    def _laid_out(self, chosen: np.ndarray, side: str, length: int) -> Rows:
        shape = len(chosen), length
        rows: Rows = {
            name: np.full(shape, PADDING if name == "targets" else 0, _narrow(column))
            for name, column in getattr(self.examples[0], side)[0].items()
        }
        rows |= {name: np.zeros(shape, np.int32) for name in ("positions", "segments")}
        rows |= {name: np.full((*chosen.shape, self.parts), PADDING, np.int32) for name in ("first", "last")}
        for row, members in enumerate(chosen):
            start, segments = 0, itertools.count(1)
            for slot, member in enumerate(members[members != PADDING]):
                for part, text in enumerate(getattr(self.examples[member], side)):
                    stop = start + len(text["tokens"])
                    own = {"positions": np.arange(stop - start), "segments": next(segments), **text}
                    for name, column in own.items():
                        rows[name][row, start:stop] = column
                    rows["first"][row, slot, part], rows["last"][row, slot, part] = start, stop - 1
                    start = stop
        return rows


def length_unit(platform: str, elsewhere: int = 8) -> int:
    """What a row's length should be a multiple of. The TPU's flash kernel takes no other."""
    return 128 if platform == "tpu" else elsewhere


def deal(sizes: np.ndarray, batch_size: int, steps: int, seed: int) -> Int[np.ndarray, "steps batch_size"]:
    """Each step's examples, longest first. An epoch has each once, and is filled up with PADDING.

    The examples are cut by size into `batch_size` strata, and every step draws one at random from each. So all
    steps have nearly the same number of tokens, and every example is as likely in one step as in another.
    """
    count, per_epoch = len(sizes), math.ceil(len(sizes) / batch_size)
    places, epochs = per_epoch * batch_size, []
    for epoch in range(math.ceil(steps / per_epoch)):
        order = shuffled(epoch * count + np.arange(count), count, seed, 0)
        order = order[np.argsort(-sizes[order], kind="stable")]
        strata = np.pad(order, (0, places - count), constant_values=PADDING).reshape(batch_size, -1)
        draws = shuffled(epoch * places + np.arange(places), per_epoch, seed, 1).reshape(batch_size, -1)
        epochs.append(np.take_along_axis(strata, draws, axis=1).T)
    return np.concatenate(epochs)[:steps]


def by_example(rows: Rows, values: np.ndarray) -> np.ndarray:
    """Values for each slot of all the rows of one epoch, in the examples' order."""
    real = rows["example"] != PADDING
    return values[real][np.argsort(rows["example"][real])]


def by_token(rows: Rows, values: np.ndarray) -> list[np.ndarray]:
    """The same for values that belong to tokens."""
    numbers = np.indices(rows["example"].shape)[0]
    spans = by_example(rows, np.stack([numbers, rows["first"][..., 0], rows["last"].max(-1)], axis=-1))
    return [values[row, first : last + 1] for row, first, last in spans]


def _spread(
    dealt: Int[np.ndarray, "steps batch_size 2"], rows: int, unit: int
) -> tuple[Int[np.ndarray, "steps batch_size"], list[int]]:
    """Each example's row, and the lengths that rows then need for texts and for sources."""
    steps, sizes = np.arange(len(dealt)), dealt.sum(-1)
    loads, places = np.zeros((len(dealt), rows), np.int64), np.empty(sizes.shape, np.int64)
    for index in range(sizes.shape[1]):
        places[:, index] = loads.argmin(1)
        loads[steps, places[:, index]] += sizes[:, index]
    goal = max(sizes.sum(1).max() / rows, sizes.max())
    for step in steps:
        while loads[step].max() > math.ceil(goal / unit) * unit:
            if not _relieve(sizes[step], places[step], loads[step]):
                goal = loads[step].max()
    sides = np.zeros((len(dealt), rows, 2), np.int64)
    np.add.at(sides, (steps[:, None], places), dealt)
    return places, [math.ceil(most / unit) * unit for most in sides.max((0, 1))]


def _relieve(sizes: np.ndarray, places: np.ndarray, loads: np.ndarray) -> bool:
    """Makes the swap of two examples that helps the fullest row most, if any does."""
    fullest = loads.argmax()
    own = np.flatnonzero(places == fullest)
    moved = sizes[own, None] - sizes
    after = np.maximum(loads[fullest] - moved, loads[places] + moved)
    index, other = np.unravel_index(after.argmin(), after.shape)
    if after[index, other] >= loads[fullest]:
        return False
    loads[[fullest, places[other]]] += -moved[index, other], moved[index, other]
    places[[own[index], other]] = places[other], fullest
    return True


def _tokens(texts: Sequence[Text]) -> int:
    return sum(len(text["tokens"]) for text in texts)


def _narrow(value: Any) -> type:
    return np.float32 if np.asarray(value).dtype.kind == "f" else np.int32
