"""Tokenizers of whole words and characters, and the spellings and glyphs of their tokens."""

import dataclasses
import shutil

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies
from matplotlib import font_manager

import lmscale
from lmscale.cli import execute
from lmscale.data.forms import Font, check_font, spellings, written_forms
from lmscale.data.subwords import train_wordpiece
from lmscale.data.tokenizer import load_tokenizer
from lmscale.data.whole_units import continuations, train_characters, train_words
from lmscale.errors import UserError
from lmscale.models.settings import ModelSettings
from tests import commands

TEXT = "the cat and the hat, 猫 and the ⋯"
WORDS, CHARACTERS = train_words([TEXT], 519), train_characters([TEXT], 1200)
GLYPHS = ModelSettings(vocab_size=1200, tied=False, input="glyphs", font="DejaVu Sans")


@hypothesis.given(strategies.text())
@hypothesis.example("  x\n\n\ty ⋯a <unk> ² … 🦉 ")
def test_no_text_is_lost(text):
    for tokenizer in (WORDS, CHARACTERS):
        (ids,) = tokenizer.encode_documents([text])
        assert tokenizer.decode(ids) == text and b"".join(tokenizer.pieces[id] for id in ids) == text.encode()


def test_the_commonest_units_get_ids_and_then_their_neighbours(tmp_path):
    WORDS.save(tmp_path)
    words = load_tokenizer(tmp_path)
    assert continuations(words)[words.encode([" and the cat"])[0]].tolist() == [False] * 3 + [True] * 3
    assert list(map(len, CHARACTERS.encode(["猫", "猪", "水"]))) == [1, 1, 3]


def test_every_token_has_its_own_form():
    for tokenizer in (WORDS, train_wordpiece([TEXT], 256)):
        assert len(np.unique(spellings(tokenizer, 12), axis=0)) == tokenizer.vocab_size
    glyphs = Font("DejaVu Sans").draw(["l", "_", "猫", "猪", "", ""])
    assert len(np.unique(glyphs, axis=0)) == 6
    assert glyphs[0].any(1).sum() > 20 > 5 > glyphs[0].any(0).sum()  # an upright stroke


def test_a_font_or_tokenizer_that_does_not_suit_is_refused(prepare, jsonl, texts):
    chinese = prepare(
        jsonl("a.jsonl", [f"{text} 猫猫" for text in texts(40)]), tokenizer="characters", vocab_size=600
    )
    with pytest.raises(UserError, match=r"no glyph for \d% of the text, such as 猫"):
        check_font(GLYPHS, chinese)
    with pytest.raises(UserError, match="neither a font file nor a family"):
        check_font(dataclasses.replace(GLYPHS, font=__file__), chinese)
    with pytest.raises(UserError, match=r"data\.tokenizer=characters"):
        written_forms(GLYPHS, WORDS)


def test_a_run_keeps_its_glyphs_and_opens_without_the_font(tmp_path):
    font = shutil.copy(font_manager.findfont("DejaVu Sans"), tmp_path)
    changes = {"model__input": "glyphs", "model__font": font, "model__tied": False, "model__context": 8}
    assert (
        execute(commands.arguments(tmp_path / "runs", train__steps=3, train__validation_tokens=64, **changes))
        == 0
    )
    shutil.move(font, tmp_path / "moved.ttf")
    model = lmscale.load(tmp_path / "runs", batch_tokens=8)
    drawn = written_forms(dataclasses.replace(model.weights.model, font="DejaVu Sans"), model.tokenizer)
    assert np.array_equal(model.weights.params["forms"], drawn)
    assert -20 < model.score([("ab", "c")])[0].logprob < 0
