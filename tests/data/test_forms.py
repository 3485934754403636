"""Tokenizers of whole words and characters, and the spellings and glyphs of their tokens."""

import dataclasses

import hypothesis
import jax
import numpy as np
import pytest
from flax import linen as nn
from hypothesis import strategies

from lmscale.data.forms import Font, check_font, spellings, written_forms
from lmscale.data.subwords import train_wordpiece
from lmscale.data.tokenizer import load_tokenizer
from lmscale.data.whole_units import continuations, train_characters, train_words
from lmscale.errors import UserError
from lmscale.models.readers import GlyphCNN
from lmscale.models.settings import Execution, ModelSettings
from lmscale.models.transformer import abstract_params, encode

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


def test_a_model_reads_its_glyphs_from_its_parameters_and_needs_no_font():
    model = dataclasses.replace(GLYPHS, layers=1, width=128, positions="rotary", font="gone.ttf")
    random, tokens = np.random.default_rng(0), np.array(CHARACTERS.encode(["a", "b"]))
    params = jax.tree.map(
        lambda x: random.normal(0, 0.1, x.shape).astype("f"), nn.unbox(abstract_params(model))
    )
    params["forms"] = written_forms(GLYPHS, CHARACTERS)
    embed = jax.jit(
        lambda params: encode(model, Execution(), params, {"tokens": tokens}, trace=True)[1].embedded
    )
    glyphs = Font("DejaVu Sans").draw(["a", "b"]).reshape(2, -1)
    read = jax.jit(
        lambda reader: jax.nn.standardize(GlyphCNN(model).apply({"params": reader}, glyphs, "float32"))
    )
    np.testing.assert_allclose(embed(params)[:, 0], read(params["reader"]), atol=1e-4)
