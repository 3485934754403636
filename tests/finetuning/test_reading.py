import json
import re

import pyarrow
import pyarrow.parquet
import pytest

from lmscale.errors import UserError
from lmscale.finetuning.material import load_material
from lmscale.finetuning.settings import FileSettings, TaskSettings
from lmscale.finetuning.splits import read_splits
from lmscale.finetuning.tasks import TASKS
from tests.finetuning.examples import material, pairs, template, write

_MNLI = "index promptID pairID genre sentence1_parse sentence2_parse sentence1 sentence2 label1 gold_label"
# Each task's header, a row with A and B for its texts, and what that row's label means.
GLUE = {
    "CoLA": ("", "gj04 1 * A", "acceptable"),
    "SST-2": ("sentence label", "A 0", "negative"),
    "MRPC": ("\ufeffQuality #1_ID #2_ID #1_String #2_String", "1 70 71 A B", "equivalent"),
    "STS-B": ("index genre year sentence1 sentence2 score", "0 news 2012 A B 2.500", 2.5),
    "QQP": ("id qid1 qid2 question1 question2 is_duplicate", "7 1 2 A B 0", "not_duplicate"),
    "MNLI": (_MNLI, "0 3 3n fiction (S) (S) A B entailment neutral", "neutral"),
    "QNLI": ("index question sentence label", "0 A B not_entailment", "not_entailment"),
    "RTE": ("index sentence1 sentence2 label", "0 A B entailment", "entailment"),
    "WNLI": ("index sentence1 sentence2 label", "0 A B 1", "entailment"),
}


def glue_folder(root, name, texts):
    header, row, _ = (
        str(part).replace(" ", "\t").replace("#1_", "#1 ").replace("#2_", "#2 ") for part in GLUE[name]
    )
    rows = [
        re.sub(r"\bA\b", text, row).replace("2.500", f"{2.5 + index}") for index, text in enumerate(texts)
    ]
    task = TASKS[name.lower().replace("-", "")]
    for file in task.files.values():
        write(root / name / file, "\n".join(filter(None, [header, *rows])) + "\n")
    return TaskSettings(name, FileSettings(str(root)))


@pytest.mark.parametrize("name", GLUE)
def test_glue_keeps_an_unmatched_quote_and_names_a_broken_line(tmp_path, name):
    texts = ["One.", '"Two, he said.', "Three."]
    found = load_material(glue_folder(tmp_path, name, texts), template())
    second = ("B",) if "B" in GLUE[name][1] else ()
    assert [item.texts for item in found.items["dev"]] == [(text, *second) for text in texts]
    assert found.items["train"][0].answer == GLUE[name][2]
    with pytest.raises(UserError, match=rf"train.tsv, line {3 - (name == 'CoLA')}: \d+ .*columns"):
        load_material(glue_folder(tmp_path, name, ["One.", "Two\tand\tmore", "Three."]), template())


def test_published_files_give_their_published_counts(shared_data):
    wanted = {"mrpc": 408, "cola": 1043, "rte": 277, "stsb": 1500, "sst2": 872, "squad": 1190, "wnut17": 1009}
    for name, count in {**wanted, "commonsenseqa": 1221}.items():
        found = read_splits(TASKS[name], TaskSettings(name, FileSettings(str(shared_data))), trains=False)
        assert len(found.items["dev"]) == count, name
    found = read_splits(TASKS["wnut17"], TaskSettings("wnut17", FileSettings(str(shared_data))), trains=True)
    assert [len(found.items[split]) for split in ("train", "test")] == [3394, 1287]


def test_without_files_a_task_is_read_in_the_hubs_layout(tmp_path, monkeypatch):
    for split in ("train", "validation_matched", "validation_mismatched"):
        (tmp_path / "mnli" / split).mkdir(parents=True)
        table = pyarrow.table({"premise": [split], "hypothesis": ["B"], "label": [2], "idx": [9]})
        pyarrow.parquet.write_table(table, tmp_path / "mnli" / split / "0000.parquet")
    monkeypatch.setattr("lmscale.data.downloads.Repository.download", lambda *_: tmp_path)
    found = load_material(TaskSettings("mnli", labels=("contradiction", "neutral", "entailment")), template())
    assert pairs(found, "dev_mismatched") == [(("validation_mismatched", "B"), "contradiction")]


@pytest.mark.parametrize(
    ("name", "content", "columns"),
    [
        ("a.csv", 'text,label\n"Good, really",pos\nBad,neg\n', {}),
        ("a.csv", "\ufeffMy reviews\r\n\r\nLabel;Id;Text\r\npos;1;Good, really\r\n;;\r\n neg ;2;Bad\r\n", {}),
        ("a.tsv", "Kommentar\tsentiment\nGood, really\tpos\nBad\tneg\n", {}),
        ("a.tsv", "text\tbody\tmood\nx\tGood, really\tpos\ny\tBad\tneg\n", {"text": "Body", "label": "mood"}),
        ("a.jsonl", [{"sentence": "Good, really", "label": "pos"}, {"sentence": "Bad", "label": "neg"}], {}),
    ],
)
def test_a_users_file_is_read_however_it_was_saved(tmp_path, name, content, columns):
    found = material(tmp_path / name, content, "classes", columns=columns)
    assert pairs(found) == [(("Good, really",), "pos"), (("Bad",), "neg")]
    assert found.shape.labels == ("neg", "pos")


@pytest.mark.parametrize(
    ("task", "name", "content", "message"),
    [
        ("classes", "a.csv", "Good,pos\nBad,neg\n", "header row"),
        ("classes", "a.csv", "title,body,label\na,b,1\n", "columns.text"),
        ("classes", "a.csv", "text,label\na,1\nb,\n", "line 3.*label is empty"),
        ("classes", "a.csv", "sentence2,label\na,1\nb,0\n", "columns.text"),
        ("classes", "a.csv", "text,label\n,1\n,0\n", "empty all through"),
        ("classes", "a.csv", "text,label\n", "holds no examples"),
        ("classes", "a.csv", "text,label\n" + "".join(f"a,{n}.5\n" for n in range(30)), "task=number"),
        (
            "classes",
            "a.jsonl",
            [{"text": "a", "label": 1}, {"text": ["b"], "label": 0}],
            "line 2.*not a text",
        ),
        ("rte", "a.csv", "premise,hypothesis,label\na,b,maybe\n", "line 2: the label 'maybe'"),
        ("number", "a.csv", "text,score\na,1\nb,n/a\n", "line 3"),
        ("tags", "a.conll", "Oslo B-LOC\nis\n", "line 2: 1 column"),
        ("tags", "a.jsonl", [{"tokens": ["a", "b"], "tags": ["O"]}], "2 words and 1 tags"),
        (
            "span",
            "a.csv",
            "question,context,answer\nWho?,Anna left.,Berg\n",
            "line 2.*does not have the answer",
        ),
        ("choice", "a.csv", "question,a,b,c,label\nWhich?,x,y,z,1\n", "from 0 or a number from 1"),
        ("choice", "a.csv", "question,a,b,label\n1+1,2,1,2\n0+1,2,1,1\n", "the choice's text or"),
    ],
)
def test_bad_input_is_refused_with_its_place(tmp_path, task, name, content, message):
    with pytest.raises(UserError, match=message):
        material(tmp_path / name, content, task)


def test_conll_files_and_records_give_the_same_sentences(tmp_path):
    wanted = [(("EU", "#", '"'), ("B-ORG", "O", "O")), (("Oslo",), ("B-LOC",))]
    for name, content in {
        "eng.train": '-DOCSTART- -X- O O\n\nEU NNP I-NP B-ORG\n# # O O\n" " O O\n\n\nOslo NNP I-NP B-LOC',
        "a.conll": 'EU\tB-ORG\r\n#\tO\r\n"\tO\r\n\t\r\nOslo\tB-LOC\r\n',
        "a.tsv": 'Word\tTag\nEU\tB-ORG\n#\tO\n"\tO\n\nOslo\tB-LOC\n',
        "b.tsv": 'tokens\ttags\nEU # "\tB-ORG O O\nOslo\tB-LOC\n',
        "a.jsonl": [{"tokens": words, "ner_tags": tags} for words, tags in wanted],
    }.items():
        assert pairs(material(tmp_path / name, content, "tags")) == wanted


def test_squad_2_has_questions_without_an_answer(tmp_path):
    answered = {"id": "q1", "question": "Who?", "answers": [{"text": "Anna", "answer_start": 0}]}
    impossible = {"id": "q2", "question": "Why?", "answers": [], "is_impossible": True}
    content = {
        "version": "v2.0",
        "data": [{"paragraphs": [{"context": "Anna left.", "qas": [answered, impossible]}]}],
    }
    found = material(tmp_path / "dev-v2.0.json", json.dumps(content, indent=2), "span")
    assert [(item.id, item.answer) for item in found.items["dev"]] == [("q1", (("Anna", 0),)), ("q2", ())]
    assert found.shape.unanswerable
    f1, exact = found.scores("dev", ["Anna left", ""], "dev")
    assert (f1.value, exact.value, f1.baseline) == pytest.approx((5 / 6, 0.5, 0.5))


@pytest.mark.parametrize("labels", [("0", "2"), ("1", "3"), ("A", "c"), ("x", "z")])
def test_a_choice_may_be_given_by_number_letter_or_text(tmp_path, labels):
    content = "question,option1,option2,option3,answer\nQ,x,y,,{}\nR,x,y,z,{}\n".format(*labels)
    assert pairs(material(tmp_path / "a.csv", content, "choice")) == [
        (("Q", "x", "y"), 0),
        (("R", "x", "y", "z"), 2),
    ]


def test_a_held_out_dev_set_shares_no_text_with_training(tmp_path):
    name = write(tmp_path / "a.jsonl", [{"text": f"text {n % 50}", "label": n % 2} for n in range(150)])
    found = load_material(TaskSettings(files=FileSettings(train=name)), template())
    train, dev = ({item.texts for item in found.items[split]} for split in ("train", "dev"))
    assert (len(found.items["dev"]), len(dev), len(train)) == (15, 5, 45) and not train & dev


def test_a_choices_text_may_be_a_number(tmp_path):
    found = material(tmp_path / "a.csv", "question,a,b,answer\nQ,2,1,2\nR,x,y,y\n", "choice")
    assert [item.answer for item in found.items["train"]] == [0, 1]


def test_numbers_stand_for_named_labels_only_in_an_order_that_is_given(tmp_path):
    train = write(tmp_path / "a.csv", "text,label\na,yes\nb,no\n")
    files = FileSettings(train=train, dev=write(tmp_path / "b.csv", "text,label\nc,0\n"))
    with pytest.raises(UserError, match="line 2: the label '0'"):
        load_material(TaskSettings(files=files), template())
    found = load_material(TaskSettings(files=files, labels=("yes", "no")), template())
    assert pairs(found, "dev") == [(("c",), "yes")]


def test_the_test_set_does_not_decide_a_taggers_labels(tmp_path):
    train, test = write(tmp_path / "a.conll", "a O\nb B-X\n"), write(tmp_path / "b.conll", "c B-Y\n")
    with pytest.raises(UserError, match="line 1: the label 'B-Y'"):
        load_material(TaskSettings("tags", FileSettings(train=train, dev=train, test=test)), template())


def test_a_published_task_keeps_its_dev_set_when_given_other_training_examples(tmp_path):
    files = FileSettings(train=write(tmp_path / "a.csv", "text,label\na,copy\nb,upper\n"))
    assert len(load_material(TaskSettings("which_rule", files), template()).items["dev"]) == 512
