"""Where words and sentences start. It is read off the tokens at hand, so it costs no storage and suits any corpus."""

import re
import string
import unicodedata
from collections.abc import Callable

import numpy as np
from jaxtyping import Bool, Int

from lmscale.data.tokenizer import Tokenizer

_STOP = re.compile(r"[.!?…。！？][\"'”’)\]」』]*\s*$")
_WIDE_STOP = re.compile("[。！？]")
_TAIL = re.compile(r"\s*[.!?…,;:”’)\]」』]+|[\"']+")
_ABBREVIATION = re.compile(r"\s*([a-z]|mr|mrs|ms|dr|prof|st|mt|jr|sr|vs|fig)", re.IGNORECASE)


def _separates(character: str) -> bool:
    return character.isspace() or character in string.punctuation or unicodedata.category(character)[0] == "P"


def before(flags: np.ndarray, places: int = 1) -> np.ndarray:
    """For each token, the flag of an earlier one."""
    shifted = np.zeros_like(flags)
    shifted[..., places:] = flags[..., :-places]
    return shifted


class Boundaries:
    """Its methods take ids of any shape, with the text along the last axis; -1 is padding.

    A special token is a word of its own. Spaces and line breaks belong to what follows them.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        pieces = [*tokenizer.pieces, b""]  # the last entry is what -1 finds
        texts = [piece.decode(errors="replace") for piece in pieces]

        def table(test: Callable[[str], object]) -> np.ndarray:
            return np.array([bool(text and test(text)) for text in texts])

        self._special = ~table(bool)
        self._blank = table(str.isspace)
        # Chinese and Japanese have no spaces, so each of their characters is taken for a word, as BERT does.
        unspaced = np.array([b"\xe3" <= piece[:1] <= b"\xe9" for piece in pieces])
        self._opens = table(lambda text: _separates(text[0])) | unspaced
        self._closes = table(lambda text: _separates(text[-1]))
        self._spaced = table(lambda text: text[0].isspace())
        self._space_follows = table(lambda text: text[-1].isspace() or _WIDE_STOP.search(text))
        self._opens_line = table(lambda text: text.lstrip(" \t\r").startswith("\n"))
        self._ends_line = table(lambda text: "\n" in text.lstrip())
        self._stop = table(_STOP.search)
        self._period = table(lambda text: text.strip() == ".")
        self._tail = table(lambda text: _TAIL.fullmatch(text.rstrip()))
        self._abbreviation = table(_ABBREVIATION.fullmatch)
        self._digits = table(lambda text: text.strip().isdigit())
        # WordPiece spells 3.5 and "3. 5" alike.
        self._spaces_lost = tokenizer.decode(tokenizer.encode(["3.5"])[0]).strip() != "3.5"

    def is_text(self, ids: Int[np.ndarray, "*rows length"]) -> Bool[np.ndarray, "*rows length"]:
        """False for special tokens, the unknown token and padding."""
        return ~self._special[ids]

    def word_starts(self, ids: Int[np.ndarray, "*rows length"]) -> Bool[np.ndarray, "*rows length"]:
        """Words are cut at spaces and on both sides of punctuation. A row's first token always starts one."""
        special = self._special[ids]
        starts = (self._opens[ids] | before(self._closes[ids])) & ~before(self._blank[ids])
        starts |= special | before(special)
        starts[..., :1] = True
        return starts

    def sentence_starts(self, ids: Int[np.ndarray, "*rows length"]) -> Bool[np.ndarray, "*rows length"]:
        """After a line break, or a stop that ends no initial or title. A row's first token always starts one.

        The end token, which separates documents, is not looked for: a caller that packs documents adds it.
        """
        abbreviated = before(self._abbreviation[ids] & (self.word_starts(ids) | before(self._blank[ids])))
        stops = self._stop[ids] & ~(self._period[ids] & abbreviated)
        tail = self._tail[ids]
        stops |= before(stops) & tail  # a closing quotation mark or bracket
        starts = before(stops) & ~tail & (self._spaced[ids] | before(self._space_follows[ids]))
        if self._spaces_lost:
            starts &= ~(self._digits[ids] & before(self._digits[ids], 2))
        starts |= (self._opens_line[ids] & ~before(self._blank[ids])) | before(self._ends_line[ids])
        starts[..., :1] = True
        return starts
