import gzip
import hashlib
import http.server
import io
import json
import os
import subprocess
import sys
import threading
import urllib.parse

import pyarrow
import pyarrow.parquet
import pytest

from lmscale.errors import UserError
from tests.evaluation.fakes import suite_of, write_jsonl

COMMIT = "b" * 40


def parquet(questions):
    rows = [
        {"question": q, "choices": {"text": ["x", "y"], "label": ["A", "B"]}, "answerKey": "B"}
        for q in questions
    ]
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), buffer)
    return buffer.getvalue()


def repository(name, revision, content):
    tree = [
        {"type": "file", "path": path, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
        for path, data in content.items()
    ]
    return {
        f"/api/datasets/{name}/revision/{revision}": json.dumps({"id": name, "sha": COMMIT}).encode(),
        f"/api/datasets/{name}/tree/{COMMIT}": json.dumps(tree).encode(),
        **{f"/datasets/{name}/resolve/{COMMIT}/{path}": data for path, data in content.items()},
    }


@pytest.fixture
def hub():
    """A loopback server that answers as the hub does. One listed file of ARC-Challenge is missing."""
    arc = {
        "ARC-Easy/test/0000.parquet": parquet(["one", "two"]),
        "ARC-Easy/test/0001.parquet": parquet(["three"]),
        "ARC-Easy/train/0000.parquet": parquet(["shown"]),
        "ARC-Easy/validation/0000.parquet": parquet(["unused"]),
        "ARC-Challenge/test/0000.parquet": parquet(["hard"]),
        "ARC-Challenge/test/0001.parquet": parquet(["harder"]),
    }
    sums = {"data/two_digit_addition.jsonl": rb'{"context": "\n\nQ: 1 plus 1?\n\nA:", "completion": " 2"}'}
    pages = repository("allenai/ai2_arc", "refs/convert/parquet", arc) | repository(
        "EleutherAI/arithmetic", "main", sums
    )
    del pages[f"/datasets/allenai/ai2_arc/resolve/{COMMIT}/ARC-Challenge/test/0001.parquet"]
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            asked.append(urllib.parse.unquote(self.path.partition("?")[0]))
            page = pages.get(urllib.parse.unquote(self.path.partition("?")[0]), b"")
            self.send_response(200 if page else 404)
            headers = {
                "Content-Length": len(page),
                "ETag": hashlib.sha1(page).hexdigest(),
                "X-Repo-Commit": COMMIT,
            }
            for name, value in headers.items():
                self.send_header(name, str(value))
            self.end_headers()
            return page

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", asked
        server.shutdown()


PRINT_REQUESTS = """
import json
from tests.evaluation.fakes import suite_of
for name, shots in ("arc_easy", 1), ("arithmetic_2da", 0), ("arc_challenge", 0), ("piqa", 0):
    try:
        print(json.dumps(suite_of(name, shots=(shots,), protocol="harness").requests(name, shots)))
    except ValueError as error:
        print(json.dumps(f"{type(error).__name__}: {error}"))
"""


def test_data_is_downloaded_on_first_use_and_half_a_split_is_never_scored(hub, tmp_path, pytestconfig):
    address, asked = hub

    def run(**variables):
        # The hub's client reads its address when it is imported.
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        environment |= {
            "HF_ENDPOINT": address,
            "HF_HOME": str(tmp_path),
            "no_proxy": "127.0.0.1",
            **variables,
        }
        command = [sys.executable, "-c", PRINT_REQUESTS]
        output = subprocess.check_output(command, env=environment, cwd=pytestconfig.rootpath)
        return list(map(json.loads, output.splitlines()))

    for easy, sums, half, absent in run(), run(HF_HUB_OFFLINE="1"):
        prompts = [f"Question: shown\nAnswer: y\n\nQuestion: {q}\nAnswer:" for q in ("one", "two", "three")]
        assert easy == [[prompt, choice] for prompt in prompts for choice in (" x", " y")]
        assert sums == [["Question: 1 plus 1?\nAnswer:", " 2"]]
        assert half.startswith("UserError: Cannot download the task data allenai/ai2_arc")
        assert absent.startswith("UserError: Cannot download the task data baber/piqa")
        assert "eval.data_dir" in absent
    assert not any("validation" in path for path in asked)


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
