"""GPT-3's contamination check: an item is dirty if it shares an n-gram of words with the training text."""

import collections
import functools
import logging
import sys
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

log = logging.getLogger(__name__)

SHORTEST, LONGEST = 8, 13
BLOCK = 1 << 19  # characters of the corpus hashed at a time
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_FILTER_SHIFT = np.uint64(64 - 24)


@dataclass(frozen=True)
class Benchmark:
    texts: Iterable[str]  # one for each item
    n: int  # see gram_length


def find_clean(benchmarks: Mapping[str, Benchmark], corpus: Iterable[str]) -> dict[str, np.ndarray]:
    """For each benchmark, which items are clean. Reads the corpus once; memory does not grow with it."""
    grams = {name: _item_grams(benchmark) for name, benchmark in benchmarks.items()}
    by_length = collections.defaultdict(list)
    for items in grams.values():
        for n, hashes in items:
            by_length[n].append(hashes)
    indexes = {n: _Index(np.concatenate(hashes)) for n, hashes in by_length.items() if n}
    words = 0
    for block in _blocks(corpus):
        words += len(block)
        for n, hashes in enumerate(_gram_hashes(block, max(indexes, default=0)), 1):
            if n in indexes:
                indexes[n].mark(hashes)
    clean = {
        name: np.array([not n or not indexes[n].any_marked(hashes) for n, hashes in items])
        for name, items in grams.items()
    }
    for name, mask in clean.items():
        log.info(
            "%s: %d of %d items share no n-gram with %d training words", name, mask.sum(), len(mask), words
        )
    return clean


def gram_length(texts: Iterable[str], generated: bool) -> int:
    """The 5th percentile of the items' lengths in words, within GPT-3's bounds."""
    lengths = sorted(min(len(_words(text)), LONGEST) for text in texts)
    return max(lengths[len(lengths) // 20], 1 if generated else SHORTEST)


def _item_grams(benchmark: Benchmark) -> list[tuple[int, np.ndarray]]:
    """Each item's n and its n-grams. An item of fewer than n words is its own only n-gram."""
    grams = []
    for text in benchmark.texts:
        words = _hash_words(_words(text))
        n = min(benchmark.n, len(words))
        *_, longest = words, *_gram_hashes(words, n)
        grams.append((n, longest))
    return grams


class _Index:
    """A set of 64-bit hashes that remembers which of them it has met."""

    def __init__(self, hashes: np.ndarray) -> None:
        self.hashes = np.unique(hashes)
        self.marked = np.zeros(len(self.hashes), bool)
        # Most of the corpus is ruled out by one look-up, before any search.
        self.filter = np.zeros(1 << 24, bool)
        self.filter[self.hashes >> _FILTER_SHIFT] = True

    def mark(self, hashes: np.ndarray) -> None:
        hashes = hashes[self.filter[hashes >> _FILTER_SHIFT]]
        places = np.searchsorted(self.hashes, hashes) % len(self.hashes)
        self.marked[places[self.hashes[places] == hashes]] = True

    def any_marked(self, hashes: np.ndarray) -> bool:
        return bool(self.marked[np.searchsorted(self.hashes, hashes)].any())


def _blocks(corpus: Iterable[str]) -> Iterator[np.ndarray]:
    """Word hashes of many documents at a time, with a non-word between them so that no n-gram spans two."""
    words: list[str] = []
    size = 0
    for document in corpus:
        start = 0
        while start < len(document):
            # A long document is cut at a space, and its last words are carried into the next block.
            end = document.find(" ", start + BLOCK)
            end = len(document) if end < 0 else end
            words += _words(document[start:end])
            size, start = size + end - start, end
            if size >= BLOCK:
                yield _hash_words(words)
                words, size = words[1 - LONGEST :], 0
        words.append(" ")
    yield _hash_words(words)


def _words(text: str) -> list[str]:
    """Lower case, without punctuation."""
    codes = np.frombuffer(text.lower().encode("utf-32-le", "replace"), np.uint32)
    return codes[~_is_punctuation()[codes]].tobytes().decode("utf-32-le").split()


@functools.cache
def _is_punctuation() -> np.ndarray:
    table = np.zeros(sys.maxunicode + 1, bool)
    table[:0x10000] = [unicodedata.category(chr(code))[0] in "PS" for code in range(0x10000)]
    return table


def _hash_words(words: list[str]) -> np.ndarray:
    # Python's string hash differs between processes, which is harmless: only equality within one matters.
    return np.fromiter(map(hash, words), np.int64, len(words)).view(np.uint64)


def _gram_hashes(words: np.ndarray, longest: int) -> Iterator[np.ndarray]:
    """The hashes of all 1-grams, then of all 2-grams, and so on."""
    hashes = words
    for n in range(longest):
        hashes = hashes[:-1] * _MULTIPLIER + words[n:] if n else words
        yield hashes
