"""Files that could pass for other examples than they hold."""

import json

import pytest

from lmscale.errors import UserError
from lmscale.finetuning.material import load_material
from lmscale.finetuning.settings import FileSettings, TaskSettings
from lmscale.finetuning.splits import read_splits
from lmscale.finetuning.tasks import TASKS
from tests.finetuning.examples import material, pairs, template, write

SENTENCES = [(("Anna", "left"), ("B-PER", "O")), (("Oslo", ","), ("B-LOC", "O"))]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.tsv", "tags\ttokens\tnote\nB-PER O\tAnna left\tok\nB-LOC O\tOslo ,\tok\n"),
        ("a.txt", "word tag ner\nAnna NNP B-PER\nleft VBD O\n\nOslo NNP B-LOC\n, , O\n"),
        ("a.tsv", "tokens\ttags\nAnna\tB-PER\nleft\tO\n\nOslo\tB-LOC\n,\tO\n"),
        (
            "a.tsv",
            "My names\n\n\tTag\tWord\tNote\n0\tB-PER\tAnna\tok\n1\tO\tleft\n\n2\tB-LOC\tOslo\n3\tO\t,\n",
        ),
        ("a.tsv", '"Anna"\t"B-PER"\n"left"\t"O"\n\n"Oslo"\t"B-LOC"\n","\t"O"\n'),
        ("a.tsv", "tokens\ttags\n['Anna','left']\t['B-PER','O']\n['Oslo',',']\t['B-LOC','O']\n"),
        ("a.csv", "tokens,tags\n['Anna' 'left'],['B-PER' 'O']\n\"['Oslo' ',']\",['B-LOC' 'O']\n"),
    ],
)
def test_tagged_words_in_any_layout(tmp_path, name, content):
    assert pairs(material(tmp_path / name, content, "tags")) == SENTENCES


@pytest.mark.parametrize(
    "content",
    [
        "tokens\nAnna left\nOslo ,\n",
        "tokens\ttags\nAnna left\t\nOslo ,\t\n",
        "Word\tTag\nAnna\t\nleft\t\n\nOslo\n,\n",
        "Anna\nleft\n\nOslo\n,\n",
    ],
)
def test_words_to_be_tagged_in_any_layout(tmp_path, content):
    settings = TaskSettings("tags", FileSettings(predict=write(tmp_path / "a.tsv", content)))
    items = read_splits(TASKS["tags"], settings, trains=False).items["predict"]
    assert [item.texts for item in items] == [words for words, _ in SENTENCES]


def test_tags_without_prefixes_are_read_though_an_earlier_column_has_chunks(tmp_path):
    found = material(
        tmp_path / "a.conll", "Anna NNP B-NP PER\nleft VBD B-VP O\n\nOslo NNP B-NP LOC\n", "tags"
    )
    assert set(found.shape.labels) == {"PER", "LOC", "O"}


def test_one_tag_in_lower_case_does_not_end_the_scoring_of_entities(tmp_path):
    found = material(tmp_path / "a.conll", "Anna B-PER\nBerg I-PER\nleft O\n\nEva b-per\nleft o\n", "tags")
    assert (found.shape.labels, found.metric) == (("B-PER", "I-PER", "O"), "f1")


def test_labels_are_one_however_their_characters_are_typed(tmp_path):
    found = material(tmp_path / "a.csv", "text,label\na,café\nb,cafe\u0301\nc,ｔｅａ\nd,tea\n", "classes")
    assert [answer for _, answer in pairs(found)] == ["café", "café", "tea", "tea"]


def test_a_label_that_is_a_candidates_text_is_not_taken_for_a_letter(tmp_path):
    content = 'question,choices,label\n_ cat,"[""the"", ""a""]",a\n_ sun,"[""the"", ""a""]",the\n'
    assert pairs(material(tmp_path / "a.csv", content, "choice")) == [
        (("_ cat", "the", "a"), 1),
        (("_ sun", "the", "a"), 0),
    ]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "Question,Context,Answer,Answer Start\nWho?,Anna met Anna.,Anna,9.0\n"),
        (
            "a.json",
            json.dumps(
                {
                    "data": [
                        {"question": "Who?", "context": "Anna met Anna.", "answer": "Anna", "answer_start": 9}
                    ]
                }
            ),
        ),
    ],
)
def test_an_answer_keeps_its_place(tmp_path, name, content):
    assert material(tmp_path / name, content, "span").items["dev"][0].answer == (("Anna", 9),)


def test_an_input_is_read_though_the_first_record_has_none(tmp_path):
    rows = [{"instruction": "Greet.", "output": "Hi"}, {"instruction": "Copy.", "input": "x", "output": "x"}]
    settings = TaskSettings("text", FileSettings(dev=write(tmp_path / "a.jsonl", rows)))
    items = read_splits(TASKS["text"], settings, trains=False).items["dev"]
    assert [item.texts for item in items] == [("Greet.",), ("Copy.\nx",)]


@pytest.mark.parametrize(
    ("task", "name", "content", "message"),
    [
        ("tags", "a.txt", "B-PER Anna\nO left\n", "tags seem to be in column 1"),
        ("tags", "a.txt", "1 Anna B-PER\n2 left O\n", "numbers the words"),
        ("tags", "a.csv", "sentence_id,words,labels\n0,Anna,B-PER\n0,left,O\n1,Oslo,B-LOC\n", "one word"),
        ("classes", "a.csv", "text,label\na,yes\nb,no\nc,no\nd,yes.\n", "line 5: .*nearly 'yes'"),
        ("classes", "a.csv", "text,Label,LABEL\na,1,0\nb,0,1\n", "both 'Label' and 'LABEL'"),
        ("classes", "a.jsonl", [{"text": float("nan"), "label": 1}], "line 1 .*text is empty"),
        ("classes", "a.jsonl", [{"text": "a", "label": float("nan")}], "line 1 .*label is empty"),
        ("choice", "a.csv", "question,a,b,c,label\nQ,x,,z,B\n", "line 2: .*empty candidate"),
        ("span", "a.csv", "question,context,answer,answer_start\nQ,A,A,inf\n", "line 2 .*answer_start"),
    ],
)
def test_what_would_be_misread_is_refused(tmp_path, task, name, content, message):
    with pytest.raises(UserError, match=message):
        material(tmp_path / name, content, task)


@pytest.mark.parametrize(
    ("task", "train", "dev"),
    [
        ("number", "text,label,score\na,1,9\nb,0,2\n", "text,score\nc,9\n"),
        ("choice", "context,question,a,b,label\nC,Q,x,y,A\n", "question,a,b,label\nQ,x,y,A\n"),
    ],
)
def test_the_splits_are_read_by_the_same_columns(tmp_path, task, train, dev):
    files = FileSettings(train=write(tmp_path / "a.csv", train), dev=write(tmp_path / "b.csv", dev))
    with pytest.raises(UserError, match=r"a\.csv would be read by .*, but .*b\.csv by"):
        load_material(TaskSettings(task, files), template())
