"""Records as tokens. A record that does not fit the context is left out, since a cut answer is another answer."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lmscale.alignment.records import Record
from lmscale.data.tokenizer import Tokenizer
from lmscale.evaluation.encoding import Encoder
from lmscale.finetuning.packing import Example, Text
from lmscale.objectives.cross_entropy import IGNORED

LeftOut = str  # why; it completes "3 records were left out because ..."


@dataclass(frozen=True)
class Framing:
    tokenizer: Tokenizer
    start_token: bool
    room: int  # most tokens of a prompt and one answer; for `prompts`, of the prompt alone
    shares_prompt: bool = True  # not where a model measures distances along the row

    def prompts(self, records: Sequence[Record]) -> list[list[int] | LeftOut]:
        encoded = map(self.opening, self.tokenizer.encode([record.prompt for record in records]))
        return [ids if len(ids) <= self.room else self._too_long for ids in encoded]

    def demonstrations(self, records: Sequence[Record]) -> list[Example | LeftOut]:
        """Every answer of a conversation is learnt, and that it ends; no end token is ever an input."""
        exchanges = [record.exchanges for record in records]
        encoded = iter(self.exchanges(list(itertools.chain.from_iterable(exchanges))))

        def example(own: Sequence[tuple[str, str]]) -> Example | LeftOut:
            tokens, targets = [], []
            for turn, (given, answer) in enumerate(itertools.islice(encoded, len(own))):
                given = given if turn else self.opening(given)
                tokens += given + answer
                targets += [IGNORED] * (len(given) - 1) + answer + (self.end or [IGNORED])
            if not any(answer.strip() for _, answer in own):
                return "their answer is empty"
            return (
                Example([_text(tokens=tokens, targets=targets)])
                if len(tokens) <= self.room
                else self._too_long
            )

        return list(map(example, exchanges))

    def preferences(self, records: Sequence[Record]) -> list[Example | LeftOut]:
        """Part 0 is the prompt, but for its last token. That opens each answer's part, to predict the answer.

        "pairs" weighs "answer i is better than answer j". A prompt's weights add up to one.
        """
        most = max(len(record.answers) for record in records)
        encoded = iter(self.exchanges([(r.prompt, answer) for r in records for answer in r.answers]))

        def example(record: Record) -> Example | LeftOut:
            prompts, answers = zip(*itertools.islice(encoded, len(record.answers)), strict=True)
            prompt = self.opening(prompts[0])
            shared = len(prompt) - 1 if self.shares_prompt else 0
            texts = [_text(tokens=prompt[:shared], targets=[IGNORED] * shared, part=[0] * shared)]
            for part, answer in enumerate(answers, 1):
                tokens = prompt + answer + self.end
                if len(tokens) > self.room:
                    return self._too_long
                columns = _text(
                    tokens=tokens,
                    targets=[IGNORED] * (len(prompt) - 1) + answer + self.end + [IGNORED],
                    part=[part] * len(tokens),
                    positions=range(len(tokens)),
                )
                texts.append({name: column[shared:].copy() for name, column in columns.items()})
            pairs = np.zeros((most, most), np.float32)
            for i, j in itertools.permutations(range(len(answers)), 2):
                pairs[i, j] = record.scores[i] > record.scores[j] and answers[i] != answers[j]
            return Example(texts, {"pairs": pairs / pairs.sum()}) if pairs.any() else "their answers are tied"

        return list(map(example, records))

    def exchanges(self, pairs: Sequence[tuple[str, str]]) -> list[tuple[list[int], list[int]]]:
        """A prompt has the tokens that it has alone, as in generation. An answer comes without its end."""
        heads = self.tokenizer.encode([prompt for prompt, _ in pairs])
        wholes = self.tokenizer.encode([prompt + answer for prompt, answer in pairs])
        encoded = []
        for head, whole, (_, answer) in zip(heads, wholes, pairs, strict=True):
            tail = whole[len(head) :] if whole[: len(head)] == head else self.tokenizer.encode([answer])[0]
            encoded.append((head, tail[:-1] if tail[-1:] == self.end else tail))
        return encoded

    def opening(self, ids: list[int]) -> list[int]:
        return self._encoder.prompt(ids)

    def answer_text(self, prompt: Sequence[int], answer: Sequence[int]) -> str:
        return self._encoder.continuation(prompt, answer)

    @property
    def end(self) -> list[int]:
        return [] if self.tokenizer.end_id is None else [self.tokenizer.end_id]

    @property
    def _encoder(self) -> Encoder:
        return Encoder(self.tokenizer, self.room, self.start_token)

    @property
    def _too_long(self) -> LeftOut:
        return f"they have over {self.room:,} tokens"


def _text(**columns: np.typing.ArrayLike) -> Text:
    return {name: np.array(column, np.int32) for name, column in columns.items()}
