"""Each token's written form, for a model that reads those: its spelling, or its glyph in a font."""

import os
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, UInt8

from lmscale.data import order, whole_units
from lmscale.data.corpus import Corpus
from lmscale.data.tokenizer import Tokenizer
from lmscale.errors import UserError
from lmscale.models.inputs import BEGIN, CONTINUES, END, FILL, SPECIAL, pack_forms
from lmscale.models.settings import GLYPH_SIDE, ModelSettings

FONT_PIXELS = 32
MOST_LACKING = 0.01  # of the text's tokens
_SAMPLED_TOKENS = 2**20  # of each source
_PATTERN_SIDE = 6


def written_forms(model: ModelSettings, tokenizer: Tokenizer) -> np.ndarray:
    """The "forms" of the model's parameter tree."""
    if model.input == "characters":
        return pack_forms(model, spellings(tokenizer, model.word_length))
    return pack_forms(
        model, Font(model.font or "").draw(_characters(tokenizer)).reshape(tokenizer.vocab_size, -1)
    )


def spellings(tokenizer: Tokenizer, length: int) -> UInt8[np.ndarray, "vocab length"]:
    """A longer piece loses its end. A special token is spelt by its id."""

    def spell(token: int, piece: bytes, continues: bool) -> bytes:
        letters = (piece or bytes([SPECIAL]) + str(token).encode())[: length - 2]
        return bytes([CONTINUES if continues else BEGIN, *letters, END]).ljust(length, bytes([FILL]))

    spelt = map(spell, range(tokenizer.vocab_size), tokenizer.pieces, whole_units.continuations(tokenizer))
    return np.frombuffer(b"".join(spelt), np.uint8).reshape(-1, length)


class Font:
    def __init__(self, name: str) -> None:
        """A file, or the name of an installed family."""
        from matplotlib import font_manager, ft2font
        from PIL import ImageFont

        path = os.path.expanduser(name)
        try:
            if not os.path.isfile(path):
                path = font_manager.findfont(
                    font_manager.FontProperties(family=[name]), fallback_to_default=False
                )
            self._face = ImageFont.truetype(path, FONT_PIXELS)
            self._characters = set(map(chr, ft2font.FT2Font(path).get_charmap()))
        except (OSError, RuntimeError, ValueError) as error:
            raise UserError(
                f"model.font={name} is neither a font file nor a family that matplotlib knows. "
                "Give the path of a .ttf, .ttc or .otf file; `fc-list` shows those that are installed."
            ) from error

    def lacks(self, characters: Sequence[str]) -> Bool[np.ndarray, " characters"]:
        return np.array([bool(character) and character not in self._characters for character in characters])

    def draw(self, characters: Sequence[str]) -> UInt8[np.ndarray, "characters side side"]:
        """White on black. Where the font has no glyph, the character's place in the list decides a pattern."""
        from PIL import Image, ImageDraw

        squares = order.uniform(0, 0, np.arange(len(characters)), _PATTERN_SIDE**2) < 0.5
        square = np.full((GLYPH_SIDE // _PATTERN_SIDE,) * 2, 255, np.uint8)
        glyphs = np.kron(squares.reshape(-1, _PATTERN_SIDE, _PATTERN_SIDE), square)
        for glyph, character in zip(glyphs, characters, strict=True):
            if character in self._characters:
                image = Image.new("L", glyph.shape)
                ImageDraw.Draw(image).text((GLYPH_SIDE / 2,) * 2, character, 255, self._face, anchor="mm")
                glyph[:] = image
        return glyphs


def check_font(model: ModelSettings, corpus: Corpus) -> list[str]:
    """Refuses a font that does not suit the text. Otherwise returns notes on what it lacks."""
    if not model.font:
        return []
    characters = _characters(corpus.tokenizer)
    lacking = Font(model.font).lacks(characters)
    sample = np.concatenate([stream.tokens[:_SAMPLED_TOKENS] for stream in corpus.train])
    counts = np.bincount(sample, minlength=len(lacking)) * lacking
    if (share := counts.sum() / len(sample)) > MOST_LACKING:
        raise UserError(
            f"model.font={model.font} has no glyph for {share:.0%} of the text, such as {characters[counts.argmax()]}. "
            "Name a font that covers its script."
        )
    note = f"The font lacks {lacking.sum():,} characters, {share:.2%} of the text; each is drawn as its own pattern."
    return [note] * bool(lacking.any())


def _characters(tokenizer: Tokenizer) -> list[str]:
    """Empty for what has no picture: special tokens, parts of characters, spaces and control characters."""
    texts = [piece.decode(errors="ignore") for piece in tokenizer.pieces]
    if longer := next((text for text in texts if len(text) > 1), None):
        raise UserError(
            f"A glyph is one character, but the tokenizer has pieces such as {longer!r}. Set data.tokenizer=characters."
        )
    return [text.strip() if text.isprintable() else "" for text in texts]
