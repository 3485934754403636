"""Finding phrases and names in text that has no annotations."""

import itertools
import math
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

import regex

from lmscale.data.annotations import Spans
from lmscale.errors import UserError

MOST_WORDS = 256  # of an entry
LEAST_COUNT = 5
LEAST_ASSOCIATION = 0.4  # normalised pointwise mutual information, which is 1 for words that never part

_WORD = regex.compile(r"(?V1)[[\p{L}\p{M}\p{N}]--\p{Han}]+|[^\s_]")
_CAPITALISED = regex.compile(r"\b\p{Lu}\w+(?:[ -]\p{Lu}\w+)*")
_SENTENCE_OPENING = regex.compile(r"(?<=(?:^|[.!?:\n])[\s\"'“‘(]*)")


def _key(word: str) -> str:
    return (word if word.isascii() else unicodedata.normalize("NFC", word).replace("’", "'")).casefold()


def _words(text: str) -> list[str]:
    return [_key(word) for word in _WORD.findall(text)]


class Lexicon:
    """Matches whole words in any letter case, from left to right, the longest entry first."""

    def __init__(self, entries: Iterable[str]) -> None:
        self._entries = set()
        for entry in entries:
            if len(words := tuple(_words(entry))) > MOST_WORDS:
                raise UserError(
                    f"The lexicon's entry {entry[:60]!r} has over {MOST_WORDS} words. Give one name a line."
                )
            self._entries.add(words)
        self._beginnings = {entry[:size] for entry in self._entries for size in range(1, len(entry) + 1)}

    def find(self, text: str) -> Spans:
        matches = list(_WORD.finditer(text))
        words = tuple(_key(match[0]) for match in matches)
        spans, first = [], 0
        while first < len(words):
            end, longest = first + 1, None
            while end <= len(words) and words[first:end] in self._beginnings:
                longest = end if words[first:end] in self._entries else longest
                end += 1
            if longest:
                spans.append((matches[first].start(), matches[longest - 1].end()))
            first = longest or first + 1
        return spans


def mine_phrases(texts: Sequence[str]) -> list[str]:
    """Pairs of words that meet far more often than chance has it (Bouma, 2009), and triples made of two pairs."""
    spelt: dict[str, str] = {}  # so that a word is held once
    words = [spelt.setdefault(word, word) for text in texts for word in [*_words(text), "."]]
    counts = Counter(words)
    common = {word for word, count in counts.items() if count >= LEAST_COUNT and word[0].isalpha()}

    def association(first: str, second: str, together: int) -> float:
        return math.log(together * len(words) / (counts[first] * counts[second])) / math.log(
            len(words) / together
        )

    met = Counter(pair for pair in itertools.pairwise(words) if common.issuperset(pair))
    pairs = {
        pair for pair, n in met.items() if n >= LEAST_COUNT and association(*pair, n) >= LEAST_ASSOCIATION
    }
    triples = Counter(
        (*left, right[1])
        for left, right in itertools.pairwise(itertools.pairwise(words))
        if left in pairs and right in pairs
    )
    return sorted(map(" ".join, [*pairs, *(triple for triple, n in triples.items() if n >= LEAST_COUNT)]))


def capitalised_runs(text: str) -> Spans:
    """A stand-in for names. A sentence's first word is left out if it is alone, or the text has it in lower case."""
    spans, written = [], set(_WORD.findall(text))
    for match in _CAPITALISED.finditer(text):
        start, end = match.span()
        first = regex.split("[ -]", match[0])[0]
        if _SENTENCE_OPENING.match(text, start) and (first == match[0] or first.lower() in written):
            start += len(first) + 1
        if start < end:
            spans.append((start, end))
    return spans
