"""The special tokens that a model wants around one text or a pair."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from lmscale.data.tokenizer import HubTokenizer, Tokenizer
from lmscale.errors import UserError
from lmscale.finetuning.packing import Example, Text
from lmscale.models.settings import ModelSettings
from lmscale.objectives.cross_entropy import IGNORED

# GPT-1 adds three tokens to the vocabulary. Ordinary ones serve too, also where the embeddings are frozen.
START, DELIMITER, EXTRACT = "^", "$", "="


class Piece(NamedTuple):
    ids: Sequence[int] | None  # None is the place of a text
    type: int = 0


@dataclass(frozen=True)
class Template:
    model: ModelSettings
    tokenizer: Tokenizer
    length: int  # most tokens of a joined text
    predicts: bool = False  # texts also have their next tokens as "targets"
    as_imported: bool = False  # only what the tokenizer itself adds, which is what an imported head has seen

    def __post_init__(self) -> None:
        if self.length > self.model.context:
            raise UserError(
                f"train.length ({self.length}) cannot exceed model.context ({self.model.context})."
            )
        if self.room(2) < 4:
            raise UserError(f"train.length={self.length} leaves no room for text: raise it.")

    @cached_property
    def _forms(self) -> dict[int, list[Piece]]:
        """By the number of texts."""
        tokenizer, end = self.tokenizer, self.tokenizer.end_id
        if self.as_imported:
            return _own_forms(tokenizer) or {1: [Piece(None)], 2: [Piece(None), Piece(None, 1)]}
        if self.model.causal and not self.model.encoder_layers:
            start, between, after = tokenizer.encode([START, DELIMITER, EXTRACT])
            before = start if end is None else [end]
        elif own := _own_forms(tokenizer):
            return own
        elif end is None:
            raise UserError("An encoder needs a tokenizer with cls and sep tokens, or an end-of-text token.")
        else:
            before, between = [tokenizer.specials.get("cls", end)], [tokenizer.specials.get("sep", end)]
            after = between
        opening = [Piece(before), Piece(None)]
        return {1: [*opening, Piece(after)], 2: [*opening, Piece(between), Piece(None, 1), Piece(after, 1)]}

    @property
    def summary(self) -> str:
        """Which end of a text stands for all of it, as the packed rows name it."""
        ends_in_cls = (self._forms[1][-1].ids or [-1])[-1] == self.tokenizer.specials.get("cls")
        return "last" if self.model.causal or ends_in_cls else "first"

    def room(self, texts: int) -> int:
        return self.length - sum(len(piece.ids or ()) for piece in self._forms[texts])

    def fitted(self, parts: Sequence[np.ndarray]) -> tuple[list[np.ndarray], bool]:
        """The texts, and whether they had to be cut."""
        kept = share([len(part) for part in parts], self.room(len(parts)))
        return [part[:count] for part, count in zip(parts, kept, strict=True)], sum(kept) < sum(
            map(len, parts)
        )

    def joined(self, parts: Sequence[np.ndarray], **columns: Any) -> dict[str, np.ndarray]:
        """Each of `columns` has a value for every token of the last text, and becomes 0 elsewhere."""
        form, texts = self._forms[len(parts)], iter(parts)
        pieces = [next(texts) if piece.ids is None else np.array(piece.ids, np.int32) for piece in form]
        sizes = [len(piece) for piece in pieces]
        if not sum(sizes):
            raise UserError(
                "This model adds no tokens to a text, so it cannot read an empty one: leave that out."
            )
        types = np.repeat([piece.type for piece in form], sizes)
        if self.model.segment_types:
            types = np.minimum(types, self.model.segment_types - 1)
        text: dict[str, np.ndarray] = {
            "tokens": np.concatenate(pieces, dtype=np.int32),
            "types": types.astype(np.int8),
        }
        last = max(index for index, piece in enumerate(form) if piece.ids is None)
        around = sum(sizes[:last]), sum(sizes[last + 1 :])
        return text | {name: np.pad(np.asarray(column, np.int32), around) for name, column in columns.items()}

    def example(self, texts: Sequence[Text], **values: Any) -> Example:
        if self.model.encoder_layers:
            # As in BART: both halves read the text, the decoder one place behind.
            late = [
                {**text, "tokens": np.append(self.tokenizer.end_id or 0, text["tokens"][:-1])}
                for text in texts
            ]
            return Example(late, values, [{"tokens": text["tokens"]} for text in texts])
        if self.predicts:
            texts = [{**text, "targets": np.append(text["tokens"][1:], IGNORED)} for text in texts]
        return Example(texts, values)

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [ids.astype(np.int32) for ids in self.tokenizer.encode_documents(texts)]

    def encode_with_places(self, texts: Sequence[str]) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Each text's ids, and the characters at which every token starts and stops."""
        if isinstance(self.tokenizer, HubTokenizer):
            return [
                (ids, places[:, 0], places[:, 1]) for ids, places in self.tokenizer.encode_with_offsets(texts)
            ]
        found = []
        for text, ids in zip(texts, self.encode(texts), strict=True):
            # Our other tokenizers are lossless. In UTF-8 every byte but 10xxxxxx starts a character.
            characters = np.cumsum(np.frombuffer(text.encode(), np.uint8) >> 6 != 2)
            sizes = self.tokenizer.byte_lengths[ids]
            found.append((ids, characters[sizes.cumsum() - sizes] - 1, characters[sizes.cumsum() - 1]))
        return found


def share(sizes: Sequence[int], room: int) -> list[int]:
    """How many tokens each of one or two texts keeps: the longer gives way first."""
    if len(sizes) == 1:
        return [min(sizes[0], room)]
    first = min(sizes[0], max(room - sizes[1], room - room // 2))
    return [first, min(sizes[1], room - first)]


def _own_forms(tokenizer: Tokenizer) -> dict[int, list[Piece]] | None:
    if not isinstance(tokenizer, HubTokenizer):
        return None
    forms = {}
    for count in (1, 2):
        row = tokenizer.backend.encode("a", "a" if count == 2 else None)
        runs = itertools.groupby(
            zip(row.special_tokens_mask, row.type_ids, row.ids, strict=True), lambda x: x[:2]
        )
        forms[count] = [
            Piece([x[2] for x in run] if special else None, kind) for (special, kind), run in runs
        ]
        if not count == sum(piece.ids is None for piece in forms[count]) < len(forms[count]):
            return None
    return forms
