"""Two passes over the text: the first fixes the validation split and samples, the second tokenizes."""

import heapq
import logging
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
from etils import epath

from lmscale.data.documents import read_documents, text_hash
from lmscale.data.settings import DataSettings
from lmscale.data.sources import Source
from lmscale.data.store import StreamWriter
from lmscale.data.tokenizer import CORES, SENTENCE_CHARS, SentencePieceTokenizer, Tokenizer
from lmscale.errors import UserError

logger = logging.getLogger(__name__)

SAMPLE_CHARS = 20_000_000  # of training text, for a new tokenizer
BATCH_CHARS_PER_CORE = 500_000
_ITEM_COST = 64  # what holding one more text costs, in characters
_BUCKET_SHIFT = 44  # text is tallied by the top 20 bits of its hash
_REPORT_SECONDS = 15


@dataclass(frozen=True)
class Split:
    """Membership depends on the text alone, so copies of a document are on one side, across sources too."""

    threshold: int
    extra: frozenset[int]

    def is_validation(self, digest: int) -> bool:
        return digest < self.threshold or digest in self.extra


class _Sample:
    """The passages with the lowest hashes: an even, repeatable sample of a stream of any length."""

    def __init__(self, chars: float) -> None:
        self._room, self._cutoff = chars, 2**64
        self._heap: list[tuple[int, int, str]] = []

    def add(self, text: str, digest: int) -> None:
        for start in range(0, len(text), SENTENCE_CHARS):
            rank = (digest + start) * 0x9E3779B97F4A7C15 % 2**64  # unrelated to the split's order
            if rank < self._cutoff:
                passage = text[start : start + SENTENCE_CHARS]
                heapq.heappush(self._heap, (-rank, digest, passage))
                self._room -= len(passage) + _ITEM_COST
                while self._room < 0 and len(self._heap) > 1:
                    negative_rank, _, evicted = heapq.heappop(self._heap)
                    self._room, self._cutoff = self._room + len(evicted) + _ITEM_COST, -negative_rank

    def training_passages(self, split: Split) -> list[str]:
        return [passage for _, digest, passage in sorted(self._heap) if not split.is_validation(digest)]


def _documents(source: Source, settings: DataSettings, dropped: Counter[str], verb: str) -> Iterator[str]:
    count, chars, reported = 0, 0, time.monotonic()
    for text in read_documents(source, settings, dropped):
        count, chars = count + 1, chars + len(text)
        if time.monotonic() - reported > _REPORT_SECONDS:
            logger.info(
                "%s %s: %s documents, %.0f M characters so far.", verb, source.name, f"{count:,}", chars / 1e6
            )
            reported = time.monotonic()
        yield text
    if not count:
        reasons = f" Dropped: {describe_dropped(dropped)}." if dropped else ""
        raise UserError(f"The source {source.name!r} holds no text to use.{reasons} Check the data settings.")


def describe_dropped(dropped: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {reason}" for reason, count in dropped.items())


def _survey(sources: Sequence[Source], settings: DataSettings, samples: Sequence[_Sample]) -> Split:
    bucket_bytes = [0] * 2 ** (64 - _BUCKET_SHIFT)
    lowest = [2**64] * len(sources)
    for index, source in enumerate(sources):
        for text in _documents(source, settings, Counter(), "Reading"):
            digest = text_hash(text)
            bucket_bytes[digest >> _BUCKET_SHIFT] += len(text.encode())
            lowest[index] = min(lowest[index], digest)
            if samples:
                samples[index].add(text, digest)
    cumulative = np.cumsum(bucket_bytes)
    cap = min(
        settings.validation_max_mb * 1e6, 0.6 * cumulative[-1]
    )  # one huge document must stay in training
    capped = int(np.searchsorted(cumulative, cap, side="right")) << _BUCKET_SHIFT
    # However small a source is, one of its documents is held out.
    return Split(min(int(settings.validation_share * 2**64), capped), frozenset(lowest))


def _batches(texts: Iterable[str]) -> Iterator[list[str]]:
    batch, size, limit = [], 0, BATCH_CHARS_PER_CORE * CORES
    for text in texts:
        batch.append(text)
        if (size := size + len(text) + _ITEM_COST) >= limit:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _encoded(texts: Iterable[str], tokenizer: Tokenizer) -> Iterator[tuple[list[str], list[np.ndarray]]]:
    """Batches with their tokens. Two are in flight, so the cores stay busy during reading and writing."""
    with ThreadPoolExecutor(2) as pool:
        pending = []
        for batch in _batches(texts):
            pending.append((batch, pool.submit(tokenizer.encode_documents, batch)))
            if len(pending) > 2:
                oldest, future = pending.pop(0)
                yield oldest, future.result()
        yield from ((batch, future.result()) for batch, future in pending)


def _describe(writer: StreamWriter) -> dict[str, Any]:
    return {"name": writer.name, "tokens": writer.size, "sha256": writer.digest.hexdigest()}


def build(
    folder: epath.Path,
    sources: Sequence[Source],
    validation: Source | None,
    settings: DataSettings,
    tokenizer: Tokenizer | None,
) -> dict[str, Any]:
    """Writes the tokenizer, trained here if None, and the token streams. Returns the manifest's content."""
    logger.info("Preparing %s. Later runs reuse the result.", ", ".join(source.name for source in sources))
    samples = [] if tokenizer else [_Sample(SAMPLE_CHARS / len(sources)) for _ in sources]
    split = _survey(sources, settings, samples)
    if validation:
        split = Split(0, frozenset(map(text_hash, _documents(validation, settings, Counter(), "Reading"))))
    if not tokenizer:
        passages = [passage for sample in samples for passage in sample.training_passages(split)]
        if not passages:
            raise _nothing_to_train_on(sources[0])
        logger.info("Training a tokenizer on %.1f M characters.", sum(map(len, passages)) / 1e6)
        tokenizer = SentencePieceTokenizer.train(passages, settings.vocab_size)
        del passages, samples
    tokenizer.save(folder)

    manifest: dict[str, Any] = {"train": [], "validation": [], "dropped": []}
    for index, source in enumerate(sources):
        dropped: Counter[str] = Counter()
        with (
            StreamWriter(folder, f"train-{index}", tokenizer) as train,
            StreamWriter(folder, f"validation-{index}", tokenizer) as held_out,
        ):
            for texts, rows in _encoded(_documents(source, settings, dropped, "Tokenizing"), tokenizer):
                sides = [split.is_validation(text_hash(text)) for text in texts]
                train.write([ids for ids, side in zip(rows, sides, strict=True) if not side])
                if not validation:
                    held_out.write([ids for ids, side in zip(rows, sides, strict=True) if side])
                elif any(sides):
                    dropped["also in data.validation_source"] += sum(sides)
        if not train.size:
            raise _nothing_to_train_on(source)
        manifest["train"].append(_describe(train))
        manifest["validation"].append(_describe(held_out))
        manifest["dropped"].append(dropped)
    if validation:
        with StreamWriter(folder, "validation-0", tokenizer) as held_out:
            for _, rows in _encoded(_documents(validation, settings, Counter(), "Tokenizing"), tokenizer):
                held_out.write(rows)
        manifest["validation"] = [_describe(held_out)]
    return manifest


def _nothing_to_train_on(source: Source) -> UserError:
    return UserError(
        f"The source {source.name!r} has no text left to train on once validation is set aside. Add more."
    )
