"""Requests as tokens, split and truncated as lm-evaluation-harness does it."""

import reprlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lmscale.data.tokenizer import Tokenizer
from lmscale.errors import UserError


class Request(NamedTuple):
    tokens: np.ndarray  # all but the last are fed to the model
    scored: int  # how many of the last tokens count
    truncated: bool = False


@dataclass(frozen=True)
class Encoder:
    tokenizer: Tokenizer
    context: int
    start_token: bool

    def start(self, needed_by: str) -> list[int]:
        if self.tokenizer.end_id is None:
            raise UserError(
                f"{needed_by} needs a start token, but this model's tokenizer has no end-of-text token "
                "to serve as one. Score or continue a non-empty context, with start_token off."
            )
        return [self.tokenizer.end_id]

    def prompt(self, ids: list[int]) -> list[int]:
        """Never empty, and never with two start tokens."""
        if not ids or (self.start_token and ids[0] != self.tokenizer.end_id):
            return self.start("An empty context") + ids
        return ids

    def pairs(self, pairs: Sequence[tuple[str, str]]) -> list[Request]:
        # White space that ends a context belongs to the word after it.
        contexts = list(dict.fromkeys(context.rstrip() for context, _ in pairs))
        encoded = self.tokenizer.encode(contexts + [context + rest for context, rest in pairs])
        context_ids = dict(zip(contexts, encoded, strict=False))
        return [
            self._pair(context, rest, context_ids[context.rstrip()], whole)
            for (context, rest), whole in zip(pairs, encoded[len(contexts) :], strict=True)
        ]

    def _pair(self, context: str, continuation: str, before: list[int], whole: list[int]) -> Request:
        head, after = whole[: len(before)], whole[len(before) :]
        if head != before:
            sizes = self.tokenizer.byte_lengths
            if not after or sizes[head].sum() != sizes[before].sum():
                # One piece spans the boundary, so cutting the joint encoding would score some other text.
                (after,) = self.tokenizer.encode([context[len(context.rstrip()) :] + continuation])
        if not before and after[:1] == [self.tokenizer.end_id] and after[1:]:
            after = after[1:]
        if not 0 < len(after) <= self.context:
            raise UserError(
                f"The continuation {reprlib.repr(continuation)} of {reprlib.repr(context)} has {len(after)} "
                f"tokens; this model scores from 1 to {self.context}."
                + (" Score a longer text as a document." if after else "")
            )
        tokens = self.prompt(before) + after
        kept = np.array(tokens[-self.context - 1 :], np.int32)
        return Request(kept, len(after), truncated=len(kept) < len(tokens))

    def continuation(self, prompt: Sequence[int], ids: Sequence[int]) -> str:
        """Decoded after the prompt's last piece, since some decoders drop a space that opens a text."""
        before = self.tokenizer.decode(prompt[-1:])
        if "\ufffd" in before:  # part of a character, which might combine with what follows
            return self.tokenizer.decode(ids)
        return self.tokenizer.decode([prompt[-1], *ids])[len(before) :]

    def windows(self, ids: list[int], stride: int) -> Iterator[Request]:
        """The first window scores all that fits; each later one scores `stride` more, in a full context."""
        tokens = np.array(self.start("Scoring a document's first token") + ids, np.int32)
        done = 0
        while done < len(ids):
            end = min(len(ids), done + stride if done else self.context)
            yield Request(tokens[max(0, end - self.context) : end + 1], end - done)
            done = end
