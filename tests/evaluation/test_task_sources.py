import gzip
import io
import json

import pyarrow
import pyarrow.parquet
import pytest

from lmscale.errors import UserError
from tests.evaluation.fakes import suite_of, write_jsonl
from tests.hub_server import hub  # noqa: F401


def parquet(questions):
    rows = [
        {"question": q, "choices": {"text": ["x", "y"], "label": ["A", "B"]}, "answerKey": "B"}
        for q in questions
    ]
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), buffer)
    return buffer.getvalue()


def test_data_is_downloaded_on_first_use_and_half_a_split_is_never_scored(hub):  # noqa: F811
    arc = {
        "ARC-Easy/test/0000.parquet": parquet(["one", "two"]),
        "ARC-Easy/test/0001.parquet": parquet(["three"]),
        "ARC-Easy/train/0000.parquet": parquet(["shown"]),
        "ARC-Easy/validation/0000.parquet": parquet(["unused"]),
        "ARC-Challenge/test/0000.parquet": parquet(["hard"]),
        "ARC-Challenge/test/0001.parquet": parquet(["harder"]),
    }
    sums = {"data/two_digit_addition.jsonl": rb'{"context": "\n\nQ: 1 plus 1?\n\nA:", "completion": " 2"}'}
    hub.publish("datasets/allenai/ai2_arc", arc, "refs/convert/parquet")
    hub.publish("datasets/EleutherAI/arithmetic", sums)
    hub.cut["ARC-Challenge/test/0001.parquet"] = 99

    def requests(name, shots=0):
        return suite_of(name, shots=(shots,), protocol="harness").requests(name, shots)

    for offline in False, True:
        hub.set_offline(offline)
        prompts = [f"Question: shown\nAnswer: y\n\nQuestion: {q}\nAnswer:" for q in ("one", "two", "three")]
        assert requests("arc_easy", 1) == [(prompt, choice) for prompt in prompts for choice in (" x", " y")]
        assert requests("arithmetic_2da") == [("Question: 1 plus 1?\nAnswer:", " 2")]
        with pytest.raises(UserError, match="Cannot download the task data allenai/ai2_arc"):
            requests("arc_challenge")
        with pytest.raises(UserError, match=r"Cannot download the task data baber/piqa.*eval\.data_dir"):
            requests("piqa")
    assert not any("validation" in name for name in hub.sent)


def lambada(folder, name, *texts):
    content = "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()
    (folder / "lambada").mkdir(exist_ok=True)
    (folder / "lambada" / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    (entry,) = suite_of("lambada", data_dir=str(folder)).entries
    return entry.protocol, len(entry.everything)


def test_an_excerpt_is_labelled_and_the_whole_file_is_preferred(tmp_path):
    assert lambada(tmp_path, "lambada_test.first1.jsonl", "a b") == ("gpt3+excerpt", 1)
    assert lambada(tmp_path, "lambada_test.jsonl.gz", "a b", "c d") == ("gpt3", 2)


def piqa(folder, labels, sol2="no"):
    write_jsonl(folder / "piqa/valid.jsonl", [{"goal": goal, "sol1": "yes", "sol2": sol2} for goal in "ab"])
    (folder / "piqa/valid-labels.lst").write_text(labels)
    return suite_of("piqa", shots=(0, 1), data_dir=str(folder))


def test_without_a_training_file_other_test_items_demonstrate_and_the_label_says_so(tmp_path):
    suite = piqa(tmp_path, "0\r\n1\r\n\r\n")
    assert {entry.protocol for entry in suite.entries} == {"gpt3+test_demonstrations"}
    assert suite.requests("piqa", 1)[0] == ("b no\n\na", " yes")


@pytest.mark.parametrize(
    ("labels", "sol2", "message"),
    [
        ("0\n", "no", "equally many rows"),
        ("0\n-1\n", "no", "valid.jsonl, line 2 .* its label -1"),
        ("0\nB\n", "no", "valid-labels.lst, 'B'"),
        ("0\n1\n", None, "line 1 .* must be texts"),
        ("0\n1\n", "\ud83d", "line 1 .* surrogates"),
    ],
)
def test_a_damaged_copy_is_refused_with_its_place(tmp_path, labels, sol2, message):
    with pytest.raises(UserError, match=message):
        piqa(tmp_path, labels, sol2)
