"""fastText's hashed character n-grams, and sums over the rows of words that have any number of them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from lmscale.word_vectors import damping
from lmscale.word_vectors.damping import take
from lmscale.word_vectors.settings import VectorSettings

TILE = 8  # rows of one word that are read together
NO_ROW = -1


def ngrams(word: str, shortest: int, longest: int) -> list[str]:
    marked = f"<{word}>"
    found = [marked[i : i + n] for n in range(shortest, longest + 1) for i in range(len(marked) - n + 1)]
    return [ngram for ngram in found if ngram not in ("<", ">")]


def fnv1a(text: str) -> int:
    """Over bytes that are sign-extended, as in fastText's code."""
    value = 2166136261
    for byte in text.encode():
        value = (value ^ (byte if byte < 128 else byte - 256)) * 16777619 & 0xFFFFFFFF
    return value


def buckets_of(word: str, settings: VectorSettings) -> list[int]:
    found = ngrams(word, settings.shortest_ngram, settings.longest_ngram)
    return [fnv1a(ngram) % settings.buckets for ngram in found]


class Spelling(NamedTuple):
    """Each word's rows of the input table, its own and then its n-grams', in tiles that NO_ROW fills up."""

    tiles: Any  # (tiles, TILE)
    first: Any  # each word's first tile
    sizes: Any  # each word's number of rows

    @classmethod
    def of(cls, words: Sequence[str], settings: VectorSettings) -> "Spelling":
        sizes, padded = np.empty(len(words), np.int32), []
        for index, word in enumerate(words):
            rows = [index, *(len(words) + bucket for bucket in buckets_of(word, settings))]
            sizes[index] = len(rows)
            padded.append(np.array(rows + [NO_ROW] * (-len(rows) % TILE), np.int32))
        tiles = -(-sizes // TILE)
        return cls(np.concatenate(padded).reshape(-1, TILE), np.cumsum(tiles, dtype=np.int32) - tiles, sizes)

    def means(self, table: Array, words: Int[Array, " n"]) -> Float[Array, "n width"]:
        def add(sums: Array, owners: Array, rows: Array, real: Array) -> Array:
            return sums.at[owners].add(sum(take(table, rows[:, i]) * real[:, i, None] for i in range(TILE)))

        sums = self._fold(words, add, jnp.zeros((len(words), table.shape[1])))
        return sums / take(self.sizes, words)[:, None]

    def add(self, table: Array, words: Int[Array, " n"], changes: Array, loads: Array) -> Array:
        """Every row of a word gets its whole change, which moves their mean by as much."""

        def load(totals: Array, owners: Array, rows: Array, real: Array) -> Array:
            return damping.add_loads(totals, rows, take(loads, owners)[:, None] * real)

        def change(table: Array, owners: Array, rows: Array, real: Array) -> Array:
            return damping.add_damped(table, rows, take(changes, owners)[:, None] * real[..., None], totals)

        totals = self._fold(words, load, damping.no_loads())
        return self._fold(words, change, table)

    def _fold(
        self, words: Array, function: Callable[[Array, Array, Array, Array], Array], start: Array
    ) -> Array:
        """Over the words' tiles, a fixed number at a time, so that one long word does not pad all the others."""
        counts = -(-take(self.sizes, words) // TILE)
        ends, piece = jnp.cumsum(counts), max(len(words) // 4, 1)

        def one(index: Array, value: Array) -> Array:
            places = index * piece + jnp.arange(piece)
            # How many words end at or before each place. A search would take several times longer.
            ended = jnp.zeros(piece + 1, jnp.int32).at[jnp.clip(ends - places[0], 0, piece)].add(1)
            owners = jnp.minimum(jnp.cumsum(ended[:-1]), len(words) - 1)
            within = jnp.minimum(places, ends[-1] - 1) - take(ends - counts, owners)
            rows = take(self.tiles, take(self.first, take(words, owners)) + within)
            real = (rows != NO_ROW) & (places < ends[-1])[:, None]
            return function(value, owners, jnp.where(real, rows, rows[:, :1]), real)

        return jax.lax.fori_loop(0, -(-ends[-1] // piece), one, start)
