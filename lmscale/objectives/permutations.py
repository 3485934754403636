"""XLNet's rows: a pair of texts, the tokens to predict, and the order in which they are revealed."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Int

from lmscale.data.corpus import PADDING
from lmscale.data.order import uniform
from lmscale.data.tokenizer import Tokenizer
from lmscale.errors import UserError
from lmscale.objectives.base import Batch
from lmscale.objectives.permutation_settings import PermutationSettings

MARKERS = 3  # a pair is A [SEP] B [SEP] [CLS]
_PAIR, _SPAN_SIZES, _SPAN_STARTS, _CHOICE, _ORDER = range(5)  # streams of random numbers


def remembered_part(length: int, pairs: bool) -> int:
    """Tokens at a row's start that enter the memory. A pair's second text may be anything, so it must not."""
    return length // 2 if pairs else length


@dataclass(frozen=True)
class Permutations:
    """Rows of one length. A token sees those whose "ranks" are no higher, and a target's query only lower ones.

    All that is not predicted has the lowest rank, and the targets follow in random order. The part of a row that
    will be remembered ranks wholly before the rest, or its memory would give the next row's targets away.
    """

    settings: PermutationSettings
    tokenizer: Tokenizer
    length: int
    pairs: bool
    remembers: bool
    isolate_documents: bool

    def __post_init__(self) -> None:
        if self.length < (least := max(self.settings.one_in, 4 * MARKERS)):
            raise UserError(
                f"objective.name=permuted needs rows of at least {least} tokens, not {self.length}."
            )

    @property
    def window(self) -> int:
        """Tokens of text in a row."""
        return self.length - MARKERS * self.pairs

    @property
    def stride(self) -> int:
        """By which the next row advances."""
        return remembered_part(self.length, self.pairs) if self.remembers else self.window

    def batch(
        self, seed: int, numbers: np.ndarray, text: Int[np.ndarray, "rows window"], other: np.ndarray
    ) -> Batch:
        """Half of the pairs take their second text from `other`."""
        place = np.arange(self.length)
        tokens, is_text, batch = text, text != PADDING, {}
        if self.pairs:
            tokens, batch["types"], is_text = self._paired(uniform(seed, _PAIR, numbers, 2), text, other)
        opens = is_text & (tokens == self.tokenizer.end_id)
        # Separators and a row's first token are never predicted, so every query has something to see.
        places, scored = self._targets(seed, numbers, is_text & ~opens & (place > 0))
        ranks = np.zeros(tokens.shape, np.int32)
        order = np.argsort(uniform(seed, _ORDER, numbers, places.shape[1]), axis=1) + 1
        np.put_along_axis(ranks, places, order * scored, axis=1)
        ranks += self.length * (self.remembers & (place >= self.stride))
        return batch | {
            "tokens": np.maximum(tokens, 0),
            "segments": (opens & self.isolate_documents).cumsum(1, dtype=np.int32),
            "ranks": np.where(tokens == PADDING, 2 * self.length, ranks),
            "places": places.astype(np.int32),
            "targets": np.where(scored, np.take_along_axis(tokens, places, axis=1), PADDING),
        }

    def _paired(self, draws: np.ndarray, text: np.ndarray, other: np.ndarray) -> tuple[np.ndarray, ...]:
        place, least = np.arange(self.length), self.stride * self.remembers + 1
        cut = least + (draws[:, :1] * (self.window - least)).astype(int)
        second = np.where((draws[:, 1:] < 0.5) & (text != PADDING), other, text)
        tokens = np.where(place < cut, np.pad(text, ((0, 0), (0, 3))), np.pad(second, ((0, 0), (1, 2))))
        is_marker, is_last = (place == cut) | (place >= self.length - 2), place == self.length - 1
        sep, cls = (self.tokenizer.specials.get(name, self.tokenizer.end_id) for name in ("sep", "cls"))
        types = (place > cut).astype(np.int32) + is_last
        marked = np.where(is_marker, np.where(is_last, cls, sep), tokens).astype(np.int32)  # type: ignore[arg-type]
        return marked, types, ~is_marker & (tokens != PADDING)

    @cached_property
    def _size_bounds(self) -> np.ndarray:
        odds = np.cumsum(1 / np.arange(1, self.settings.longest_span + 1))
        return odds[:-1] / odds[-1]

    def _targets(
        self, seed: int, numbers: np.ndarray, eligible: Bool[np.ndarray, "rows length"]
    ) -> tuple[Int[np.ndarray, "rows targets"], Bool[np.ndarray, "rows targets"]]:
        """A span of n lies anywhere in its own n × `one_in` tokens. Single tokens make up any shortfall."""
        one_in = self.settings.one_in
        count = self.length // one_in
        sizes = np.searchsorted(self._size_bounds, uniform(seed, _SPAN_SIZES, numbers, count)) + 1
        offsets = (uniform(seed, _SPAN_STARTS, numbers, count) * (sizes * (one_in - 1) + 1)).astype(int)
        starts = (sizes.cumsum(1) - sizes) * one_in + offsets
        edges = np.zeros((len(numbers), self.length + 1), int)
        for step, at in ((1, starts), (-1, starts + sizes)):
            np.add.at(edges, (np.arange(len(numbers))[:, None], np.minimum(at, self.length)), step)
        priority = uniform(seed, _CHOICE, numbers, self.length) + edges.cumsum(1)[:, :-1] + 2 * eligible
        places = np.argsort(-priority, axis=1)[:, :count]
        # A row that is partly padding has fewer targets.
        return places, np.arange(count) < np.ceil(eligible.sum(1, keepdims=True) / one_in)
