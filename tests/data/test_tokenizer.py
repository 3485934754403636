import json
import random

import pytest
import sentencepiece
import tokenizers
from hypothesis import example, given
from hypothesis import strategies as st

from lmscale.data import builtin
from lmscale.data.tokenizer import (
    DESCRIPTION_FILE,
    ByteTokenizer,
    HubTokenizer,
    SentencePieceTokenizer,
    find_tokenizer,
    load_tokenizer,
)
from lmscale.errors import UserError

AWKWARD = "  x\n\n\ty  ² … 🦉 "
PROSE = list(builtin.prose_documents())[:40]


@pytest.fixture(scope="module", params=["bytes", "sentencepiece", "hub"])
def tokenizer(request):
    if request.param == "bytes":
        return ByteTokenizer()
    if request.param == "sentencepiece":
        return SentencePieceTokenizer.train(PROSE, 600)
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator(PROSE, 600, special_tokens=["<|endoftext|>"], show_progress=False)
    return HubTokenizer(tokenizers.Tokenizer.from_str(trained.to_str()), end_id=0)


@given(text=st.text(st.characters(codec="utf-8") | st.sampled_from(" \n\r\t\0▁▅⁇the")))
@example(text=AWKWARD)
@example(text="é🦉")
@example(text="▁a ▁▁ <|endoftext|><unk><0x41>\ufeff\ufffd")
def test_text_survives_and_its_bytes_are_counted(tokenizer, text):
    ids = tokenizer.encode_documents([text])[0]
    assert tokenizer.decode(ids) == text
    assert tokenizer.byte_lengths[ids].sum() == len(text.encode())
    assert tokenizer.byte_lengths[ids].all(), "no unknown or special ids"


def test_a_batch_equals_its_texts_one_at_a_time(tokenizer):
    texts = ["", "a▁b", AWKWARD, "▁", *PROSE[:3]]
    assert tokenizer.encode(texts) == [tokenizer.encode_documents([text])[0].tolist() for text in texts]
    assert tokenizer.encode([]) == []


def test_the_end_token_has_no_text(tokenizer):
    assert tokenizer.byte_lengths[tokenizer.end_id] == 0
    assert tokenizer.decode([tokenizer.end_id, *tokenizer.encode(["a"])[0]]) == "a"


def test_a_saved_tokenizer_is_found_in_a_run_folder(tokenizer, tmp_path):
    tokenizer.save(tmp_path / "tokenizer")
    loaded = find_tokenizer(str(tmp_path))
    assert (loaded.fingerprint, loaded.end_id) == (tokenizer.fingerprint, tokenizer.end_id)
    assert loaded.encode(PROSE) == tokenizer.encode(PROSE)


def test_a_newer_format_is_refused(tokenizer, tmp_path):
    tokenizer.save(tmp_path)
    description = json.loads((tmp_path / DESCRIPTION_FILE).read_text())
    (tmp_path / DESCRIPTION_FILE).write_text(json.dumps(description | {"format": description["format"] + 1}))
    with pytest.raises(UserError, match="Upgrade"):
        load_tokenizer(tmp_path)


@pytest.mark.parametrize("content", [b"", b"not a model"])
def test_a_damaged_model_is_named(tmp_path, content):
    SentencePieceTokenizer.train(PROSE[:3], 400).save(tmp_path)
    (tmp_path / "tokenizer.model").write_bytes(content)
    with pytest.raises(UserError, match=r"tokenizer\.model is missing or damaged"):
        load_tokenizer(tmp_path)


def test_every_part_of_every_long_line_trains_the_tokenizer():
    words = ["zebra", "quokka", "jackal"]
    lines = ["ab cd " * 3000 + f" {word}" * 300 + "▅" for word in words]
    tokenizer = SentencePieceTokenizer.train(lines, 300)
    assert [len(ids) for ids in tokenizer.encode([f" {word}" for word in words])] == [1, 1, 1]


def test_training_is_repeatable():
    first, second = (SentencePieceTokenizer.train(PROSE, 500) for _ in range(2))
    assert first.model_proto == second.model_proto
    assert first.vocab_size == 500


def test_a_vocabulary_too_small_for_the_alphabet_names_the_least():
    with pytest.raises(UserError, match=r"vocab_size=260 is too small.* \d+ pieces"):
        SentencePieceTokenizer.train(PROSE, 260)


def test_a_folder_without_a_tokenizer_is_named(tmp_path):
    with pytest.raises(UserError, match=r"tokenizer\.json"):
        find_tokenizer(str(tmp_path))


def test_gpt2_gives_its_published_ids(hub_model):
    tokenizer = find_tokenizer(hub_model("openai-community/gpt2"))
    assert (tokenizer.vocab_size, tokenizer.end_id) == (50257, 50256)
    assert tokenizer.encode(["Hello world"]) == [[15496, 995]]
    assert tokenizer.byte_lengths[tokenizer.encode(["é🦉"])[0]].sum() == 6


def test_a_model_that_is_cut_between_two_pieces_is_refused(tmp_path):
    tokenizer = SentencePieceTokenizer.train(["one two three"], 270)
    tokenizer.save(tmp_path)
    for size in range(len(tokenizer.model_proto) - 200, len(tokenizer.model_proto)):
        (tmp_path / "tokenizer.model").write_bytes(tokenizer.model_proto[:size])
        with pytest.raises(UserError, match="damaged"):
            load_tokenizer(tmp_path)


def test_a_long_text_gets_the_ids_that_the_library_gives_it_whole():
    rng = random.Random(0)
    text = "".join(rng.choices(["a", "bc", "é", " ", "    ", "\n", "\t"], k=20_000))
    tokenizer = SentencePieceTokenizer.train([text], 600)
    library = sentencepiece.SentencePieceProcessor(model_proto=tokenizer.model_proto)
    texts = [text, "", " " * 1000, "a" * 1000]
    assert tokenizer.encode(texts) == library.encode(texts)
