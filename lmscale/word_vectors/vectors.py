"""Trained word vectors: look-up, neighbours, analogies and word2vec's file formats."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from etils import epath

from lmscale import files
from lmscale.errors import UserError
from lmscale.word_vectors.ngrams import buckets_of
from lmscale.word_vectors.settings import VectorSettings
from lmscale.word_vectors.vocabulary import fold


@dataclass(frozen=True, eq=False, repr=False)
class WordVectors:
    words: Sequence[str]  # most frequent first
    matrix: np.ndarray  # float32, a row for each word
    lowercase: bool = False
    settings: VectorSettings = field(default_factory=VectorSettings)
    ngram_rows: np.ndarray | None = None  # fastText's

    @classmethod
    def from_params(
        cls, words: Sequence[str], params: Mapping[str, np.ndarray], settings: VectorSettings, lowercase: bool
    ) -> "WordVectors":
        inputs = np.asarray(params["inputs"])
        if settings.name == "glove":
            return cls(words, (inputs + np.asarray(params["outputs"]))[:, :-1].copy(), lowercase, settings)
        if settings.name != "fasttext":
            return cls(words, inputs, lowercase, settings)
        ngram_rows, matrix = inputs[len(words) :], inputs[: len(words)].copy()
        for vector, word in zip(matrix, words, strict=True):
            buckets = buckets_of(word, settings)
            vector[:] = (vector + ngram_rows[buckets].sum(0)) / (1 + len(buckets))
        return cls(words, matrix, lowercase, settings, ngram_rows)

    def __repr__(self) -> str:
        return f"<{len(self.words):,} {self.settings.name} vectors of {self.matrix.shape[1]} values>"

    def __len__(self) -> int:
        return len(self.words)

    def __contains__(self, word: str) -> bool:
        """Whether it is in the vocabulary. fastText gives other words vectors too."""
        return self.index(word) is not None

    def __getitem__(self, word: str) -> np.ndarray:
        if (index := self.index(word)) is not None:
            return self.matrix[index]
        if self.ngram_rows is not None and (buckets := buckets_of(fold(word, self.lowercase), self.settings)):
            return self.ngram_rows[buckets].mean(0)
        raise UserError(f"{word!r} has no vector: it is not among the {len(self):,} words of the vocabulary.")

    def index(self, word: str) -> int | None:
        return self._indices.get(fold(word, self.lowercase))

    @functools.cached_property
    def _indices(self) -> dict[str, int]:
        return {word: index for index, word in enumerate(self.words)}

    @functools.cached_property
    def directions(self) -> np.ndarray:
        """`matrix` with rows of length one."""
        return _unit(self.matrix)

    def similarity(self, word: str, other: str) -> float:
        return float(_unit(self[word]) @ _unit(self[other]))

    def neighbours(self, word: str, count: int = 10) -> list[tuple[str, float]]:
        """(word, cosine), nearest first."""
        return self._nearest(self[word], [word], count)

    def analogy(self, a: str, b: str, c: str, count: int = 10) -> list[tuple[str, float]]:
        """`a` is to `b` as `c` is to these, best first."""
        return self._nearest(_unit(self[b]) - _unit(self[a]) + _unit(self[c]), [a, b, c], count)

    def _nearest(self, vector: np.ndarray, asked: Sequence[str], count: int) -> list[tuple[str, float]]:
        cosines, left_out = self.directions @ _unit(vector), set(map(self.index, asked))
        best = [i for i in np.argsort(-cosines)[: count + len(asked)].tolist() if i not in left_out]
        return [(self.words[i], float(cosines[i])) for i in best[:count]]

    def save(self, path: epath.PathLike, binary: bool = False) -> None:
        """In word2vec's text or binary format. Nine digits bring every float32 back exactly."""
        numbers = b" ".join([b"%.9g"] * self.matrix.shape[1])
        with files.writing(path) as file:
            file.write(b"%d %d\n" % self.matrix.shape)
            for word, row in zip(self.words, self.matrix.astype("<f4", copy=False), strict=True):
                file.write(
                    b"%s %s\n" % (word.encode(), row.tobytes() if binary else numbers % (*row.tolist(),))
                )


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-30)
