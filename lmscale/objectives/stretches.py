"""Rows that continue one another, so that what a model remembers of one is what came before the next."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Int

from lmscale.data import order
from lmscale.data.corpus import PADDING, Corpus
from lmscale.data.store import Stream
from lmscale.objectives.base import Batch

# A stretch's first row has nothing to remember. Longer stretches have fewer such rows, but mix the text less.
MOST_ROWS = 32
FEWEST_HELD_OUT = 16  # stretches, where the text allows: a standard error is taken over them


@dataclass(frozen=True)
class Stretches:
    """Row n lies in lane n mod `lanes`, and starts `stride` tokens after the lane's row before it.

    Each lane reads one stretch of text to its end and then draws another, as rows are otherwise drawn.
    """

    corpus: Corpus
    lanes: int | None  # None where nothing is remembered, which makes each row a stretch
    stride: int
    window: int  # tokens in a row

    def train(self, seed: int, numbers: np.ndarray) -> tuple[Int[np.ndarray, "rows window"], Batch]:
        """The rows, and what a memory needs to know of them: their "lane", "place" and "next_place"."""
        streams, lanes = self.corpus.train, self.lanes or 1
        windows = np.array([(len(stream.tokens) - self.window) // self.stride + 1 for stream in streams])
        rows_each = self._rows_each(int(windows.sum()) // lanes)
        turn, lane = np.divmod(np.maximum(numbers, 0), lanes)
        weights = tuple(source.weight for source in self.corpus.sources)
        which, draws = order.mixed(turn // rows_each * lanes + lane, weights, seed)
        for index in np.unique(which).tolist():
            stretches = -(-int(windows[index]) // rows_each)
            draws[which == index] = order.shuffled(draws[which == index], stretches, seed, index)
        # A source's last stretch is filled up from its start.
        starts = (draws * rows_each + turn % rows_each) % windows[which] * self.stride
        rows = self._read(streams, which, starts)
        rows[numbers == PADDING] = PADDING
        place, next_place = (
            ((start * len(streams) + which) % 2**31).astype(np.int32)
            for start in (starts, starts + self.stride)
        )
        lane = np.where(numbers == PADDING, lanes, lane).astype(np.int32)
        return rows, {"lane": lane, "place": place, "next_place": next_place} if self.lanes else {}

    def held_out(self, most_tokens: int) -> Int[np.ndarray, "stretches rows window"]:
        """`most_tokens` bounds the text that the rows advance over."""
        rows = min(most_tokens, self.corpus.validation_tokens) // self.stride
        rows_each = self._rows_each(rows // FEWEST_HELD_OUT)
        which, starts = self.corpus.validation_places(rows_each * self.stride, most_tokens)
        starts = starts[:, None] + self.stride * np.arange(rows_each)
        return self._read(self.corpus.validation, which.repeat(rows_each), starts.ravel()).reshape(
            *starts.shape, -1
        )

    def _rows_each(self, available: int) -> int:
        return min(max(available, 2), MOST_ROWS) if self.lanes else 1

    def _read(self, streams: Sequence[Stream], which: np.ndarray, starts: np.ndarray) -> np.ndarray:
        rows = np.full((len(which), self.window), PADDING, np.int32)
        for row, index, start in zip(rows, which, starts, strict=True):
            tokens = streams[index].tokens[start : start + self.window]
            row[: len(tokens)] = tokens
        return rows
