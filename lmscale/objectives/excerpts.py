"""Which stretches of a stream fill an encoder's rows: running text, single documents, or pairs of sentences."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Int

from lmscale.data.boundaries import Boundaries
from lmscale.data.store import Stream
from lmscale.objectives.cross_entropy import IGNORED
from lmscale.objectives.masking import Draw

SHORTEST_PAIR = 8  # tokens of text; with fewer, an excerpt is a single text
_REACH = 48  # how far from a place the nearest sentence's start is looked for
_TRIES = 4  # to find another document that is long enough

Numbers = Int[np.ndarray, " excerpts"]


class Excerpts(NamedTuple):
    """Each becomes `[CLS] first [SEP] second [SEP]`, or `[CLS] first [SEP]` if the second is empty."""

    row: Numbers
    slot: Numbers  # how many come before it in its row
    offset: Numbers  # where in the row it starts
    first: Numbers  # a place in the stream
    first_size: Numbers
    second: Numbers
    second_size: Numbers
    label: Numbers  # 0 if the second follows the first, 1 if it does not, or IGNORED

    def sizes(self, gap: int) -> Numbers:
        """In the row, with `gap` separators between the two texts."""
        return 2 + self.first_size + np.where(self.second_size > 0, gap + self.second_size, 0)


def most_in_a_row(length: int) -> int:
    return max(1, length // SHORTEST_PAIR)


def running_text(starts: np.ndarray, stops: np.ndarray, length: int) -> Excerpts:
    """One text a row, which runs on across documents."""
    zeros, sizes = np.zeros_like(starts), np.minimum(length - 2, stops - starts)
    return Excerpts(np.arange(len(starts)), zeros, zeros, starts, sizes, zeros, zeros, zeros + IGNORED)


def has_other_documents(stream: Stream) -> bool:
    return stream.origins is not None and len(stream.origins) > 2


@dataclass(frozen=True, eq=False)
class Packer:
    """Fills each row with excerpts of one document each, as they follow one another in the stream."""

    stream: Stream
    boundaries: Boundaries
    pairs: Literal["none", "next", "order"]
    gap: int

    def __call__(self, starts: np.ndarray, stops: np.ndarray, length: int, draw: Draw) -> Excerpts:
        """A row reads no further than its stop. Places past the stream's end go round to its start."""
        slots, total = most_in_a_row(length), len(self.stream.tokens)
        chances = draw("pairs", slots * (2 + _TRIES)).reshape(len(starts), slots, -1)
        row, cursor, offset = np.arange(len(starts)), starts, np.zeros_like(starts)
        parts = []
        for slot in range(slots):
            begin, end = self._document(cursor % total)
            place = np.maximum(cursor % total, begin)
            cursor = cursor + place - cursor % total
            room = np.maximum(np.minimum(length - offset - 2 - self.gap, stops[row] - cursor), 0)
            paired = (np.minimum(end - place, room) >= SHORTEST_PAIR) & (self.pairs != "none")
            room = np.where(paired, room, np.clip(stops[row] - cursor, 0, length - offset - 2))
            size, zeros = np.minimum(end - place, room), np.zeros_like(row)
            part = np.stack([row, zeros + slot, offset, place, size, zeros, zeros, zeros + IGNORED])
            if paired.any():
                part[3:, paired] = self._pair(
                    *(x[paired] for x in (place, size, room, begin, end, chances[row, slot]))
                )
            parts.append(part[:, size > 0])
            cursor, offset = cursor + size, offset + Excerpts(*part).sizes(self.gap) * (size > 0)
            unfilled = (offset < length - 2) & (cursor < stops[row])
            row, cursor, offset = row[unfilled], cursor[unfilled], offset[unfilled]
            if not len(row):
                break
        return Excerpts(*np.concatenate(parts, axis=1))

    def _pair(
        self, place: Numbers, size: Numbers, room: Numbers, begin: Numbers, end: Numbers, chances: np.ndarray
    ) -> list[Numbers]:
        """Cuts each excerpt where a sentence starts, or failing that a word. Half of the pairs are made false."""
        around = place[:, None] + np.arange(-_REACH, size.max() + _REACH)
        inside = (around > place[:, None]) & (around < (place + size)[:, None])
        cuts, by_sentence = self._cuts(around, begin, end, inside)
        count = (cuts & inside).cumsum(1, dtype=np.int32)
        first_size = (count > chances[:, :1] * count[:, -1:]).argmax(1) - _REACH
        second, second_size, false = place + first_size, size - first_size, chances[:, 1] < 0.5
        true_pair = [place, first_size, second, second_size]
        if self.pairs == "order":
            # Whichever text comes first loses its start, and the other its end, or the cuts would give it away.
            cuts |= (around == begin[:, None]) | (around == end[:, None])
            earlier, later = cuts & (around <= place[:, None]), cuts & (around >= (place + size)[:, None])
            later &= around < (place + size + _REACH)[:, None]
            opening, closing = _nearest(around, earlier, place), _nearest(around, later, place + size)
            false_pair = [closing - second_size, second_size, opening, first_size]
        elif has_other_documents(self.stream):
            other = self._elsewhere(
                place, second_size, room - first_size, place + size == end, by_sentence, chances[:, 2:]
            )
            false_pair = [place, first_size, *other]
        else:
            return [*true_pair, np.full_like(place, IGNORED)]
        pair = np.where(false, false_pair, true_pair)
        return [*pair, np.where(pair[3] > 0, false, IGNORED)]

    def _elsewhere(
        self,
        place: Numbers,
        size: Numbers,
        room: Numbers,
        closes: np.ndarray,
        by_sentence: np.ndarray,
        chances: np.ndarray,
    ) -> tuple[Numbers, Numbers]:
        """Text of another document that is cut as the true continuation is, so that only its words tell."""
        origins = self.stream.origins
        assert origins is not None
        own = np.searchsorted(origins, place, side="right")[:, None]
        low, skipped = origins[own - 1], origins[own] - origins[own - 1]
        tried = (chances * (origins[-1] - skipped)).astype(np.int64)
        tried += (tried >= low) * skipped
        begin, end = self._document(tried)
        best = np.minimum(end - begin, size[:, None] + 1).argmax(1)
        tried, begin, end = (x[np.arange(len(x)), best] for x in (tried, begin, end))
        wanted = np.maximum(np.where(closes, end - size, np.minimum(tried, end - size)), begin)
        around = wanted[:, None] + np.arange(-_REACH, _REACH)
        inside = (around > np.maximum(begin, around[:, 0])[:, None]) & (around < end[:, None])
        start = _nearest(around, self._cuts(around, begin, end, inside, by_sentence)[0] & inside, wanted)
        return start, np.minimum(end - start, np.where(closes, room, size))

    def _document(self, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where the text of each place's document begins and ends."""
        index = self.stream.document_at(places)
        return self.stream.offsets[index] + 1, self.stream.offsets[index + 1]

    def _cuts(
        self,
        places: np.ndarray,
        begin: Numbers,
        end: Numbers,
        inside: np.ndarray,
        by_sentence: np.ndarray | bool = True,
    ) -> tuple[np.ndarray, np.ndarray]:
        """The starts of sentences, or of words or tokens where none lies `inside`; and whether it is sentences."""
        within = (places >= begin[:, None]) & (places < end[:, None])
        ids = np.where(within, self.stream.tokens.take(places, mode="clip").astype(np.intp), -1)
        cuts = self.boundaries.sentence_starts(ids)
        found = (cuts & inside).any(1) & by_sentence
        words = self.boundaries.word_starts(ids[~found])
        cuts[~found] = words | ~(words & inside[~found]).any(1, keepdims=True)
        cuts[:, 0] = False  # where the view begins
        return cuts & within, found


def _nearest(places: np.ndarray, allowed: np.ndarray, to: Numbers) -> Numbers:
    """The allowed place nearest to each of `to`, or that one itself if none is allowed."""
    distances = np.where(allowed, np.abs(places - to[:, None]), places.shape[1])
    return np.where(allowed.any(1), places[:, 0] + distances.argmin(1), to)
