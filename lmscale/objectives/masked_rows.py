"""A corpus as masked rows. Each row follows from the seed and its own number.

tokens, types   what the encoder reads; with positions and segments where a row holds several excerpts
places          where the chosen tokens lie, and targets, what they were (IGNORED for places left over)
text            the places that hold text, not special tokens or padding
span_firsts     the ends of each chosen token's span, with span_lasts, for the span-boundary objective
pair_places     where each pair's [CLS] lies, and pair_labels, whether the pair is false
"""

import logging
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import cast

import numpy as np

from lmscale.data import order
from lmscale.data.corpus import PADDING, Corpus
from lmscale.data.settings import UNIT_SETTINGS
from lmscale.data.store import Stream
from lmscale.data.tokenizer import HubTokenizer
from lmscale.errors import UserError
from lmscale.objectives import excerpts
from lmscale.objectives.cross_entropy import IGNORED
from lmscale.objectives.masking import Draw, Masker
from lmscale.objectives.masking_settings import MaskingSettings, Unit

logger = logging.getLogger(__name__)

SHORTEST_ROW = 16
HELD_OUT_SEED = -1  # no run has it

Rows = dict[str, np.ndarray]


@dataclass(frozen=True, eq=False)
class MaskedRows:
    """Making one refuses a corpus that does not suit the settings."""

    corpus: Corpus
    settings: MaskingSettings
    isolate_documents: bool = False

    def __post_init__(self) -> None:
        for name in ("mask", "cls", "sep", "pad"):
            self.corpus.tokenizer.special(name)
        for unit, setting in UNIT_SETTINGS.items():
            if unit in self.settings.units and unit not in self.corpus.train[0].unit_counts:
                raise UserError(f"Masking by {unit} needs {setting}, which says how to find them.")
        if self.settings.pairs != "next":
            return
        for source, stream in zip(self.corpus.sources, self.corpus.train, strict=True):
            if stream.origins is None:
                raise UserError("The cached tokens predate sentence pairs. Delete corpora/ in the cache.")
            if not excerpts.has_other_documents(stream):
                raise UserError(
                    f"Next-sentence prediction takes false pairs from another document, but {source.name!r} has "
                    "one to train on. Set data.documents=paragraph or line, or objective.masking.pairs=order or none."
                )
        if not any(map(excerpts.has_other_documents, self.corpus.validation)):
            logger.warning(
                "One document is held out, so pairs are not validated. Raise data.validation_share."
            )

    @property
    def packed(self) -> bool:
        """Whether a row may hold several excerpts."""
        return self.isolate_documents or self.settings.pairs != "none"

    def train(self, seed: int, numbers: np.ndarray, length: int, progress: float = 1.0) -> Rows:
        """Rows numbered PADDING are empty. `progress`, the share of the run that is done, picks the stage."""
        which, starts = self.corpus.train_places(
            seed, self._stride(length), np.maximum(numbers, 0), shift=True
        )
        which = np.where(numbers == PADDING, PADDING, which)
        unit = self.settings.unit_at(progress)
        rows = self._rows(self.corpus.train, which, starts, starts + 2**40, length, unit, seed, numbers)
        if not self.packed:  # and never padded, so attention needs no segments
            del rows["segments"], rows["positions"]
        return rows

    def held_out(self, length: int, most_tokens: int) -> Rows:
        """The same for every seed, masked as in the last stage."""
        streams, stride = self.corpus.validation, self._stride(length)
        which, starts = self.corpus.validation_places(stride, most_tokens)
        stops = np.minimum(starts + 1 + stride, np.array([len(stream.tokens) for stream in streams])[which])
        numbers, unit = np.arange(len(which)), self.settings.units[-1]
        rows = self._rows(streams, which, starts + 1, stops, length, unit, HELD_OUT_SEED, numbers)
        if "pair_labels" in rows and (rows["pair_labels"] == IGNORED).all():
            del rows["pair_labels"], rows["pair_places"]
        return rows

    def _stride(self, length: int) -> int:
        if length < SHORTEST_ROW or self.settings.rate * length < 1:
            raise UserError(
                f"Rows of {length} tokens are too short to mask: they need {SHORTEST_ROW}, and one to choose. "
                "Raise train.length and train.short_length, or objective.masking.rate."
            )
        return length - 2 - self._template[0] * (self.settings.pairs != "none")

    def _rows(
        self,
        streams: Sequence[Stream],
        which: np.ndarray,
        starts: np.ndarray,
        stops: np.ndarray,
        length: int,
        unit: Unit,
        seed: int,
        numbers: np.ndarray,
    ) -> Rows:
        shape, pairs = (len(which), length), (len(which), excerpts.most_in_a_row(length))
        rows = {name: np.zeros(shape, np.int32) for name in ("types", "positions", "segments")}
        rows |= {"tokens": np.full(shape, PADDING, np.intp), "flags": np.zeros(shape, np.uint8)}
        if self.settings.pairs != "none":
            rows |= {
                "pair_places": np.zeros(pairs, np.int32),
                "pair_labels": np.full(pairs, IGNORED, np.int32),
            }
        for index in np.unique(which[which != PADDING]).tolist():
            own, stream = np.flatnonzero(which == index), streams[index]
            if self.packed:
                packer = excerpts.Packer(
                    stream, self.corpus.boundaries, self.settings.pairs, self._template[0]
                )
                found = packer(starts[own], stops[own], length, draws_for(seed, numbers[own]))
            else:
                found = excerpts.running_text(starts[own], stops[own], length)
            self._write(rows, stream, found._replace(row=own[found.row]))

        ids = rows["tokens"]
        masked = self._masker(ids, unit, draws_for(seed, numbers), rows.pop("flags"))
        rows["tokens"] = np.where(ids == PADDING, self.corpus.tokenizer.special("pad"), masked.shown)
        rows |= {
            "places": masked.places,
            "targets": masked.targets,
            "text": self.corpus.boundaries.is_text(ids),
        }
        if self.settings.span_boundary:
            rows |= {"span_firsts": masked.span_firsts, "span_lasts": masked.span_lasts}
        return rows

    def _write(self, rows: Rows, stream: Stream, found: excerpts.Excerpts) -> None:
        (gap, second_type), special = self._template, self.corpus.tokenizer.special
        sizes, origins = found.sizes(gap), found.row * rows["tokens"].shape[1] + found.offset
        to_second = 1 + found.first_size + gap

        def fill(name: str, starts: np.ndarray, values: np.ndarray | int) -> None:
            rows[name].ravel()[starts] = values

        everywhere = _ranges(origins, sizes)
        fill("segments", everywhere, np.repeat(found.slot + 1, sizes))
        fill("positions", everywhere, everywhere - np.repeat(origins, sizes))
        fill("tokens", everywhere, special("sep"))
        fill("tokens", origins, special("cls"))
        fill("types", _ranges(origins + to_second, np.maximum(sizes - to_second, 0)), second_type)
        for offset, start, size in (
            (1, found.first, found.first_size),
            (to_second, found.second, found.second_size),
        ):
            here, there = _ranges(origins + offset, size), _ranges(start, size)
            fill("tokens", here, stream.tokens.take(there, mode="wrap"))
            if stream.units is not None:
                fill("flags", here, stream.units.take(there, mode="wrap"))
        if "pair_labels" in rows:
            rows["pair_places"][found.row, found.slot] = found.offset
            rows["pair_labels"][found.row, found.slot] = found.label

    @cached_property
    def _template(self) -> tuple[int, int]:
        """The separators between the texts of a pair, and the second's type: BERT's 1 and 1, RoBERTa's 2 and 0."""
        pair = cast(HubTokenizer, self.corpus.tokenizer).backend.encode("a", "a")
        return max(1, sum(pair.special_tokens_mask) - 2), pair.type_ids[-1]

    @cached_property
    def _masker(self) -> Masker:
        tokenizer = self.corpus.tokenizer
        return Masker(self.settings, self.corpus.boundaries, tokenizer.special("mask"), tokenizer.vocab_size)


def draws_for(seed: int, numbers: np.ndarray) -> Draw:
    return lambda purpose, count: order.uniform(seed, zlib.crc32(purpose.encode()), numbers, count)


def _ranges(starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """All those ranges, joined."""
    return np.arange(sizes.sum()) + np.repeat(starts - sizes.cumsum() + sizes, sizes)
