import numpy as np
import pytest

from lmscale.data.boundaries import Boundaries
from lmscale.data.subwords import train_bpe, train_wordpiece
from lmscale.data.tokenizer import ByteTokenizer, HubTokenizer, SentencePieceTokenizer, load_tokenizer
from lmscale.errors import UserError


@pytest.mark.parametrize("train", [train_wordpiece, train_bpe])
def test_training_is_repeatable_and_survives_saving(train, texts, tmp_path):
    tokenizer = train(texts(50), 500)
    assert tokenizer.vocab_size == 500
    assert {train(texts(50), 500).fingerprint for _ in range(5)} == {tokenizer.fingerprint}
    tokenizer.save(tmp_path)
    loaded = load_tokenizer(tmp_path)
    assert (loaded.fingerprint, loaded.specials) == (tokenizer.fingerprint, tokenizer.specials)
    assert tokenizer.end_id == tokenizer.special("sep")
    assert tokenizer.encode_documents(["a [MASK] <mask> [SEP] </s>"])[0].min() > 4


def test_bpe_is_lossless(texts):
    tokenizer, text = train_bpe(texts(50), 400), "  X\n\n\ty  ² … 🦉 \x00\xad"
    (ids,) = tokenizer.encode([text])
    assert tokenizer.decode(ids) == b"".join(tokenizer.pieces[token] for token in ids).decode() == text


@pytest.mark.parametrize(("cased", "expected"), [(False, "cafe , abc"), (True, "Café , ABC")])
def test_wordpiece_normalises_as_bert_does(prepare, jsonl, texts, cased, expected):
    tokenizer = prepare(
        jsonl("a.jsonl", texts(50)), tokenizer="wordpiece", vocab_size=400, cased=cased
    ).tokenizer
    assert tokenizer.decode(tokenizer.encode(["Café,\n ABC"])[0]) == expected
    pair = tokenizer.backend.encode("a", "b")
    assert (pair.tokens, pair.type_ids) == (["[CLS]", "a", "[SEP]", "b", "[SEP]"], [0, 0, 0, 1, 1])


def test_a_vocabulary_that_would_lose_text_is_refused():
    with pytest.raises(UserError, match=r"would be \[UNK\]"):
        train_wordpiece(["".join(map(chr, range(0x4E00, 0x5200)))], 600)


def test_a_small_corpus_gives_fewer_pieces_and_says_so(prepare, jsonl, texts, caplog):
    assert prepare(jsonl("a.jsonl", texts(30)), tokenizer="sentencepiece").tokenizer.vocab_size < 8000
    assert "of the 32000 pieces" in caplog.text


SENTENCES = ["I paid 3.5 dollars, unbelievably.", " Was it (too much?)", " No!", " See p. 4 now."]


def cut(tokenizer, text, starts):
    ids = np.array(tokenizer.encode([text])[0])
    parts = np.split(ids, np.flatnonzero(starts(Boundaries(tokenizer), ids))[1:])
    return [tokenizer.decode(part).replace(" ", "").lower() for part in parts]


@pytest.mark.parametrize(
    "train", [train_wordpiece, train_bpe, SentencePieceTokenizer.train, lambda *_: ByteTokenizer()]
)
def test_every_tokenizer_gives_the_same_words_and_sentences(train, texts):
    tokenizer, text = train([*texts(50), "p p p"], 400), "".join(SENTENCES)
    assert cut(tokenizer, text, Boundaries.sentence_starts) == [s.replace(" ", "").lower() for s in SENTENCES]
    assert cut(tokenizer, SENTENCES[0], Boundaries.word_starts) == [
        "i",
        "paid",
        "3",
        ".",
        "5",
        "dollars",
        ",",
        "unbelievably",
        ".",
    ]


def test_line_breaks_and_wide_stops_end_sentences():
    found = cut(ByteTokenizer(), "a title\n\nb c\nd", Boundaries.sentence_starts)
    assert found == ["atitle", "\n\nbc", "\nd"]
    chinese = train_wordpiece(["你好。再见。"], 300)
    assert cut(chinese, "你好。再见", Boundaries.sentence_starts) == ["你好。", "再见"]


def test_words_are_those_of_berts_own_tokenizer(hub_model):
    tokenizer = HubTokenizer.from_pretrained(hub_model("google-bert/bert-base-uncased"))
    row = tokenizer.backend.encode(
        "Mr. O'Neill's unaffable hypergraphs cost $3.50 (naïvely)…", add_special_tokens=False
    )
    assert np.array_equal(Boundaries(tokenizer).word_starts(np.array(row.ids)).cumsum() - 1, row.word_ids)
