import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lmscale.data import reading
from lmscale.data.numbers import parse_number, parse_numbers
from lmscale.data.tables import read_rows
from lmscale.errors import UserError


def read(tmp_path, name, content, required=("name", "size")):
    (tmp_path / name).write_bytes(content.encode())
    return [dict(row.fields) for row in read_rows(tmp_path / name, required)]


@pytest.mark.parametrize(
    "content",
    [
        'name,size\n"a, b",1\nc,2\n',
        '\ufeffname,size\r\n"a, b",1\r\nc,2',
        "Name ;SIZE\na, b;1\n;\n\nc;2\n",
        "name\tsize\t\na, b\t1\t\nc\t2\t\n",
        'Results of March,\n\nname, size\n"a, b", 1\nc, 2\n',
        "sep=;\nsize;name\n1;a, b\n2;c\n",
    ],
)
def test_a_table_as_people_save_it(tmp_path, content):
    assert read(tmp_path, "a.csv", content) == [{"name": "a, b", "size": "1"}, {"name": "c", "size": "2"}]


def test_unbalanced_quotes_in_tsv_are_text(tmp_path):
    rows = read(tmp_path, "a.tsv", 'name\tsize\n"a\t1\nb" c\t2\n')
    assert [row["name"] for row in rows] == ['"a', 'b" c']


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "name,size\na,1\nb,c,2\n", "line 3: 3 columns"),
        ("a.csv", 'name,size\n"a,1\n', "line 2: .*Close the quoted cell"),
        ("a.csv", "name,size,size\na,1,2\n", "two columns are named 'size'"),
        ("a.csv", "name,bytes\na,1\n", "needs a header row with the columns name, size"),
        ("a.json", '[{"name": 1, "size": 1},\n{"name": 1, "size": 1}', "cut short"),
        ("a.tsv", 'name\tsize\n"a\t1\nb"\t2\n', "3 rows if its quotes are text, but 2"),
        ("a.json", "[1]", "must be a JSON object"),
        ("a.jsonl", '{"a":' * 99 + "1" + "}" * 99, "nested over 64"),
        ("a.json", "[" * 100_000, "nested over 64"),
    ],
    ids=lambda value: value[:20],
)
def test_a_broken_table_names_its_fault(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, name, content)


def test_an_oversized_record_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "MAX_RECORD_CHARS", 100)
    with pytest.raises(UserError, match="line 1: a record has over 100 characters"):
        read(tmp_path, "a.jsonl", json.dumps({"name": "x" * 200, "size": 1}))


@given(
    records=st.lists(
        st.dictionaries(st.text(), st.text() | st.integers() | st.none(), max_size=3), max_size=4
    ),
    padding=st.integers(2**16 - 60, 2**16),
)
def test_a_json_array_reads_as_the_json_module_reads_it(tmp_path_factory, records, padding):
    records = [{"up to the end of the first read": "x" * (padding - 50)}, *records]
    assert read(tmp_path_factory.mktemp("array"), "a.json", json.dumps(records, indent=1), ()) == records


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1.234", " 2e3 ", "−1", 4], [1.234, 2000, -1, 4]),
        (["1.234", "2,5"], [1234, 2.5]),
        (["1,234", "1,000,000"], [1234, 1e6]),
        (["1 234,5", "1'000"], [1234.5, 1000]),
    ],
)
def test_a_column_settles_its_decimal_mark(cells, expected):
    assert parse_numbers(cells, ["here"] * len(cells)) == expected


@pytest.mark.parametrize("cell", ["1,234", "nan", "1e999", "", "5%", True, None])
def test_a_doubtful_number_is_refused(cell):
    with pytest.raises(UserError, match=r"^line 3: "):
        parse_number(cell, "line 3")


@pytest.mark.parametrize(("task", "count"), [("MRPC", 3668), ("RTE", 2490), ("STS-B", 5749)])
def test_glue_files_have_their_published_sizes(shared_data, task, count):
    assert sum(1 for _ in read_rows(shared_data / "glue" / task / "train.tsv.gz")) == count
