"""GloVe's table of co-occurrences, built on disk in bounded memory.

Pairs are summed within a chunk of text, dealt into files by a hash, and summed again file by file. The table ends
up in the order of that hash, so any stretch of it is a fair sample, and training reads it without seeking.
"""

import logging
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from etils import epath

from lmscale import files
from lmscale.data.corpus import Corpus
from lmscale.data.store import cached
from lmscale.word_vectors.vocabulary import END, RARE, Vocabulary

logger = logging.getLogger(__name__)

VERSION = 1
CELL = np.dtype([("word", "<i4"), ("context", "<i4"), ("count", "<f4")])
PAIRS_IN_MEMORY = 2**22

_SUM = np.dtype([("key", "<u8"), ("count", "<f8")])
_WORD_BITS, _DISTANCE_BITS = 28, 8
_KEYS = 2 ** (2 * _WORD_BITS)
_MIX = 0x9E3779B97F4A7D  # odd, so multiplying by it can be undone
_FILE = "cooccurrences"


def cooccurrences(corpus: Corpus, vocabulary: Vocabulary, window: int) -> np.ndarray:
    """The training text's CELLs, mapped from the cache."""

    def build(folder: epath.Path) -> dict[str, Any]:
        logger.info("Counting co-occurrences. Later runs reuse the result.")
        size = max(PAIRS_IN_MEMORY // window, 1)
        chunks = (
            vocabulary.ids[stream.tokens[start : start + size]]
            for stream in corpus.train
            for start in range(0, len(stream.tokens), size)
        )
        corpus.tokenizer.save(folder)
        return {"cells": write_cells(folder / _FILE, chunks, window, corpus.train_tokens // size + 1)}

    key = files.fingerprint([_FILE, VERSION, corpus.fingerprint, len(vocabulary.words), window])
    folder, manifest = cached(files.cache_dir(), key, build)
    return np.asarray(np.memmap(folder / _FILE, CELL, mode="r")) if manifest["cells"] else np.zeros(0, CELL)


def write_cells(path: epath.Path, chunks: Iterable[np.ndarray], window: int, parts: int) -> int:
    """Returns their number. Each cell off the diagonal is followed by its mirror image."""
    paths = [path.with_suffix(f".{part}") for part in range(parts)]
    borders = np.array([_KEYS * part // parts for part in range(1, parts)], np.uint64)
    for sums in _chunk_sums(chunks, window):
        for part, piece in zip(paths, np.split(sums, np.searchsorted(sums["key"], borders)), strict=True):
            with open(part, "ab") as file:
                file.write(piece.tobytes())
    with open(path, "wb") as file:
        for part in paths:
            sums = np.fromfile(part, _SUM)
            order = np.argsort(sums["key"], kind="stable")
            file.write(_cells(_summed(sums["key"][order], sums["count"][order])).tobytes())
            part.unlink()
        return file.tell() // CELL.itemsize


def _chunk_sums(chunks: Iterable[np.ndarray], window: int) -> Iterator[np.ndarray]:
    before = np.full(window, END)
    for chunk in chunks:
        words = np.concatenate([before, chunk[chunk != RARE]])
        documents, before = np.cumsum(words == END), words[-window:]
        entries = []
        for distance in range(1, window + 1):
            earlier = slice(window - distance, len(words) - distance)
            paired = (documents[earlier] == documents[window:]) & (words[earlier] != END)
            left, right = words[earlier][paired], words[window:][paired]
            pairs = (np.minimum(left, right) << _WORD_BITS | np.maximum(left, right)).astype(np.uint64)
            # The distance travels in the low bits, so that a plain sort will do.
            entries.append((pairs + 1) * _MIX << _DISTANCE_BITS | distance)
        ordered = np.sort(np.concatenate(entries))
        yield _summed(ordered >> _DISTANCE_BITS, 1 / ordered.astype(np.uint8))


def _summed(keys: np.ndarray, counts: np.ndarray) -> np.ndarray:
    starts = np.flatnonzero(np.diff(keys, prepend=np.uint64(_KEYS)))
    sums = np.empty(len(starts), _SUM)
    sums["key"], sums["count"] = keys[starts], np.add.reduceat(counts, starts)
    return sums


def _cells(sums: np.ndarray) -> np.ndarray:
    low, high = np.divmod((sums["key"] * pow(_MIX, -1, _KEYS) - 1) % _KEYS, 2**_WORD_BITS)
    cells = np.empty((len(sums), 2), CELL)
    cells["word"], cells["context"] = np.stack([low, high], 1), np.stack([high, low], 1)
    cells["count"] = (sums["count"] * (1 + (low == high)))[:, None]
    return cells[np.stack([np.ones(len(sums), bool), low != high], 1)]
