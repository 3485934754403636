import csv
import gzip
import json
import sys

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from lmscale.data.corpus import CleaningSettings, DataSettings, check_source
from lmscale.errors import UserError
from tests.hub_server import hub  # noqa: F401


def write(path, texts):
    name = path.name.lower().removesuffix(".gz")
    records = [{"id": number, "text": text} for number, text in enumerate(texts)]
    path.parent.mkdir(parents=True, exist_ok=True)
    if name.endswith(".parquet"):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path, row_group_size=7)
    elif name.endswith((".csv", ".tsv")):
        with path.open("w", newline="") as file:
            delimiter = "," if name.endswith(".csv") else "\t"
            csv.writer(file, delimiter=delimiter).writerows([["id", "text"], *enumerate(texts)])
    elif name.endswith(".jsonl"):
        path.write_text("\n".join(json.dumps(record, ensure_ascii=False) for record in records))
    else:
        path.write_text(json.dumps(records, indent=1) if name.endswith(".json") else "\n\n".join(texts))
    if name != path.name.lower():
        path.write_bytes(gzip.compress(path.read_bytes()))
    return path


@pytest.mark.parametrize("zipped", ["", ".gz"])
@pytest.mark.parametrize("kind", ["txt", "jsonl", "JSONL", "json", "csv", "tsv", "parquet"])
def test_every_format_gives_the_same_documents(all_texts, texts, tmp_path, kind, zipped):
    expected = [*texts(30), 'two\n"lines", with\u2028marks 🦉']
    assert all_texts(write(tmp_path / f"a.{kind}{zipped}", expected), documents="paragraph") == sorted(
        expected
    )


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("unit", "expected"),
    [("file", ["a\n b\n \n\nc\n"]), ("paragraph", ["a\n b", "c"]), ("line", ["a", " b", "c"])],
)
def test_what_a_document_is_in_plain_text(prepare, sides, jsonl, tmp_path, newline, unit, expected):
    (tmp_path / "a.txt").write_text("a\n b\n \n\nc\n", "utf-8-sig", newline=newline)
    corpus = prepare(tmp_path / "a.txt", documents=unit, validation_source=str(jsonl("v.jsonl", ["v"])))
    assert list(corpus.training_texts()) == expected


def test_folders_and_globs(all_texts, texts, tmp_path):
    a, b = texts(30, "a"), texts(30, "b")
    write(tmp_path / "web, [v2]/a.jsonl.gz", a)
    write(tmp_path / "web, [v2]/deep/b.parquet", b)
    for name in "README.md", ".DS_Store", "_SUCCESS":
        (tmp_path / "web, [v2]" / name).write_text("not data")
    assert all_texts(tmp_path / "web, [v2]") == sorted(a + b)
    assert all_texts(tmp_path / "**/*.parquet") == sorted(b)


def test_a_folders_test_split_is_not_trained_on(all_texts, texts, tmp_path, monkeypatch, caplog):
    write(tmp_path / "train.jsonl", texts(30))
    write(tmp_path / "test-00.jsonl", texts(30, "test"))
    monkeypatch.chdir(tmp_path)
    assert all_texts(".") == sorted(texts(30))
    assert "test-00.jsonl" in caplog.text
    assert len(all_texts("*.jsonl")) == 60


def test_webtext_cleaning(all_texts, jsonl, texts, caplog):
    def post(text, karma=3, url="https://example.org/a"):
        return {"body": text, "karma": karma, "url": url}

    kept = [*map(post, texts(30)), post("k1", "7"), post("k2", url="http://notwikipedia.org/wikipedia.org")]
    dropped = [
        *(post("low", 2.9), post("unknown", None), post("unknown too", float("nan"))),
        *(post("wiki", url="https://EN.Wikipedia.org:443/x"), post("bare", url="wikipedia.org/x")),
        *(post("k1"), post(None), post(" \n")),
    ]
    clean = CleaningSettings("karma", drop_hosts=("wikipedia.org",), drop_duplicates=True)
    caplog.set_level("INFO")
    result = all_texts(jsonl("a.jsonl", kept + dropped), text_field="body", clean=clean)
    assert result == sorted(record["body"] for record in kept)
    assert "1 with karma below 3, 2 without karma, 2 from a listed host, 1 duplicate, 2 empty" in caplog.text


def test_a_validation_source_is_not_cleaned(prepare, sides, jsonl):
    source, held_out = jsonl("a.jsonl", [{"text": "a", "karma": 5}]), str(jsonl("v.jsonl", ["v", "v"]))
    clean = CleaningSettings("karma", drop_duplicates=True)
    assert sides(prepare(source, validation_source=held_out, clean=clean)) == [["a"], ["v", "v"]]


KARMA = {"clean": CleaningSettings("karma")}


@pytest.mark.parametrize("tokenizer", ["bytes", "sentencepiece"])
@pytest.mark.parametrize(
    ("name", "content", "settings", "message"),
    [
        ("a.txt", b"", {}, "holds no text"),
        ("a.txt", b" \n\n", {"documents": "line"}, "holds no text"),
        ("a.txt", b"hello", {}, "too little text"),
        ("a.txt", "é".encode("utf-16"), {}, "not UTF-8"),
        ("a.txt", b"x", KARMA, "needs the field 'karma'.* plain text"),
        ("a.txt.gz", gzip.compress(b"some text" * 99)[:-12], {}, "Cannot read"),
        ("a.txt.gz", b"not zipped", {}, "Cannot read"),
        ("a.parquet", b"PAR1 cut short", {}, "not a whole Parquet file"),
        ("a.jsonl", b'{"body": "x"}', {}, r"line 1: .*'text'.*\['body'\].*data\.text_field"),
        ("a.jsonl", b'{"text": "x"}\n{"text": ', {}, "line 2: invalid JSON"),
        ("a.jsonl", b'{"text": ["x"]}', {}, "line 1: 'text' holds list"),
        ("a.jsonl", rb'{"text": "\ud83e"}', {}, "line 1: .*surrogate"),
        ("a.jsonl", b'{"text": "x", "karma": 1}', KARMA, "1 with karma below 3"),
        ("a.jsonl", b'{"text": "x", "karma": "high"}', KARMA, "line 1, karma: 'high'"),
        ("a.csv", b"text;karma\nx;1.500\ny;2,5", KARMA, r"line 2, karma: '1\.500' could mean"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_names_its_cause(prepare, tmp_path, tokenizer, name, content, settings, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        prepare(tmp_path / name, tokenizer=tokenizer, **settings)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"source": "nowhere.txt"}, "'nowhere.txt' matches no file"),
        ({"source": "*.jsonl"}, "matches no file"),
        ({"source": "."}, "holds no data files"),
        ({"validation_source": "nowhere.txt"}, "matches no file"),
        ({"source": ""}, "needs a name"),
        ({"source": "0:builtin"}, "weight above 0"),
        ({"source": "2:builtin,builtin"}, "give every part a weight"),
        ({"source": "hf://owner/name"}, "hf://datasets/OWNER/NAME"),
        ({"source": "unknown://a.txt"}, "only gs:// and hf://"),
        ({"documents": "page"}, "file, paragraph or line"),
        ({"validation_share": 5}, "at most 0.5"),
        ({"vocab_size": 100}, "data.tokenizer=bytes"),
    ],
)
def test_bad_settings_fail_before_any_reading(tmp_path, monkeypatch, settings, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=message):
        check_source(DataSettings(**settings))


def test_a_prepared_tfds_data_set(all_texts, texts, tmp_path, monkeypatch):
    import tensorflow_datasets as tfds

    class Posts(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = "1.0.0"
        pkg_dir_path = tmp_path

        def _info(self):
            features = tfds.features.FeaturesDict({"text": tfds.features.Text(), "karma": np.int64})
            return tfds.core.DatasetInfo(builder=self, features=features, disable_shuffling=True)

        def _split_generators(self, manager):
            return {"train": self._generate_examples(300), "test": self._generate_examples(25)}

        def _generate_examples(self, count):
            return ((n, {"text": text, "karma": n % 6}) for n, text in enumerate(texts(count)))

    offline = tfds.download.DownloadConfig(try_download_gcs=False)
    Posts(data_dir=tmp_path, file_format="array_record").download_and_prepare(download_config=offline)
    where = {"data_dir": str(tmp_path)}
    assert all_texts("tfds:posts", **where) == sorted(texts(300))
    assert all_texts("tfds:posts@test", **where) == sorted(texts(25))
    assert all_texts("tfds:posts:1.0.0@train[:40]", **where) == sorted(texts(40))
    assert len(all_texts("tfds:posts", **where, **KARMA)) == 150
    with pytest.raises(UserError, match="has no field 'body'"):
        all_texts("tfds:posts", text_field="body", **where)
    for name in "tfds:post", "tfds:posts@dev", "tfds:", "tfds:posts@train[x]":
        with pytest.raises(UserError, match="array_record"):
            check_source(DataSettings(name, **where))
    monkeypatch.setenv("HOME", str(tmp_path))
    check_source(DataSettings("tfds:posts", data_dir="~"))
    (shard,) = tmp_path.glob("posts/1.0.0/posts-test.*")
    shard.write_bytes(shard.read_bytes()[:-70_000])
    with pytest.raises(UserError, match=r"posts-test.* is damaged"):
        all_texts("tfds:posts@test", **where)
    info = tmp_path / "posts/1.0.0/dataset_info.json"
    info.write_text(info.read_text().replace("array_record", "tfrecord"))
    with pytest.raises(UserError, match="array_record"):
        check_source(DataSettings("tfds:posts", **where))
    assert "tensorflow" not in sys.modules


def test_hub_data_sets_online_then_offline(hub, all_texts, texts, tmp_path):  # noqa: F811
    sizes = {"data/train-0.parquet": 30, "data/test-0.parquet": 21, "more/deep/a.jsonl.gz": 25}
    for name, count in sizes.items():
        write(tmp_path / name, texts(count, name))
    content = {name: (tmp_path / name).read_bytes() for name in sizes}
    for revision in "main", "refs/convert/parquet":
        hub.publish("datasets/owner/posts", content, revision)

    def count(source):
        return len(all_texts(f"hf://datasets/owner/{source}"))

    assert [count("posts/data"), count("posts/**/*.parquet")] == [30, 51]
    for revision in "main", "refs/convert/parquet", "refs%2Fconvert%2Fparquet":
        assert count(f"posts@{revision}/data/test-0.parquet") == 21
    with pytest.raises(UserError, match="matches no data file"):
        count("posts/none")
    with pytest.raises(UserError, match="Cannot download hf://datasets/owner/other: the hub has no such"):
        count("other")
    hub.set_offline(True)
    assert count("posts/data") == 30
    with pytest.raises(UserError, match="HF_HUB_OFFLINE is set"):
        count("posts")
    hub.set_offline(False)
    assert [count("posts/**/more/**/*.gz"), count("posts")] == [25, 55]
