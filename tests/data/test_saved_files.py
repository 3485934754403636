"""Tables, lists, labels and limits: what every reader shares."""

import gzip
import json
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest
from etils import epath

from lmscale.data import reading, tables
from lmscale.data.answers import check_classes
from lmscale.data.cells import list_in
from lmscale.data.json_records import has_entries, json_entries
from lmscale.data.lexicon import Lexicon
from lmscale.data.numbers import parse_numbers
from lmscale.data.parallel_text import ParallelText
from lmscale.errors import UserError

ROWS = [{"text": 'a, "b"', "label": "1"}, {"text": "c", "label": "0"}]


@pytest.fixture
def saved(tmp_path):
    def save(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return epath.Path(tmp_path / name)

    return save


def read(path):
    return [row.fields for row in tables.read_rows(path, likely=("text", "label"))]


@pytest.mark.parametrize(
    "content",
    [
        'Reviews, March\ntext,label\n"a, ""b""",1\nc,0\n',
        'Details;Values\ntext;label\n"a, ""b""";1\nc;0\n',
        'sep=|\ntext|label\n"a, ""b"""|1\nc|0\n',
        'text\tlabel\n"a, ""b"""\t1\t\nc\t0\n',
        'text,label\n"a, ""b""",1\n\ufefftext,label\nc,0\n',
        ',text,label\n0,"a, ""b""",1\n1,c,0\n',
    ],
)
def test_titles_joins_and_quotes_leave_the_same_rows(saved, content):
    assert read(saved("a.csv", content)) == ROWS


def test_a_likely_name_among_the_data_is_no_header(saved):
    assert len(read(saved("a.csv", "body,kind\nhello,chat\nsee below,text\nbye,chat\n"))) == 3


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text,label,note\nFine,1,\nGood, really,1,\n", "line 3: 4 columns"),
        ("a.csv", "text,label,\nGood, really,1,\n", "line 2: 4 columns"),
        ("a.csv", "text,label\na,1\nb,2\nTotal,3\n", "line 4: .*sum up"),
        ("a.csv", b"text\n" + b"fine\n" * 9000 + b"caf\xe9\n", "line 9002: not UTF-8"),
        ("a.csv.gz", gzip.compress(b"text\nfine\ncaf\xe9\n"), "line 3: not UTF-8"),
        ("a.jsonl.gz", gzip.compress(b'{"text": "a"}\n' * 99)[:-9], "Cannot read"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b", "text": "c"}', "line 2: .*'text' has two values"),
        ("a.json", '[{"text": "a"}]\n[{"text": "b"}]', "line 2: .*after its end"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_would_be_misread_is_refused(saved, name, content, message):
    with pytest.raises(UserError, match=message):
        read(saved(name, content))


@pytest.mark.parametrize(
    ("name", "opening", "piece"),
    [
        ("a.jsonl", '{"text": "', "x"),
        ("a.json", '[{"text": [', "1,\n"),
        ("a.csv", 'text,label\n"', "x\n"),
        ("a.csv", "text,label\n", '"x\n",'),
        ("entries.json", '{"data": [{"text": "', "x"),
    ],
)
def test_an_oversized_record_is_refused_before_it_is_read(saved, monkeypatch, name, opening, piece):
    monkeypatch.setattr(reading, "MAX_RECORD_CHARS", 1000)
    path = saved(name, opening + piece * 2**22)
    tracemalloc.start()
    with pytest.raises(UserError, match=r"line \d: a record has over 1,000 characters"):
        list(json_entries(path)) if name == "entries.json" else read(path)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2**20


def test_parquet_has_the_same_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "MAX_RECORD_CHARS", 1000)
    deep = "x"
    for _ in range(70):
        deep = {"in": deep}
    for table, message in (
        (pyarrow.table({"text": ["x" * 2000]}), "line 1: a record has over 1,000 bytes"),
        (pyarrow.table({"text": ["a"] * 200 + ["x" * 2000]}), "line 201: a record has over 1,000 bytes"),
        (pyarrow.table({"text": [deep]}), "nested over 64"),
        (pyarrow.table([["a"], ["b"]], names=["text", "text"]), "two columns are named 'text'"),
    ):
        pyarrow.parquet.write_table(table, tmp_path / "a.parquet", store_schema=False)
        with pytest.raises(UserError, match=message):
            read(tmp_path / "a.parquet")


def test_a_file_of_entries_may_exceed_the_limit_on_one(saved, monkeypatch):
    monkeypatch.setattr(reading, "MAX_RECORD_CHARS", 1000)
    entries = [{"title": "x" * 900, "number": n} for n in range(200)]
    path = saved("a.json", json.dumps({"version": 1.1, "data": entries, "more": [1]}))
    assert [entry for _, entry in json_entries(path)] == entries
    assert not has_entries(saved("b.json", '{"question": "data"}\n{"data": []}'))
    with pytest.raises(UserError, match="nested over 64"):
        list(json_entries(saved("c.json", '{"data": [' + '{"a":' * 5000)))


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ('["a", "it\'s"]', ["a", "it's"]),
        ("['a', \"it's\"]", ["a", "it's"]),
        ("['a' \"it's\"\n ',']", ["a", "it's", ","]),
        ("[ 0 12]", [0, 12]),
        ("[(0, 8), {'start': 9, 'end': 12}]", [[0, 8], {"start": 9, "end": 12}]),
        ("['a' ... 'z']", None),
        ("[print('run')]", None),
        ("a b", None),
    ],
)
def test_a_cell_may_spell_a_list(cell, expected):
    assert list_in(cell) == expected


@pytest.mark.parametrize("odd", ["yes.", "NaN", "#DIV/0!", "-", "-1"])
def test_a_slip_or_gap_is_no_class(odd):
    labels = ["yes", "no"] * 40 + [odd]
    with pytest.raises(UserError, match=r"^81: the label"):
        check_classes(((str(line), label) for line, label in enumerate(labels, 1)), "")


@pytest.mark.parametrize("labels", ["-1 0 1 1", "+ + + -", "C C++ C# C", "n/a n/a yes no", "1 2 3+ 3+"])
def test_unusual_classes_stay(labels):
    assert check_classes((("", label) for label in labels.split()), "") is None


def test_points_that_may_part_thousands_are_refused():
    assert parse_numbers(["2.500", "5.000"], ["a", "b"]) == [2.5, 5]
    with pytest.raises(UserError, match=r"a: '1\.500' could mean"):
        parse_numbers(["1.500", "225"], ["a", "b"])


def test_a_lexicon_matches_however_accents_and_apostrophes_are_typed():
    assert Lexicon(["Cafe\u0301", "O’Brien"]).find("Café O'Brien") == [(0, 4), (5, 12)]
    with pytest.raises(UserError, match="over 256 words"):
        Lexicon(["word " * 300])


def test_aligned_files_cannot_slip_by_a_line(saved):
    def pairs(source, target):
        return list(ParallelText.find(f"{saved('a.en', source)},{saved('a.fr', target)}", ("en", "fr")))

    expected = [("one more", "un"), ("two", "deux plus")]
    assert pairs("one\rmore\ntwo\n", "un\ndeux\rplus\n") == expected
    assert pairs("one more\rtwo\r", "un\r\ndeux plus") == expected
    with pytest.raises(UserError, match="line 2: one has an empty line"):
        pairs("one\n\ntwo\nthree\n", "un\ndeux\ntrois\n\n")
