"""What would make a score misleading is counted, and said."""

import pytest

from lmscale.finetuning.material import load_material
from lmscale.finetuning.settings import FileSettings, TaskSettings
from lmscale.jobs.finetune import job
from tests.finetuning.examples import material, template, write


def test_examples_that_were_trained_on_are_counted_and_left_out_of_a_clean_score(tmp_path):
    train = write(tmp_path / "train.csv", "text,label\na,yes\nb,no\n")
    dev = write(tmp_path / "dev.csv", "text,label\nc,yes\nd,no\n")
    test = write(tmp_path / "test.csv", "text,label\na,yes\ne,yes\nb,no\nf,no\n")
    found = load_material(TaskSettings(files=FileSettings(train=train, dev=dev, test=test)), template())
    assert found.notes == [
        "2 of the 4 examples in the test set are in the training set too. acc_clean is scored without them."
    ]
    scores = {score.metric: score for score in found.scores("test", ["yes", "no", "no", "no"], "test")}
    assert (scores["acc"].value, scores["acc_clean"].value, scores["acc_clean"].items) == (0.75, 0.5, 2)
    assert "acc_clean" not in [score.metric for score in found.scores("dev", ["yes", "no"], "dev")]


@pytest.mark.parametrize(
    ("task", "fields"), [("text", ("prompt", "completion")), ("span", ("question", "answer"))]
)
def test_answers_that_no_prediction_could_equal_are_counted(tmp_path, task, fields):
    rows = [dict(zip(fields, ("?", answer), strict=True)) for answer in ("abcd", "abcde")]
    rows = [row | {"context": "abcdef"} for row in rows] if task == "span" else rows
    found = material(tmp_path / "a.jsonl", rows, task, template("decoder"), answer_tokens=4)
    assert "1 of the 2 answers in the dev set are longer than a prediction may be" in found.notes[-1]


def test_an_answer_that_every_window_cuts_is_counted(tmp_path):
    rows = [{"question": "?", "context": "abcdefghijkl", "answer": answer} for answer in ("ab", "fg")]
    apart, overlapping = (
        material(tmp_path / "a.jsonl", rows, "span", template(length=10), stride=stride) for stride in (6, 3)
    )
    assert "1 of the 2 examples in the train set were cut" in apart.notes[0]
    assert not any("were cut" in note for note in overlapping.notes)


def test_a_run_is_scored_again_when_its_published_test_set_changes(tmp_path):
    def scored_with():
        return job.scored_with([job.Settings(task="conll2003", files=FileSettings(data_dir=str(tmp_path)))])

    write(tmp_path / "valid.txt", "Oslo B-LOC\n")
    found = [scored_with()]
    for tag in ("O", "B-LOC", "B-LOC"):
        write(tmp_path / "test.txt", f"Bergen {tag}\n")
        found.append(scored_with())
    assert found[0] != found[1] != found[2] == found[3]
