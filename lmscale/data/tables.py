"""The one reader of users' record files: JSONL, JSON arrays, CSV, TSV and Parquet, plain or gzipped."""

import contextlib
import csv
import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import IO, Any, NamedTuple

from etils import epath

from lmscale.data.numbers import parse_number, parse_numbers
from lmscale.errors import UserError

__all__ = ["Row", "open_text", "parse_number", "parse_numbers", "read_rows", "record_format"]

MAX_RECORD_CHARS = 32 * 2**20
MAX_NESTING = 64
HEADER_SEARCH_LINES = 30

_FORMATS = {
    "jsonl": "json",
    "ndjson": "json",
    "json": "json",
    "csv": "csv",
    "tsv": "tsv",
    "parquet": "parquet",
}
_QUOTED_CELL = re.compile(r'"(?:[^"]|"")*+"')


class Row(NamedTuple):
    line: int  # where the record starts, from 1; its number in Parquet
    fields: Mapping[str, Any]


def record_format(path: epath.PathLike) -> str | None:
    """json, csv, tsv or parquet, by the file's name; None for anything else."""
    return _FORMATS.get(epath.Path(epath.Path(path).name.lower().removesuffix(".gz")).suffix[1:])


def read_rows(path: epath.PathLike, required: Sequence[str] = ()) -> Iterator[Row]:
    """Streams records that all have the `required` fields, spelt as given whatever their case in the file."""
    path = epath.Path(path)
    kind = record_format(path)
    if kind == "json":
        rows = _json_rows(path)
    elif kind == "parquet":
        rows = _parquet_rows(path)
    else:
        rows = _delimited_rows(path, required)
    for row in rows:
        missing = [name for name in required if name not in row.fields]
        yield _respell(row, missing, path) if missing else row


def _fold(name: str) -> str:
    return " ".join(name.split()).casefold()


def _respell(row: Row, names: Sequence[str], path: epath.Path) -> Row:
    spelling = {}
    for name in names:
        matches = [key for key in row.fields if _fold(key) == _fold(name)]
        if len(matches) != 1:
            raise UserError(
                f"{path}, line {row.line}: needs one field named {name!r}, but has {str(list(row.fields))[:200]}."
            )
        spelling[matches[0]] = name
    return Row(row.line, {spelling.get(key, key): value for key, value in row.fields.items()})


@contextlib.contextmanager
def _open_bytes(path: epath.Path) -> Iterator[Any]:
    try:
        with path.open("rb") as file:
            yield gzip.GzipFile(fileobj=file) if path.name.lower().endswith(".gz") else file
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from error


@contextlib.contextmanager
def open_text(path: epath.Path) -> Iterator[IO[str]]:
    """UTF-8 text with any line ends turned into \\n."""
    try:
        with _open_bytes(path) as file:
            yield io.TextIOWrapper(file, encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(
            f"{path} is not UTF-8 text ({error.reason}). Save it as UTF-8, plain or as .gz."
        ) from error


def _too_long(path: epath.Path, line: int) -> UserError:
    return UserError(f"{path}, line {line}: a record has over {MAX_RECORD_CHARS:,} characters. Split it.")


def _lines(path: epath.Path) -> Iterator[str]:
    with open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_CHARS + 1), ""), 1):
            if len(line) > MAX_RECORD_CHARS:
                raise _too_long(path, number)
            yield line


def _parquet_rows(path: epath.Path) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        with _open_bytes(path) as file:
            table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            records = (record for batch in table.iter_batches(batch_size=128) for record in batch.to_pylist())
            yield from itertools.starmap(Row, enumerate(records, 1))
    except pyarrow.ArrowException as error:
        raise UserError(f"{path} is not a whole Parquet file: {error}") from error


def _json_rows(path: epath.Path) -> Iterator[Row]:
    with open_text(path) as file:
        is_array = file.read(4096).lstrip().startswith("[")
    for line, value in _array_items(path) if is_array else _json_lines(path):
        if not isinstance(value, dict):
            raise UserError(
                f'{path}, line {line}: each record must be a JSON object, like {{"text": "..."}}.'
            )
        level: list[Any] = [value]
        for _ in range(MAX_NESTING):
            children = (c for item in level for c in (item.values() if isinstance(item, dict) else item))
            if not (level := [child for child in children if isinstance(child, dict | list)]):
                break
        else:
            raise _bad_json(path, line, RecursionError())
        yield Row(line, value)


def _bad_json(path: epath.Path, line: int, error: Exception) -> UserError:
    if isinstance(error, RecursionError):
        return UserError(f"{path}, line {line}: JSON is nested over {MAX_NESTING} levels deep. Flatten it.")
    return UserError(
        f"{path}, line {line}: invalid JSON ({getattr(error, 'msg', error)}). "
        "Write one object a line, or one array of objects."
    )


def _json_lines(path: epath.Path) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(_lines(path), 1):
        try:
            if not line.isspace():
                yield number, json.loads(line)
        except (ValueError, RecursionError) as error:
            raise _bad_json(path, number, error) from error


def _array_items(path: epath.Path) -> Iterator[tuple[int, Any]]:
    """Decodes an item at a time, so that the array need not fit in memory."""
    decode, spaces = json.JSONDecoder().raw_decode, re.compile(r"\s*")
    with open_text(path) as file:
        text, position, line = "", 0, 1

        def read_more() -> bool:
            nonlocal text, position
            if len(text) - position > MAX_RECORD_CHARS:
                raise _too_long(path, line)
            more = file.read(max(2**16, len(text) - position))
            text, position = text[position:] + more, 0
            return bool(more)

        def advance(end: int) -> str:
            """Moves to the first character from `end` that is not a space, and returns it."""
            nonlocal position, line
            while True:
                end = spaces.match(text, end).end()  # type: ignore[union-attr]
                line, position = line + text.count("\n", position, end), end
                if position < len(text) or not read_more():
                    return text[position : position + 1]
                end = 0

        mark = advance(0)
        while mark in ("[", ",") and (mark := advance(position + 1)) != "]":
            while True:
                try:
                    value, end = decode(text, position)
                    break
                except (ValueError, RecursionError) as error:
                    if isinstance(error, RecursionError) or not read_more():
                        raise _bad_json(path, line, error) from error
            yield line, value
            if (mark := advance(end)) == "[":
                break
        if mark != "]" or advance(position + 1):
            raise _bad_json(
                path, line, ValueError("the array is cut short, lacks a comma or has text after it")
            )


def _split_lines(path: epath.Path, skip: int, **dialect: Any) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not empty, each with the line on which it starts."""
    csv.field_size_limit(MAX_RECORD_CHARS)
    reader = csv.reader(itertools.islice(_lines(path), skip, None), strict=True, **dialect)
    line = skip + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = skip + reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f'{path}, line {line}: {error}. Close the quoted cell, and write " in it as "".'
        ) from error


def _find_header(path: epath.Path, required: Sequence[str]) -> tuple[int, str, str] | None:
    """The number of lines above the header, the delimiter and the header line. None for an empty file."""
    csv.field_size_limit(MAX_RECORD_CHARS)
    filled = ((skip, line) for skip, line in enumerate(_lines(path)) if line.strip(",;\t \n"))
    delimiters = ",;\t" if record_format(path) == "csv" else "\t,;"
    candidates = []
    for skip, line in itertools.islice(filled, HEADER_SEARCH_LINES):
        for delimiter in delimiters:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            names = [_fold(cell) for cell in cells if cell.strip()]
            found = sum(_fold(name) in names for name in required)
            candidates.append((found, len(names), skip, delimiter, line))
    if not candidates:
        return None
    if not required:  # a title is one cell, or is not followed by a row of its own width
        widths = {(skip, delimiter): width for _, width, skip, delimiter, _ in candidates}
        top = [c for c in candidates if c[1] > 1 and widths.get((c[2] + 1, c[3]), 0) > 1] or candidates
        return max((c for c in top if c[2] == top[0][2]), key=lambda c: c[1])[2:]
    found, _, skip, delimiter, line = max(candidates, key=lambda c: (c[0], -c[2], c[1]))
    if found < len(required):
        raise UserError(
            f"{path} needs a header row with the columns {', '.join(required)}; "
            f"line {skip + 1} has {line.strip()[:200]!r}."
        )
    return skip, delimiter, line


def _is_rectangular(rows: Iterable[tuple[int, list[str]]]) -> bool:
    try:
        return len({len(cells) for _, cells in rows}) == 1
    except UserError:
        return False


def _tsv_quoting(path: epath.Path, skip: int) -> Any:
    """Spreadsheets quote TSV cells; data sets such as GLUE leave quotes as they are, unbalanced too."""

    def literal_rows() -> Iterator[tuple[int, list[str]]]:
        return _split_lines(path, skip, delimiter="\t", quoting=csv.QUOTE_NONE)

    if _is_rectangular(literal_rows()):
        quoted = all(
            _QUOTED_CELL.fullmatch(cell) for _, cells in literal_rows() for cell in cells if '"' in cell
        )
    else:  # perhaps quoted cells hold tabs or line ends
        quoted = _is_rectangular(_split_lines(path, skip, delimiter="\t"))
    return csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE


def _delimited_rows(path: epath.Path, required: Sequence[str]) -> Iterator[Row]:
    if not (header := _find_header(path, required)):
        return
    skip, delimiter, header_line = header
    quoting = _tsv_quoting(path, skip) if delimiter == "\t" else csv.QUOTE_MINIMAL
    padded = f"{delimiter} " in header_line  # otherwise a cell's leading space is the user's text
    rows = _split_lines(path, skip, delimiter=delimiter, quoting=quoting, skipinitialspace=padded)
    names = [name.strip() for name in next(rows)[1]]
    for index, name in enumerate(names):
        if name and name in names[:index]:
            raise UserError(f"{path}, line {skip + 1}: two columns are named {name!r}. Rename one.")
    width = max(index for index, name in enumerate(names, 1) if name)
    for line, cells in rows:
        if len(cells) < width or any(cell.strip() for cell in cells[len(names) :]):
            raise UserError(
                f"{path}, line {line}: {len(cells)} columns, but the header has {width}. "
                f"Quote any cell that holds {delimiter!r}."
            )
        yield Row(line, {name: cell for name, cell in zip(names, cells, strict=False) if name})
