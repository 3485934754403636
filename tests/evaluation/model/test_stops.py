import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from lmscale.data.tokenizer import ByteTokenizer, HubTokenizer, SentencePieceTokenizer
from lmscale.errors import UserError
from lmscale.evaluation.encoding import Encoder
from lmscale.evaluation.stops import STOPPED, cut, stop_table

CORPUS = ["ab. ba.\n\nQ: aab abab\n", "éa aé 中a 丰 丱"] * 20


def trained(model, pre_tokenizer, decoder, **options):
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer, backend.decoder = pre_tokenizer, decoder
    trainer = tokenizers.trainers.BpeTrainer(
        special_tokens=["<end>", "<turn>"], show_progress=False, **options
    )
    backend.train_from_iterator(CORPUS, trainer)
    return HubTokenizer(backend, 0)


@pytest.fixture(scope="module")
def byte_level():
    splitter = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    return trained(
        tokenizers.models.BPE(),
        splitter,
        tokenizers.decoders.ByteLevel(),
        initial_alphabet=splitter.alphabet(),
    )


@pytest.fixture(scope="module")
def like_gpt1():
    """Words end in a mark, and white space is dropped."""
    parts = tokenizers.pre_tokenizers.BertPreTokenizer(), tokenizers.decoders.BPEDecoder()
    return trained(tokenizers.models.BPE(end_of_word_suffix="</w>"), *parts, end_of_word_suffix="</w>")


@pytest.fixture(scope="module", params=["bytes", "sentencepiece", "byte-level"])
def tokenizer(request, byte_level):
    if request.param == "sentencepiece":
        return SentencePieceTokenizer.train(CORPUS, 285)
    return ByteTokenizer() if request.param == "bytes" else byte_level


def tokens_until_stop(tokenizer, ids, stops):
    table, state = stop_table(tokenizer, tuple(stops)), 0
    for count, token in enumerate(ids, 1):
        if (state := table[state, token]) == STOPPED:
            return count
    return None


@given(
    st.text("aab. \né中串🦉", min_size=8, max_size=30),
    st.lists(
        st.tuples(st.integers(0, 7), st.integers(1, 5), st.sampled_from(["", "a"])), min_size=1, max_size=3
    ),
)
def test_the_table_stops_where_the_decoded_text_first_holds_a_stop_string(tokenizer, text, spans):
    stops = [text[start : start + length] + extra for start, length, extra in spans]
    (ids,) = tokenizer.encode([text])
    holds = (any(stop in tokenizer.decode(ids[:count]) for stop in stops) for count in range(len(ids) + 1))
    assert tokens_until_stop(tokenizer, ids, stops) == next(
        (n for n, found in enumerate(holds) if found), None
    )


def test_a_stop_string_may_lie_inside_one_piece_or_span_two(byte_level):
    (ids,) = byte_level.encode([" abab ba"])
    assert len(ids) == 2
    assert tokens_until_stop(byte_level, ids, ["ba"]) == 1
    assert tokens_until_stop(byte_level, ids, ["b b"]) == 2
    assert cut(" abab ba", ["b b", "ba"]) == " a"


def test_special_tokens_can_be_stop_strings(byte_level):
    assert np.flatnonzero(stop_table(byte_level, ("<end>", "<turn>"))[0] == STOPPED).tolist() == [0, 1]


def test_a_stop_string_that_the_tokenizer_cannot_write_is_refused(like_gpt1):
    with pytest.raises(UserError, match=r"cannot write the stop string '\\n'"):
        stop_table(like_gpt1, (".", "\n"))
    assert tokens_until_stop(like_gpt1, like_gpt1.encode(["ab ba. ab"])[0], ["b ba"]) == 2


def test_a_continuation_keeps_the_space_that_joins_it_to_its_prompt(like_gpt1):
    assert Encoder(like_gpt1, 8, False).continuation(*like_gpt1.encode(["ab", "ba"])) == " ba"
