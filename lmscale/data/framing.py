"""The special tokens around an encoder-decoder's source and target, in training and in use alike."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from lmscale.data.tokenizer import Tokenizer
from lmscale.errors import UserError


@dataclass(frozen=True)
class Frame:
    """BART's: the source is `<s> text </s>`, and the decoder is given `</s> <s>` and writes `text </s>`."""

    opening: tuple[int, ...]  # of the source
    decoder_start: tuple[int, ...]  # given to the decoder, and never scored
    end: int

    @classmethod
    def of(cls, tokenizer: Tokenizer, decoder_start: tuple[int, ...] = ()) -> "Frame":
        """A tokenizer without a cls token has no `<s>`. Only an imported model has its own `decoder_start`."""
        if tokenizer.end_id is None:
            raise UserError("An encoder-decoder needs a tokenizer with an end-of-text token.")
        opening = (tokenizer.specials["cls"],) if "cls" in tokenizer.specials else ()
        return cls(opening, decoder_start or (tokenizer.end_id, *opening), tokenizer.end_id)

    @property
    def overhead(self) -> int:
        """The places in a row that a source or a target takes besides its text."""
        return max(len(self.opening) + 1, len(self.decoder_start))

    def source(self, text: ArrayLike) -> np.ndarray:
        return _joined(self.opening, text, [self.end])

    def target(self, text: ArrayLike) -> np.ndarray:
        return _joined(self.decoder_start, text, [self.end])


def _joined(*parts: ArrayLike) -> np.ndarray:
    return np.concatenate([np.asarray(part, np.int32) for part in parts])
