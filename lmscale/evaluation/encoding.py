"""Requests as tokens, split and truncated as lm-evaluation-harness does it."""

import reprlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from lmscale.data.framing import Frame
from lmscale.data.tokenizer import Tokenizer
from lmscale.errors import UserError

Side = Literal["start", "end"]


class Request(NamedTuple):
    tokens: np.ndarray  # all but the last are fed to the model
    scored: int  # how many of the last tokens count
    truncated: bool = False
    source: np.ndarray = np.zeros(0, np.int32)  # what an encoder reads

    @property
    def size(self) -> int:
        return len(self.tokens) + len(self.source)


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

    @property
    def most_new_tokens(self) -> int:
        return self.context - 1

    def spare(self, ids: list[int]) -> int:
        return self.context - (len(self.prompt(ids)) if ids else 1)

    def fitted(self, ids: list[int], new_tokens: int, truncate: Side) -> np.ndarray:
        """What the model reads before it writes."""
        return np.array(_cut(self.prompt(ids), self.context - new_tokens, truncate), np.int32)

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


@dataclass(frozen=True)
class SourceEncoder(Encoder):
    """For an encoder-decoder: a context is the source and a continuation the target, each with a context of its own."""

    frame: Frame

    @property
    def most_new_tokens(self) -> int:
        return self.context - len(self.frame.decoder_start)

    @property
    def _longest_source(self) -> int:
        return self.context - len(self.frame.opening) - 1

    def spare(self, ids: list[int]) -> int:
        return self.most_new_tokens if len(ids) <= self._longest_source else self._longest_source - len(ids)

    def fitted(self, ids: list[int], new_tokens: int, truncate: Side) -> np.ndarray:
        return self.frame.source(_cut(ids, self._longest_source, truncate))

    def pairs(self, pairs: Sequence[tuple[str, str]]) -> list[Request]:
        texts = list(dict.fromkeys(source for source, _ in pairs))
        sources = {
            text: (self.spare(ids) < 0, self.fitted(ids, 0, "start"))
            for text, ids in zip(texts, self.tokenizer.encode(texts), strict=True)
        }
        requests = []
        for (source, target), ids in zip(
            pairs, self.tokenizer.encode([pair[1] for pair in pairs]), strict=True
        ):
            if not 0 < len(ids) <= self.most_new_tokens + 1:
                raise UserError(
                    f"The target {reprlib.repr(target)} of {reprlib.repr(source)} has {len(ids)} tokens; "
                    f"this model scores from 1 to {self.most_new_tokens + 1}."
                )
            requests.append(Request(self.frame.target(ids)[:-1], len(ids), *sources[source]))
        return requests

    def continuation(self, prompt: Sequence[int], ids: Sequence[int]) -> str:
        return self.tokenizer.decode(ids)

    def windows(self, ids: list[int], stride: int) -> Iterator[Request]:
        raise UserError(
            "An encoder-decoder scores a text only given a source, so it has no perplexity of a document. "
            "Leave out such tasks, and score pairs of a source and a target."
        )


def _cut(ids: list[int], room: int, side: Side) -> list[int]:
    return ids[-room:] if side == "start" else ids[:room]
