"""Which tokens of a batch are predicted, and what is shown in their place. Nothing here loops over rows."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from lmscale.data.boundaries import Boundaries, before
from lmscale.data.store import CONTINUES, INSIDE
from lmscale.objectives.cross_entropy import IGNORED
from lmscale.objectives.masking_settings import MaskingSettings, Unit

# (what for, how many) to that many uniform numbers for each row, which depend on no other row.
Draw = Callable[[str, int], Float[np.ndarray, "rows count"]]

_NEVER = 2**62


class Masked(NamedTuple):
    shown: Int[np.ndarray, "rows length"]
    places: Int[np.ndarray, "rows chosen"]  # rising; those left over are 0
    targets: Int[np.ndarray, "rows chosen"]  # IGNORED for those left over
    span_firsts: Int[np.ndarray, "rows chosen"]  # the first and last place of the run of chosen ones
    span_lasts: Int[np.ndarray, "rows chosen"]


def run_length_odds(settings: MaskingSettings, unit: Unit) -> np.ndarray:
    """The chance of one word, two words and so on."""
    odds: np.ndarray
    if unit == "ngram":
        odds = 1 / np.arange(1, settings.longest_ngram + 1)
    else:
        odds = (1 - settings.span_stop) ** np.arange(settings.longest_span)
    return odds / odds.sum()


@dataclass(frozen=True, eq=False)
class Masker:
    settings: MaskingSettings
    boundaries: Boundaries
    mask_id: int
    vocab_size: int

    def __call__(
        self, ids: Int[np.ndarray, "rows length"], unit: Unit, draw: Draw, flags: np.ndarray | None = None
    ) -> Masked:
        """Padding is -1. `flags` is the token store's column of units, for phrases and entities."""
        chosen = self.choose(ids, unit, draw, flags)
        slots = np.arange(math.ceil(self.settings.rate * ids.shape[1]))
        used = slots < chosen.sum(1, keepdims=True)
        places = np.zeros(used.shape, np.int32)
        places[used] = np.nonzero(chosen)[1]
        targets = np.where(used, np.take_along_axis(ids, places, 1), IGNORED).astype(np.int32)

        opens = np.diff(places, prepend=-2) != 1
        first = np.maximum.accumulate(np.where(opens, slots, 0), axis=1)
        last = np.minimum.accumulate(np.where(np.roll(opens, -1, 1), slots, len(slots))[:, ::-1], 1)[:, ::-1]
        fate = draw("fate", len(slots))
        if unit == "span":
            fate = np.take_along_axis(fate, first, 1)
        random = self._text_ids[(draw("random", len(slots)) * len(self._text_ids)).astype(int)]
        changed = np.where(fate < self.settings.mask_share + self.settings.random_share, random, targets)
        shown = ids.astype(np.int32)
        shown[chosen] = np.where(fate < self.settings.mask_share, self.mask_id, changed)[used]
        return Masked(shown, places, targets, *(np.take_along_axis(places, end, 1) for end in (first, last)))

    def choose(
        self, ids: np.ndarray, unit: Unit, draw: Draw, flags: np.ndarray | None = None
    ) -> Bool[np.ndarray, "rows length"]:
        """Whole units in a random order, passing over those that no longer fit the row's share."""
        text, length = self.boundaries.is_text(ids), ids.shape[1]
        # Rounding at random gives short rows their share too.
        budgets = (self.settings.rate * text.sum(1, keepdims=True) + draw("budget", 1)).astype(int)
        starts = np.ones_like(text) if unit == "token" else self.boundaries.word_starts(ids)
        keys = draw("order", length)
        if unit in ("ngram", "span"):
            keys = np.take_along_axis(keys, _runs(starts, run_length_odds(self.settings, unit), draw), 1)
        elif unit in INSIDE:
            assert flags is not None
            starts &= ~((flags & CONTINUES[unit] > 0) & text & before(text))
            keys += (flags & INSIDE[unit] == 0) | (draw("priority", length) >= self.settings.priority)
        return _fill(starts, text, keys, budgets)

    @cached_property
    def _text_ids(self) -> np.ndarray:
        return np.flatnonzero(self.boundaries.is_text(np.arange(self.vocab_size)))


def _runs(word_starts: np.ndarray, odds: np.ndarray, draw: Draw) -> Int[np.ndarray, "rows length"]:
    """Cuts each row into runs of a random number of words, and gives every token its run's number."""
    rows, length = word_starts.shape
    uniform = draw("lengths", length)
    sizes = np.ones(uniform.shape, np.int16)
    for step in odds.cumsum()[:-1]:
        sizes += uniform >= step
    opens = np.zeros((rows, length + 1), bool)
    np.put_along_axis(opens, np.minimum(sizes.cumsum(1), length), True, 1)
    return np.take_along_axis(opens.cumsum(1), word_starts.cumsum(1) - 1, 1)


def _fill(starts: np.ndarray, text: np.ndarray, keys: np.ndarray, budgets: np.ndarray) -> np.ndarray:
    """Takes the units with the lowest keys, from left to right among equal ones."""
    length = starts.shape[1]
    firsts = np.flatnonzero(starts)
    sizes = np.zeros(starts.shape, np.int32)
    sizes.flat[firsts] = spans = np.diff(firsts, append=starts.size)
    sizes *= text
    # Sorting one integer for key and place is several times faster than a stable argsort.
    bits = length.bit_length()
    ranks = np.where(sizes > 0, (keys * 2**32).astype(np.int64) << bits, _NEVER) | np.arange(length)
    order = np.sort(ranks, axis=1) & (2**bits - 1)
    queue = np.take_along_axis(sizes, order, 1)
    taken, left, open_rows = np.zeros_like(text), budgets.copy(), np.arange(len(text))
    while len(open_rows):
        fitting = np.where(taken[open_rows] | (queue[open_rows] > left[open_rows]), 0, queue[open_rows])
        more = (fitting > 0) & (fitting.cumsum(1, dtype=np.int32) <= left[open_rows])
        taken[open_rows] |= more
        left[open_rows] -= (fitting * more).sum(1, keepdims=True)
        open_rows = open_rows[more.any(1) & (left[open_rows, 0] > 0)]
    chosen = np.zeros_like(text)
    np.put_along_axis(chosen, order, taken, 1)
    return np.repeat(chosen.ravel()[firsts], spans).reshape(starts.shape)
