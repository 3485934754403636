"""Text to words: counted in bounded memory, and kept in the usual token store."""

import dataclasses
import itertools
import logging
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import regex
import tokenizers
from etils import epath

from lmscale import files
from lmscale.data import sources
from lmscale.data.corpus import PADDING, Corpus
from lmscale.data.documents import read_documents
from lmscale.data.store import cached
from lmscale.data.tokenizer import HubTokenizer, load_tokenizer
from lmscale.errors import UserError
from lmscale.word_vectors.settings import WordDataSettings

logger = logging.getLogger(__name__)

VERSION = 1  # raise it whenever the same text would give other words
END, RARE = PADDING, -2  # what stands in a row for a document's end, and for a word without a vector
MOST_COUNTED = 10_000_000  # different words, which take about a gigabyte
LONGEST_WORD = 100  # characters, as in word2vec
_SPECIALS = ("<end of text>", "<rare word>")  # no word has a space
_LETTERS = regex.compile(r"\w+(?:'\w+)*")
_CHUNK = 2**22


def fold(text: str, lowercase: bool) -> str:
    """The spelling under which words are looked up."""
    text = unicodedata.normalize("NFC", text).replace("’", "'")
    return text.lower() if lowercase else text


def split_words(text: str, settings: WordDataSettings) -> list[str]:
    text = fold(text, settings.lowercase)
    return _LETTERS.findall(text) if settings.words == "letters" else text.split()


def count_words(documents: Iterable[Sequence[str]], most: int = MOST_COUNTED) -> Counter[str]:
    """Whenever there are more than `most` different words, the rarest are forgotten, as in word2vec."""
    counts, floor = Counter[str](), 0
    for words in documents:
        counts.update(words)
        while len(counts) > most:
            floor += 1
            counts = Counter({word: count for word, count in counts.items() if count > floor})
    if floor:
        logger.warning("There are over %s different words, so some rare ones may be left out.", f"{most:,}")
    return counts


class WordTokenizer(HubTokenizer):
    """Every word that may get a vector. It splits text itself, which is several times faster than its backend."""

    def __init__(self, backend: tokenizers.Tokenizer, settings: WordDataSettings) -> None:
        super().__init__(backend, end_id=0)
        self._settings, self._ids = settings, backend.get_vocab()

    def encode_documents(self, texts: Sequence[str]) -> list[np.ndarray]:
        split = (split_words(text, self._settings) for text in texts)
        return [np.fromiter(map(self._ids.get, words, itertools.repeat(1)), np.int32) for words in split]


def word_tokenizer(settings: WordDataSettings) -> WordTokenizer:
    """Counts the sources' words, unless the cache has the result."""
    located = [sources.locate(name, settings.data_dir) for name, _ in sources.parse_mixture(settings.source)]

    def build(folder: epath.Path) -> dict[str, Any]:
        logger.info("Counting the words of %s.", ", ".join(source.name for source in located))
        texts = (text for source in located for text in read_documents(source, settings, Counter()))
        counts = count_words(split_words(text, settings) for text in texts)
        words = [word for word, n in counts.items() if n >= settings.min_count and len(word) <= LONGEST_WORD]
        words = sorted(words, key=lambda word: (-counts[word], word))[: settings.vocab_size]
        ids = {word: index for index, word in enumerate([*_SPECIALS, *words])}
        HubTokenizer(tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, _SPECIALS[1])), 0).save(folder)
        return {}

    inputs = dataclasses.asdict(settings) | {"source": [source.identity for source in located]}
    folder, _ = cached(files.cache_dir(), files.fingerprint(["words", VERSION, inputs]), build)
    stored = load_tokenizer(folder)
    assert isinstance(stored, HubTokenizer)
    return WordTokenizer(stored.backend, settings)


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """The words that are frequent enough in the training text alone, most frequent first."""

    words: list[str]
    counts: np.ndarray
    ids: np.ndarray  # by token: the word's place here, RARE or END. The last entry is PADDING's.

    @classmethod
    def of(cls, corpus: Corpus, tokenizer: WordTokenizer, min_count: int) -> "Vocabulary":
        counts = np.zeros(tokenizer.vocab_size, np.int64)
        for stream in corpus.train:
            for start in range(0, len(stream.tokens), _CHUNK):
                counts += np.bincount(stream.tokens[start : start + _CHUNK], minlength=len(counts))
        counts[: len(_SPECIALS)] = 0
        tokens = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts >= min_count)]
        if len(tokens) < 2:
            raise UserError(
                f"Fewer than two words occur {min_count} times in the training text. "
                "Add text, or lower data.min_count."
            )
        ids = np.full(len(counts) + 1, RARE, np.int32)
        ids[tokens], ids[[0, PADDING]] = np.arange(len(tokens)), END
        return cls(
            [str(tokenizer.backend.id_to_token(token)) for token in tokens.tolist()], counts[tokens], ids
        )
