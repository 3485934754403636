"""Parallel text as tokens on disk, under one vocabulary for both languages."""

import itertools
import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from etils import epath

from lmscale import files
from lmscale.data.build import SAMPLE_CHARS, describe_dropped, train_tokenizer
from lmscale.data.order import shuffled
from lmscale.data.parallel_text import ParallelSettings, ParallelText, Texts
from lmscale.data.split import split_key
from lmscale.data.store import Stream, StreamWriter, cached, read_stream
from lmscale.data.tokenizer import Tokenizer, find_tokenizer, load_tokenizer
from lmscale.errors import UserError

logger = logging.getLogger(__name__)

BUILD_VERSION = 2  # raise it whenever the same input would give other tokens
HELD_OUT_SHARE, MOST_HELD_OUT = 0.05, 3000
_PAIRS_AT_ONCE = 20_000


@dataclass(frozen=True, eq=False)
class TokenPairs:
    source: Stream
    target: Stream

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        source, target = (
            side.tokens[side.offsets[index] + 1 : side.offsets[index + 1]]
            for side in (self.source, self.target)
        )
        return source, target

    def __len__(self) -> int:
        return len(self.source.offsets) - 1

    def packs(self, length: int, overhead: int) -> "Packs":
        """Rows of whole pairs. A pair is left out if either side, with `overhead` more tokens, fills over a row."""
        sizes = np.stack([np.diff(side.offsets) - 1 + overhead for side in (self.source, self.target)])
        # Files are often sorted by document, whose sentences should not all share a batch.
        members = shuffled(np.arange(len(self)), len(self), 0, 0)
        members = members[sizes[:, members].max(0) <= length]
        totals = np.pad(sizes[:, members].cumsum(1), ((0, 0), (1, 0)))
        reach = np.minimum(*(np.searchsorted(side, side + length, "right") - 1 for side in totals))
        edges = [0]
        while edges[-1] < len(members):
            edges.append(int(reach[edges[-1]]))
        return Packs(members, np.array(edges))


@dataclass(frozen=True, eq=False)
class Packs:
    members: np.ndarray  # the pairs' numbers, row after row
    edges: np.ndarray  # where each row starts in `members`, and the last one ends

    def __getitem__(self, row: int) -> np.ndarray:
        return self.members[self.edges[row] : self.edges[row + 1]]

    def __len__(self) -> int:
        return len(self.edges) - 1


@dataclass(frozen=True, eq=False)
class ParallelCorpus:
    tokenizer: Tokenizer
    fingerprint: str  # of the training and validation tokens
    train: TokenPairs
    validation: TokenPairs
    test: list[Texts]  # as they were given


def prepare_pairs(settings: ParallelSettings, store: epath.Path | None = None) -> ParallelCorpus:
    """Tokenizes the pairs, unless `store` (by default the local cache) already holds the result."""
    train, validation, test = (
        ParallelText.find(name, settings.columns) if name else None
        for name in (settings.source or "builtin", settings.validation_source, settings.test_source)
    )
    assert train is not None
    has_table = any(text and len(text.sides) == 1 for text in (train, validation, test))
    if settings.columns != ParallelSettings.columns and not has_table:
        raise UserError("data.columns applies only to a table. Of two files, give the source's first.")
    given = None if settings.vocabulary.trains_tokenizer else find_tokenizer(settings.tokenizer)
    vocabulary = given.fingerprint if given else [settings.tokenizer, settings.vocab_size]
    key = [
        "pairs",
        BUILD_VERSION,
        vocabulary,
        *(text and text.identity for text in (train, validation, test)),
    ]
    folder, manifest = cached(
        epath.Path(store or files.cache_dir()),
        files.fingerprint(key),
        lambda folder: _build(folder, settings, given, train, validation, test),
    )
    if manifest["dropped"]:
        logger.info("Pairs dropped from %s: %s.", train.name, describe_dropped(manifest["dropped"]))
    tokenizer = given or load_tokenizer(folder)
    splits = [manifest["train"], manifest["validation"]]
    own, held_out = (
        TokenPairs(*(read_stream(folder, side, tokenizer) for side in split)) for split in splits
    )
    texts = [(source, target) for source, target in files.read_json(folder / "test.json")]
    return ParallelCorpus(tokenizer, files.fingerprint([tokenizer.fingerprint, splits]), own, held_out, texts)


def _build(
    folder: epath.Path,
    settings: ParallelSettings,
    tokenizer: Tokenizer | None,
    train: ParallelText,
    validation: ParallelText | None,
    test: ParallelText | None,
) -> dict[str, Any]:
    logger.info("Preparing %s. Later runs reuse the result.", train.name)
    count = characters = 0
    for pair in train:
        count, characters = count + 1, characters + sum(map(len, pair))
    # The source text alone decides, so that copies of it land on one side.
    highest = 0 if validation else 2**64 * min(HELD_OUT_SHARE, MOST_HELD_OUT / max(count, 1))
    held_out = list(validation or (pair for pair in train if split_key(pair[0]) < highest))
    tested = list(test) if test else held_out
    if not (held_out and tested):
        name = ((test if held_out else validation) or train).name
        raise UserError(f"{name} has too few pairs to validate and test on. Add more.")
    unseen = {source for source, _ in held_out + tested}

    def training_pairs(dropped: Counter[str]) -> Iterator[Texts]:
        for pair in train:
            if not all(pair):
                dropped["with an empty side"] += 1
            elif pair[0] not in unseen:
                yield pair
            elif split_key(pair[0]) >= highest:
                dropped["whose source is also in the validation or test pairs"] += 1

    if not next(training_pairs(Counter()), None):
        raise UserError(
            f"No pair of {train.name} is left to train on: each has an empty side, or is also held out."
        )
    if not tokenizer:
        sample = itertools.islice(training_pairs(Counter()), 0, None, 1 + characters // SAMPLE_CHARS)
        tokenizer = train_tokenizer([text for pair in sample for text in pair], settings.vocabulary)
    if tokenizer.end_id is None:
        raise UserError(f"The tokenizer {settings.tokenizer!r} has no end-of-text token. Choose another.")
    tokenizer.save(folder)
    files.write_json(folder / "test.json", tested)
    dropped: Counter[str] = Counter()
    return {
        "train": _write(folder, "train", training_pairs(dropped), tokenizer),
        "validation": _write(folder, "validation", held_out, tokenizer),
        "dropped": dropped,
    }


def _write(
    folder: epath.Path, name: str, pairs: Iterable[Texts], tokenizer: Tokenizer
) -> list[dict[str, Any]]:
    writers = [StreamWriter(folder, f"{name}-{side}", tokenizer) for side in ("source", "target")]
    waiting = iter(pairs)
    while batch := list(itertools.islice(waiting, _PAIRS_AT_ONCE)):
        for writer, texts in zip(writers, zip(*batch, strict=True), strict=True):
            for text, ids in zip(texts, tokenizer.encode_documents(texts), strict=True):
                writer.add(ids, len(text.encode()))
            writer.flush()
    return [writer.finish() for writer in writers]
