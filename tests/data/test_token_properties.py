"""Round trips of the trained subword tokenizers, and the rows that are cut from any stream of tokens."""

import functools
from collections import Counter

import numpy as np
import pytest
from hypothesis import assume, example, given
from hypothesis import strategies as st

from lmscale.data import builtin
from lmscale.data.corpus import PADDING, Corpus, CorpusSource
from lmscale.data.framing import Frame
from lmscale.data.parallel_corpus import TokenPairs
from lmscale.data.store import Stream
from lmscale.data.subwords import train_bpe, train_wordpiece
from lmscale.data.tokenizer import ByteTokenizer
from lmscale.data.whole_units import train_characters, train_words
from lmscale.finetuning.template import Template
from lmscale.models.settings import Execution, ModelSettings
from lmscale.objectives.causal_lm import CausalLM
from lmscale.objectives.seq2seq import Pair, pair_rows

END = 256
SPECIALS = ["<s>", "</s>", " <mask>", "<unk>", "[MASK]", "[SEP]", "##", "⋯", "\r\n", " ", "the"]
TEXTS = st.lists(st.characters(codec="utf-8") | st.sampled_from(SPECIALS)).map("".join)


@functools.cache
def trained(train):
    return train(list(builtin.prose_documents())[:10], 600)


@pytest.mark.parametrize("train", [train_bpe, train_words, train_characters])
@given(texts=st.lists(TEXTS, max_size=3))
@example(texts=["".join(SPECIALS), "", "\0\ufeff\xad"])
def test_text_survives_a_batch_and_never_becomes_a_special_token(train, texts):
    tokenizer = trained(train)
    for text, ids in zip(texts, tokenizer.encode_documents(texts), strict=True):
        assert tokenizer.decode(ids) == text
        assert tokenizer.byte_lengths[ids].sum() == len(text.encode())
        assert not set(ids.tolist()) & set(tokenizer.specials.values())


@given(st.lists(st.characters(min_codepoint=32, max_codepoint=126) | st.sampled_from("é\n\t")).map("".join))
@example("[MASK] ##a [SEP]")
def test_wordpiece_loses_only_spacing_case_and_accents(text):
    tokenizer = trained(train_wordpiece)
    (ids,) = tokenizer.encode_documents([text])
    assert "".join(tokenizer.decode(ids).split()) == "".join(text.lower().replace("é", "e").split())
    assert tokenizer.encode_documents([tokenizer.decode(ids)])[0].tolist() == ids.tolist()


@pytest.mark.parametrize("train", [train_bpe, train_words, train_characters, lambda *_: ByteTokenizer()])
@given(text=TEXTS)
def test_the_tokens_places_cover_every_character_that_shows(train, text):
    model = ModelSettings(layers=1, width=16, heads=2, context=64, vocab_size=600)
    ((ids, starts, stops),) = Template(model, trained(train), 64).encode_with_places([text])
    covered = {place for start, stop in zip(starts, stops, strict=True) for place in range(start, stop)}
    assert (
        {n for n, character in enumerate(text) if not character.isspace()} <= covered <= set(range(len(text)))
    )
    assert len(ids) == len(starts) and (np.diff(starts) >= 0).all()


def stream_of(sizes, first=1000):
    """Every token but the end token is there once."""
    offsets = np.cumsum([0, *(size + 1 for size in sizes)])
    tokens = np.arange(first, first + offsets[-1], dtype=np.uint16)
    tokens[offsets[:-1]] = END
    return Stream(tokens, offsets, len(tokens))


@given(
    st.lists(st.integers(1, 30), min_size=1, max_size=20),
    st.integers(1, 24),
    st.integers(0, 3),
    st.integers(0, 99),
)
def test_an_epoch_of_rows_predicts_each_token_once_from_its_own_document(sizes, length, epoch, seed):
    stream = stream_of(sizes)
    assume(count := (len(stream.tokens) - 1) // length)
    corpus = Corpus(ByteTokenizer(), "", (CorpusSource("a", 1, len(stream.tokens)),), (stream,), (stream,))
    rows = corpus.train_rows(seed, length, epoch * count + np.arange(count))
    wanted = stream.tokens[1 : len(stream.tokens) - corpus.remainder(length)]
    assert Counter(rows[:, 1:].ravel().tolist()) == Counter(wanted.tolist())
    held_out = corpus.validation_rows(length)[:, 1:]
    assert held_out[held_out != PADDING].tolist() == stream.tokens[1:].tolist()

    batch = CausalLM(ModelSettings(), Execution(), 257, END).make_batch(rows)
    assert batch["segments"].max() <= corpus.most_documents_in_a_row(length)
    for inputs, segments, positions in zip(
        batch["inputs"], batch["segments"], batch["positions"], strict=True
    ):
        for own in (segments == segment for segment in np.unique(segments)):
            text = inputs[own][inputs[own] != END]
            assert len(set(stream.document_at(text - 1000))) <= 1 and END not in inputs[own][1:]
            assert positions[own].tolist() == list(range(own.sum()))


@given(
    st.lists(st.tuples(st.integers(1, 20), st.integers(1, 20)), min_size=1, max_size=30),
    st.integers(4, 32),
    st.sampled_from([Frame((), (END,), END), Frame((257,), (END, 257), END)]),
)
def test_packed_translations_hold_each_pair_that_fits_once_and_beside_its_own_source(sizes, length, frame):
    pairs = TokenPairs(
        *(stream_of(side, first) for side, first in zip(zip(*sizes, strict=True), (1000, 5000), strict=True))
    )
    packs = pairs.packs(length, frame.overhead)
    rows = pair_rows(
        [[Pair.of(frame, *pairs[n]) for n in packs[row]] for row in range(len(packs))], length, length
    )
    found = [
        (
            read[(own == segment) & (read >= 1000)].tolist(),
            targets[(segments == segment) & (targets >= 0)].tolist(),
        )
        for read, own, targets, segments in zip(
            rows["source"]["tokens"],
            rows["source"]["segments"],
            rows["targets"],
            rows["segments"],
            strict=True,
        )
        for segment in range(1, segments.max() + 1)
    ]
    fitting = [pairs[n] for n, both in enumerate(sizes) if max(both) + frame.overhead <= length]
    assert sorted(found) == [(source.tolist(), [*target.tolist(), END]) for source, target in fitting]
