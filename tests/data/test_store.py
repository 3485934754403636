import hashlib
import json
import os
import shutil
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

from lmscale import files
from lmscale.data import build, documents, sources, split
from lmscale.data import corpus as corpus_module
from lmscale.data.corpus import CleaningSettings, DataSettings, prepare_corpus
from lmscale.errors import UserError


@pytest.fixture
def builds(monkeypatch):
    calls = []
    monkeypatch.setattr(corpus_module, "build", lambda *args: calls.append(args) or build.build(*args))
    return calls


def stored(tmp_path):
    (folder,) = (path for path in (tmp_path / ".store/corpora").iterdir() if path.is_dir())
    return folder


def test_the_documented_format_can_be_read_with_numpy_alone(prepare, jsonl, tmp_path):
    prepare(jsonl("a.jsonl", ["ab", "c"]), validation_source=str(jsonl("v.jsonl", ["é"])))
    folder = stored(tmp_path)
    assert np.fromfile(folder / "train-0.tokens", "<u2").tolist() == [256, 97, 98, 256, 99]
    assert np.fromfile(folder / "train-0.offsets", "<i8").tolist() == [0, 3, 5]
    manifest = json.loads((folder / "corpus.json").read_text())
    digest = hashlib.sha256((folder / "validation-0.tokens").read_bytes()).hexdigest()
    assert manifest["format"] == 1
    assert manifest["validation"] == [{"name": "validation-0", "tokens": 3, "bytes": 2, "sha256": digest}]


def test_the_same_content_is_tokenized_once_wherever_it_lies(prepare, jsonl, texts, builds):
    first, moved = prepare(jsonl("a.jsonl", texts(50))), prepare(jsonl("elsewhere/b.jsonl", texts(50)))
    assert len(builds) == 1
    assert first.fingerprint == moved.fingerprint


@pytest.mark.parametrize(
    "change",
    [
        {"tokenizer": "bytes"},
        {"tokenizer": "bpe"},
        {"vocab_size": 310},
        {"documents": "paragraph"},
        {"validation_share": 0.3},
        {"clean": CleaningSettings(drop_duplicates=True)},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_changed_setting_gives_new_tokens(prepare, texts, tmp_path, change):
    (tmp_path / "a.txt").write_text("\n".join(texts(50) * 2))
    settings = {"tokenizer": "sentencepiece", "vocab_size": 300, "documents": "line"}
    before, after = (prepare(tmp_path / "a.txt", **chosen) for chosen in (settings, settings | change))
    assert before.fingerprint != after.fingerprint


def test_a_changed_end_token_gives_new_tokens(prepare, jsonl, word_tokenizer):
    path = jsonl("a.jsonl", [f"w{number}" for number in range(5, 50)])
    assert prepare(path, tokenizer=word_tokenizer(50, "w0")).train[0].tokens[0] == 0
    assert prepare(path, tokenizer=word_tokenizer(50, "w2")).train[0].tokens[0] == 2


@pytest.mark.parametrize("rehash_below", [0, 2**24])
def test_an_edit_that_keeps_size_and_time_is_seen(all_texts, jsonl, texts, monkeypatch, rehash_below):
    monkeypatch.setattr(sources, "_REHASH_BELOW_BYTES", rehash_below)
    path = jsonl("a.jsonl", ["old", *texts(30)])
    stat = path.stat()
    assert "old" in all_texts(path)
    os.utime(jsonl("a.jsonl", ["new", *texts(30)]), ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert "new" in all_texts(path)


@pytest.mark.parametrize(
    "name", ["train-0.tokens", "validation-0.offsets", "corpus.json", "lmscale_tokenizer.json"]
)
@pytest.mark.parametrize(
    "damage",
    [
        os.remove,
        lambda path: os.truncate(path, 10),
        lambda path: path.write_bytes(bytes(path.stat().st_size)),
    ],
    ids=["gone", "cut", "zeroed"],
)
def test_a_damaged_file_is_rebuilt(all_texts, jsonl, texts, tmp_path, builds, name, damage):
    path = jsonl("a.jsonl", texts(50))
    all_texts(path)
    damage(stored(tmp_path) / name)
    assert all_texts(path) == sorted(texts(50))
    assert len(builds) == 2


def test_a_full_disk_is_reported_and_leaves_nothing(prepare, jsonl, texts, tmp_path, monkeypatch):
    def full(self):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(build.StreamWriter, "finish", full)
    with pytest.raises(UserError, match=r"No space left.*LMSCALE_CACHE"):
        prepare(jsonl("a.jsonl", texts(50)))
    assert not [path for path in (tmp_path / ".store/corpora").iterdir() if path.is_dir()]


PREPARE = """
import os, sys
from lmscale.data import corpus
source, store, ending = sys.argv[1:]
def build(*args, real=corpus.build):
    manifest = real(*args)
    print("built", flush=True)
    sys.stdin.read()
    return os._exit(9) if ending == "crash" else manifest
corpus.build = build
import logging
logging.basicConfig(stream=sys.stdout, format="%(message)s")
logging.getLogger("lmscale.files").setLevel("INFO")
print(corpus.prepare_corpus(corpus.DataSettings(source, vocab_size=300), store).fingerprint)
"""


@pytest.mark.parametrize("ending", ["finish", "crash"])
def test_a_second_process_waits_for_the_first(prepare, jsonl, texts, tmp_path, ending, pytestconfig):
    path = jsonl("a.jsonl", texts(100))

    def start(ending):
        command = [sys.executable, "-u", "-c", PREPARE, path, tmp_path / ".store", ending]
        pipe = subprocess.PIPE
        return subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, cwd=pytestconfig.rootpath)

    with start(ending) as first:
        assert first.stdout.readline() == "built\n"
        with start("finish") as second:
            waiting = second.stdout.readline()
            outputs = [process.communicate(timeout=120)[0].split() for process in (first, second)]
    fingerprint = prepare(path, tokenizer="sentencepiece", vocab_size=300).fingerprint
    assert waiting.startswith("Waiting for another process")
    assert outputs == ([[], ["built", fingerprint]] if ending == "crash" else [[fingerprint]] * 2)
    assert stored(tmp_path).suffix != ".partial"


def test_another_host_copies_tokens_from_a_shared_store(jsonl, texts, tmp_path, monkeypatch, builds):
    monkeypatch.setattr(files, "is_remote", lambda path: os.fspath(path).endswith("bucket"))
    monkeypatch.setenv("LMSCALE_CACHE", str(tmp_path / "local"))
    settings = DataSettings(str(jsonl("a.jsonl", texts(50))), vocab_size=300)
    expected = prepare_corpus(settings, tmp_path / "bucket").train_rows(0, 8, np.arange(50))
    shutil.rmtree(tmp_path / "local")
    rows = prepare_corpus(settings, tmp_path / "bucket").train_rows(0, 8, np.arange(50))
    assert np.array_equal(rows, expected)
    assert len(builds) == 1


@pytest.mark.parametrize("unit", ["file", "line"])
def test_memory_does_not_grow_with_the_corpus(prepare, texts, tmp_path, monkeypatch, unit):
    for module in documents, split:
        monkeypatch.setattr(module, "LONG_DOCUMENT_CHARS", 50_000)
    monkeypatch.setattr(build, "BATCH_CHARS_PER_CORE", 100_000 // build.CORES)
    monkeypatch.setattr(split, "_BUCKET_SHIFT", 54)
    body = texts(1, words=400)[0]
    (tmp_path / "a.txt").write_text("".join(f"{number} {body}\n" for number in range(5000)))
    tracemalloc.start()
    try:
        corpus = prepare(tmp_path / "a.txt", documents=unit)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < corpus.train_tokens / 3
