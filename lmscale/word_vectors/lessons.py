"""What each method learns from: rows of text, or of co-occurrences."""

import numpy as np

from lmscale.data import order
from lmscale.data.corpus import PADDING, Corpus
from lmscale.errors import UserError
from lmscale.objectives.base import Batch, Variables
from lmscale.objectives.method import HeldOut
from lmscale.word_vectors.cooccurrence import CELL, cooccurrences
from lmscale.word_vectors.glove import Glove, weight
from lmscale.word_vectors.negative_sampling import NegativeSampling, sampling_tables
from lmscale.word_vectors.ngrams import Spelling
from lmscale.word_vectors.settings import VectorSettings
from lmscale.word_vectors.vocabulary import END, Vocabulary

HELD_OUT_CELLS = 0.01
_CELLS_IN_A_SAMPLE = 16  # for the standard error


class TextLesson:
    """For CBOW, skip-gram and fastText. A token is a word of the text, before any are dropped."""

    rows_per_validation = 64

    def __init__(self, settings: VectorSettings, corpus: Corpus, vocabulary: Vocabulary, length: int) -> None:
        corpus.check_fits(length)
        self._corpus, self._ids, self._length = corpus, vocabulary.ids, length
        frozen = sampling_tables(vocabulary.counts, settings)
        if settings.name == "fasttext":
            frozen |= Spelling.of(vocabulary.words, settings)._asdict()
        self.given: Variables | None = Variables(None, frozen)
        self.objective = NegativeSampling(settings, len(vocabulary.words), len(frozen.get("tiles", ())))
        self.tokens = corpus.train_tokens
        kept = float(frozen["keep"] @ vocabulary.counts) / self.tokens
        self.flops_per_token = kept * self.objective.flops_per_word

    def rows(self, seed: int, numbers: np.ndarray) -> Batch:
        tokens = self._corpus.train_rows(seed, self._length, np.maximum(numbers, 0))[:, 1:]
        return {"words": np.where(numbers[:, None] == PADDING, END, self._ids[tokens])}

    def held_out(self, most: int) -> HeldOut:
        words = self._ids[self._corpus.validation_rows(self._length, most)[:, 1:]]
        if not (count := int(np.count_nonzero(words >= 0))):
            raise UserError("The validation text has no word of the vocabulary. Raise data.validation_share.")
        rows = {"words": words, "seed": np.arange(len(words), dtype=np.uint32)}
        return HeldOut(rows, {"val_loss": self.objective.baseline}, count)


class CountLesson:
    """For GloVe. A token is a cell of the table, and its first cells are held out."""

    rows_per_validation = 4096
    given = None

    def __init__(self, settings: VectorSettings, corpus: Corpus, vocabulary: Vocabulary, length: int) -> None:
        cells = cooccurrences(corpus, vocabulary, settings.window)
        if len(cells) < 4:
            raise UserError("Hardly any words of the vocabulary stand together. Check data.documents.")
        held = int(HELD_OUT_CELLS * len(cells)) + 1
        # A cell's mirror image has the same count, so the two stay together.
        last, following = cells[held - 1], cells[held]
        held += bool(last["word"] == following["context"] and last["context"] == following["word"])
        self._held, self._cells, self._length = cells[:held], cells[held:], length
        self.objective = Glove(settings, len(vocabulary.words))
        self.tokens, self.flops_per_token = len(self._cells), 6.0 * settings.width

    def rows(self, seed: int, numbers: np.ndarray) -> Batch:
        rows = order.shuffled(np.maximum(numbers, 0), -(-self.tokens // self._length), seed, 0)
        return _cell_rows(
            self._cells, np.where(numbers == PADDING, self.tokens, rows * self._length), self._length
        )

    def held_out(self, most: int) -> HeldOut:
        cells = self._held[:most]
        logs, weights = np.log(cells["count"], dtype=float), weight(cells["count"], self.objective.settings)
        best_constant = float(np.mean(weights * np.square(logs - np.average(logs, weights=weights))))
        rows = _cell_rows(cells, np.arange(0, len(cells), _CELLS_IN_A_SAMPLE), _CELLS_IN_A_SAMPLE)
        return HeldOut(rows, {"val_loss": best_constant}, len(cells))


def _cell_rows(cells: np.ndarray, starts: np.ndarray, length: int) -> Batch:
    rows = np.zeros((len(starts), length), CELL)
    for row, start in zip(rows, starts.tolist(), strict=True):
        part = cells[start : start + length]
        row[: len(part)] = part
    return {name: np.ascontiguousarray(rows[name]) for name in ("word", "context", "count")}
