"""The order of training rows, computed from their numbers alone, so that there is no state to save."""

import functools
import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

MIXTURE_BLOCK = 256
_ROUNDS = 6


def _scramble(x: np.ndarray) -> np.ndarray:
    """SplitMix64's output function. NumPy's generators may change between releases; this cannot."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def _keys(seed: int, stream: int, counters: np.ndarray) -> np.ndarray:
    base = _scramble(_scramble(np.array([seed % 2**64], np.uint64)) + np.uint64(stream))
    return _scramble(base + counters.astype(np.uint64))


def uniform(seed: int, stream: int, rows: np.ndarray, count: int) -> np.ndarray:
    """float64 (len(rows), count) in [0, 1). A row's values follow from the seed, the stream and its number."""
    # Streams count down from the top, so that they share no keys with the order of the rows.
    keys = _keys(seed, 2**64 - 1 - stream, np.asarray(rows))[:, None] + np.arange(count, dtype=np.uint64)
    return (_scramble(keys) >> np.uint64(11)).astype(np.int64) * 2.0**-53


def shuffled(draws: np.ndarray, size: int, seed: int, stream: int) -> np.ndarray:
    """Which of `size` items each draw gets. Every epoch, a run of `size` draws, is a new permutation."""
    epochs, positions = np.divmod(draws, size)
    round_keys = _scramble(_keys(seed, stream + 1, epochs) + np.arange(_ROUNDS, dtype=np.uint64)[:, None])
    # A Feistel network permutes a grid just larger than `size`; points that land outside go round again.
    side = np.uint64(math.isqrt(size - 1) + 1)
    items = positions.astype(np.uint64)
    outside = np.arange(len(items))
    while len(outside):
        left, right = np.divmod(items[outside], side)
        for keys in round_keys[:, outside]:
            left, right = right, (left + _scramble(right + keys) % side) % side
        items[outside] = left * side + right
        outside = outside[items[outside] >= size]
    return items.astype(np.int64)


def apportion(total: int, weights: Sequence[float]) -> list[int]:
    """Splits `total` by weight, exactly up to rounding. No share ever falls as `total` grows."""
    counts, rest = [], sum(map(Fraction, weights), Fraction())
    for weight in map(Fraction, weights):
        counts.append(math.floor(total * weight / rest + Fraction(1, 2)))
        total, rest = total - counts[-1], rest - weight
    return counts


@functools.lru_cache(maxsize=64)
def _mixture_block(block: int, weights: tuple[float, ...], seed: int) -> np.ndarray:
    before, after = (np.array(apportion(n * MIXTURE_BLOCK, weights)) for n in (block, block + 1))
    slots = np.argsort(_keys(seed, 0, block * MIXTURE_BLOCK + np.arange(MIXTURE_BLOCK)))
    sources = np.repeat(np.arange(len(weights)), after - before)[slots]
    draws = np.empty(MIXTURE_BLOCK, np.int64)
    draws[np.argsort(sources, kind="stable")] = np.concatenate(list(map(np.arange, before, after)))
    return np.stack([sources, draws], axis=1)


def mixed(rows: np.ndarray, weights: tuple[float, ...], seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Each row's source, and how many rows that source gave before it.

    Every block of rows holds the sources in proportion, in its own random order, so no stride favours one.
    """
    if len(weights) == 1 or not len(rows):
        return np.zeros_like(rows), rows
    blocks, which = np.unique(rows // MIXTURE_BLOCK, return_inverse=True)
    table = np.stack([_mixture_block(int(block), weights, seed) for block in blocks])
    return table[which, rows % MIXTURE_BLOCK, 0], table[which, rows % MIXTURE_BLOCK, 1]
