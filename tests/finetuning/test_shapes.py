import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lmscale.finetuning.records import Item
from lmscale.finetuning.shapes.choice import Choice
from lmscale.finetuning.shapes.classes import Classes
from lmscale.finetuning.shapes.span import Span
from lmscale.finetuning.shapes.tags import Tags
from lmscale.finetuning.shapes.text import Generation
from tests.finetuning.examples import material, template, tokenizer

KINDS = ["bytes", "wordpiece", "bpe"]
WORDS = ["The", "old", "ferry", "Oslo", "né", "🦉", "[SEP]", "noon,", "Berg's", "zzzq"]


def item(*texts, answer=None):
    return Item("0", texts, answer, "here")


def spelt(shape, one, form):
    (example,), _ = shape.encode([one], form)
    return [
        "".join("§" if token == 256 else chr(token) for token in text["tokens"]) for text in example.texts
    ]


def test_a_decoder_gets_gpt1s_four_transformations():
    form = template("decoder")
    assert spelt(Classes(("a", "b")), item("text"), form) == ["§text="]
    assert spelt(Classes(("a", "b")), item("premise", "hypothesis"), form) == ["§premise$hypothesis="]
    assert spelt(Classes(("a", "b"), both_orders=True), item("one", "two"), form) == [
        "§one$two=",
        "§two$one=",
    ]
    assert spelt(Choice(), item("which", "x", "y"), form) == ["§which$x=", "§which$y="]
    assert form.summary == "last"


@pytest.mark.parametrize("kind", ["wordpiece", "bpe"])
@pytest.mark.parametrize("texts", [("The old ferry",), ("The old ferry", "left Oslo")])
def test_an_encoder_gets_its_tokenizers_own_template(kind, texts):
    (example,), _ = Classes(("a", "b")).encode([item(*texts)], template(kind=kind))
    wanted = tokenizer(kind).backend.encode(*texts)
    assert [example.texts[0][name].tolist() for name in ("tokens", "types")] == [wanted.ids, wanted.type_ids]


def test_the_longer_text_is_cut_first_and_the_cut_is_reported(tmp_path):
    rows = [{"text": "a" * 30, "text_pair": "bbb", "label": 0}, {"text": "a", "text_pair": "b", "label": 1}]
    found = material(tmp_path / "a.jsonl", rows, "classes", template(length=12))
    assert spelt(found.shape, found.items["train"][0], found.template) == ["§aaaaaa§bbb§"]
    assert "1 of the 2 examples in the train set were cut" in found.notes[0]


@pytest.mark.parametrize("kind", KINDS)
@given(
    words=st.lists(
        st.tuples(st.sampled_from(WORDS), st.sampled_from([" ", "  ", "\n "])), min_size=1, max_size=40
    ),
    stride=st.integers(1, 100),
    body=st.sampled_from(["encoder", "decoder"]),
    chosen=st.integers(0, 39),
)
def test_windows_cover_the_passage_and_gold_spans_map_back(kind, words, stride, body, chosen):
    chosen %= len(words)
    passage, start = ("".join(word + gap for word, gap in some) for some in (words, words[:chosen]))
    answer = "".join(word + gap for word, gap in words[chosen : chosen + 2]).rstrip()
    form, shape = template(body, kind, 32), Span(stride=stride)
    items = [item("Who?", passage, answer=((answer, len(start)),))]
    examples, _ = shape.encode(items, form)

    ((_, starts, stops),) = form.encode_with_places([passage])
    texts = [example.texts[0] for example in examples]
    seen = {place for text in texts for place in zip(text["starts"], text["stops"], strict=True)}
    assert seen >= set(zip(starts, stops, strict=True)) and max(len(text["tokens"]) for text in texts) <= 32

    taught = [example for example in examples if example.values["label"][0] != example.values["nowhere"]]
    assert taught or stride > 1
    for example in taught:
        logits = np.equal.outer(np.arange(len(example.texts[0]["tokens"])), example.values["label"]) * 1.0
        assert shape.predict(items, [example], [logits]) == [{"prediction": answer, "start": len(start)}]


def test_a_span_is_empty_only_where_that_is_allowed_and_every_window_says_so():
    items = [item("?", "abcdefghijkl")]
    examples, _ = Span(stride=6).encode(items, template(length=10))
    logits = np.zeros((2, 10, 2))
    logits[:, 0], logits[1, 4, 0], logits[1, 5, 1], logits[1, 3, 1] = (
        3,
        2,
        2,
        2.5,
    )  # no span ends before it starts

    def said(unanswerable):
        return Span(stride=6, unanswerable=unanswerable).predict(items, examples, logits)[0]["prediction"]

    assert (said(False), said(True)) == ("hi", "")
    logits[1, 0] = 1
    assert said(True) == "hi"


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("body", ["encoder", "decoder"])
def test_every_word_of_a_long_sentence_is_tagged_once(kind, body):
    words = WORDS * 3
    shape = Tags(tuple(map(str, range(len(words)))))
    items = [item(*words, answer=shape.labels)]
    examples, _ = shape.encode(items, template(body, kind, 16))
    texts = [example.texts[0] for example in examples]
    assert len(texts) > 1 and sum(np.count_nonzero(text["word"]) for text in texts) == len(words)
    logits = [np.eye(len(words))[text["tag"]] for text in texts]
    assert shape.predict(items, examples, logits) == [{"prediction": list(shape.labels)}]
    if kind == "bytes":
        assert chr(texts[0]["tokens"][texts[0]["word"] == 3][0]) == {"encoder": "f", "decoder": "y"}[body]


def test_generated_text_learns_its_answer_and_one_end_but_no_end_after_a_cut():
    items = [item("ab", answer="cd"), item("ab", answer="cdefghijk")]
    (whole, long), cut = Generation().encode(items, template("decoder", length=8))
    assert whole.texts[0]["tokens"].tolist() == list(b"ab\ncd")
    assert whole.texts[0]["targets"].tolist() == [-1, -1, *b"cd", 256]
    assert (long.texts[0]["targets"].tolist(), cut) == ([-1, -1, *b"cdefgh"], 1)


def test_large_numbers_are_learnt_standardised_and_predicted_in_their_own_units(tmp_path):
    found = material(tmp_path / "a.csv", "text;value\na;100.000,5\nb;300.000,5\n", "number")
    examples = found.examples["dev"]
    assert [example.values["label"] for example in examples] == [-1, 1]
    said = found.shape.predict(found.items["dev"], examples, np.array([[-1.0], [0.0]]))
    assert said == [{"prediction": 100_000.5}, {"prediction": 200_000.5}]
