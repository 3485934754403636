"""Two passes over the text: the first fixes the validation split and samples, the second tokenizes."""

import dataclasses
import heapq
import logging
import time
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, cast

import numpy as np
from etils import epath

from lmscale.data import units
from lmscale.data.documents import read_documents
from lmscale.data.settings import UNIT_SETTINGS, CleaningSettings, DataSettings
from lmscale.data.sources import Source
from lmscale.data.split import FEW_DOCUMENTS, Passage, Split, choose_split, keys_if_few, passages, split_key
from lmscale.data.store import StreamWriter
from lmscale.data.subwords import train_bpe, train_wordpiece
from lmscale.data.tokenizer import CORES, SENTENCE_CHARS, HubTokenizer, SentencePieceTokenizer, Tokenizer
from lmscale.data.tokenizer_process import on_all_cores
from lmscale.data.whole_units import train_characters, train_words
from lmscale.errors import UserError

logger = logging.getLogger(__name__)

SAMPLE_CHARS = 20_000_000  # of training text, for a new tokenizer and for mining phrases
BATCH_CHARS_PER_CORE = 500_000
_IN_FLIGHT = 2  # batches, so that the cores stay busy during reading and writing
_ITEM_COST = 64  # what holding one more text costs, in characters
_REPORT_SECONDS = 15

Encoded = list[tuple[np.ndarray, np.ndarray | None]]  # each text's ids, and their units' flags


def build(
    folder: epath.Path,
    sources: Sequence[Source],
    validation: Source | None,
    settings: DataSettings,
    tokenizer: Tokenizer | None,
) -> dict[str, Any]:
    """Writes the tokenizer, trained here if None, and the token streams. Returns the manifest's content."""
    logger.info("Preparing %s. Later runs reuse the result.", ", ".join(source.name for source in sources))
    finders = units.given_finders(settings)
    uncleaned = dataclasses.replace(settings, clean=CleaningSettings())
    excluded = set(map(split_key, _documents(validation, uncleaned, Counter()))) if validation else set()
    cut = set() if validation else _documents_to_cut(sources, settings)

    def read(source: Source, dropped: Counter[str], verb: str) -> Iterator[Passage]:
        return passages(_documents(source, settings, dropped, verb, excluded), cut)

    sampled = not tokenizer or settings.phrases == "mined"
    samples = [_Sample(SAMPLE_CHARS / len(sources) if sampled else 0) for _ in sources]
    split = Split()
    if sampled or not validation:
        first_pass = map(_Sample.watch, samples, (read(source, Counter(), "Reading") for source in sources))
        chosen = choose_split(first_pass, settings.validation_share, settings.validation_max_mb * 1e6)
        split = split if validation else chosen
    texts = [text for sample in samples for text in sample.training_texts(split)]
    if settings.phrases == "mined":
        finders["phrase"] = units.mined_finder(texts)
    if not tokenizer:
        logger.info("Training a tokenizer on %s characters.", f"{sum(map(len, texts)):,}")
        tokenizer = train_tokenizer(texts, settings)
    del texts, samples
    if finders and not isinstance(tokenizer, HubTokenizer):
        raise UserError(
            "data.phrases and data.entities need data.tokenizer=wordpiece, bpe or a Hugging Face one."
        )
    tokenizer.save(folder)

    manifest: dict[str, Any] = {"train": [], "validation": [], "dropped": []}
    for index, source in enumerate(sources):
        dropped: Counter[str] = Counter()
        names = [f"train-{index}"] if validation else [f"train-{index}", f"validation-{index}"]
        streams = _write(folder, names, read(source, dropped, "Tokenizing"), split, tokenizer, finders)
        if not all(stream["tokens"] for stream in streams):
            raise UserError(
                f"The source {source.name!r} has too little text for both training and validation. Add more."
            )
        manifest["train"] += streams[:1]
        manifest["validation"] += streams[1:]
        manifest["dropped"].append(dropped)
    for kind in finders:
        if not any(stream["units"][kind] for stream in manifest["train"]):
            raise UserError(
                f"{UNIT_SETTINGS[kind]}={settings.units[kind]} finds no {kind} in the training text. "
                "Give a file with one a line, or field:NAME."
            )
    if validation:
        given = passages(_documents(validation, uncleaned, Counter(), "Tokenizing"))
        manifest["validation"] = _write(folder, ["validation-0"], given, split, tokenizer, finders)
    return manifest


def train_tokenizer(texts: Sequence[str], settings: DataSettings) -> Tokenizer:
    """Of the kind and size that the settings name. All of `texts` is held in memory, so pass a sample."""
    size = settings.vocab_size
    tokenizer: Tokenizer
    if settings.tokenizer == "wordpiece":
        tokenizer = train_wordpiece(texts, size, settings.cased)
    elif train := {"bpe": train_bpe, "words": train_words, "characters": train_characters}.get(
        settings.tokenizer
    ):
        tokenizer = train(texts, size)
    else:
        tokenizer = SentencePieceTokenizer.train(texts, size)
    if tokenizer.vocab_size < size:
        logger.warning("The corpus yields only %d of the %d pieces asked for.", tokenizer.vocab_size, size)
    return tokenizer


def describe_dropped(dropped: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {reason}" for reason, count in dropped.items())


def _documents(
    source: Source,
    settings: DataSettings,
    dropped: Counter[str],
    verb: str = "Reading",
    excluded: Collection[int] = (),
) -> Iterator[str]:
    count, chars, reported = 0, 0, time.monotonic()
    for text in read_documents(source, settings, dropped):
        if excluded and split_key(text) in excluded:
            dropped["also in data.validation_source"] += 1
            continue
        count, chars = count + 1, chars + len(text)
        if time.monotonic() - reported > _REPORT_SECONDS:
            logger.info("%s %s: %.0f M characters so far.", verb, source.name, chars / 1e6)
            reported = time.monotonic()
        yield text
    if not count:
        reasons = f" Documents dropped: {describe_dropped(dropped)}." if dropped else ""
        raise UserError(f"The source {source.name!r} holds no text to use.{reasons} Check the data settings.")


def _documents_to_cut(sources: Sequence[Source], settings: DataSettings) -> set[int]:
    """One set for all sources: a document held out whole in one and cut in another would leak."""
    cut: set[int] = set()
    for source in sources:
        if keys := keys_if_few(_documents(source, settings, Counter())):
            message = "%s has fewer than %d documents, so blocks of them are held out for validation."
            logger.info(message, source.name, FEW_DOCUMENTS)
        cut |= keys
    return cut


class _Sample:
    """The excerpts with the lowest hashes: an even, repeatable sample of a stream of any length."""

    def __init__(self, chars: float) -> None:
        self._room, self._cutoff = chars, 2**64 if chars else 0
        self._heap: list[tuple[int, int, str]] = []

    def watch(self, stream: Iterable[Passage]) -> Iterator[Passage]:
        for passage in stream:
            if self._cutoff:
                self._add(passage.text, passage.key)
            yield passage

    def _add(self, text: str, key: int) -> None:
        for start in range(0, len(text), SENTENCE_CHARS):
            rank = (key + start) * 0x9E3779B97F4A7C15 % 2**64  # unrelated to the split's order
            if rank < self._cutoff:
                excerpt = text[start : start + SENTENCE_CHARS]
                heapq.heappush(self._heap, (-rank, key, excerpt))
                self._room -= len(excerpt) + _ITEM_COST
                while self._room < 0 and len(self._heap) > 1:
                    negative_rank, _, evicted = heapq.heappop(self._heap)
                    self._room, self._cutoff = self._room + len(evicted) + _ITEM_COST, -negative_rank

    def training_texts(self, split: Split) -> list[str]:
        return [excerpt for _, key, excerpt in sorted(self._heap) if not split.is_validation(key)]


def _write(
    folder: epath.Path,
    names: Sequence[str],
    stream: Iterable[Passage],
    split: Split,
    tokenizer: Tokenizer,
    finders: Mapping[str, units.Finder],
) -> list[dict[str, Any]]:
    """The first name gets the passages that `split` does not hold out, the second the others."""
    writers = [StreamWriter(folder, name, tokenizer, list(finders)) for name in names]

    previous, origin = None, 0
    for batch, rows in _encoded(stream, tokenizer, finders):
        for passage, (ids, flags) in zip(batch, rows, strict=True):
            origin += not passage.continues
            writer = writers[split.is_validation(passage.key)]
            # Neighbouring blocks on one side join up again, so that cutting adds few end tokens.
            joined = passage.continues and writer is previous
            writer.add(ids, len(passage.text.encode()), joined, origin, flags)
            previous = writer
        for writer in writers:
            writer.flush()
    return [writer.finish() for writer in writers]


def _batches(stream: Iterable[Passage]) -> Iterator[list[Passage]]:
    batch, size, limit = [], 0, BATCH_CHARS_PER_CORE * CORES
    for passage in stream:
        batch.append(passage)
        if (size := size + len(passage.text) + _ITEM_COST) >= limit:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _encoded(
    stream: Iterable[Passage], tokenizer: Tokenizer, finders: Mapping[str, units.Finder]
) -> Iterator[tuple[list[Passage], Encoded]]:
    """Batches with their tokens."""

    def encode(texts: Sequence[str]) -> Encoded:
        if finders:
            return units.encode_with_units(cast(HubTokenizer, encoder), finders, texts)
        return [(ids, None) for ids in encoder.encode_documents(texts)]

    with on_all_cores(tokenizer, _IN_FLIGHT) as encoder, ThreadPoolExecutor(_IN_FLIGHT) as pool:
        pending = []
        for batch in _batches(stream):
            pending.append((batch, pool.submit(encode, [p.text for p in batch])))
            if len(pending) > _IN_FLIGHT:
                oldest, future = pending.pop(0)
                yield oldest, future.result()
        yield from ((batch, future.result()) for batch, future in pending)
