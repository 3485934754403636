"""CSV and TSV files as people and spreadsheets save them."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from etils import epath

from lmscale.data.reading import MAX_RECORD_CHARS, MissingFieldError, read_lines
from lmscale.errors import UserError

HEADER_SEARCH_LINES = 30

_HEADER_CHARS = 2**16
_DELIMITERS = "\t;,"
_QUOTED_CELL = re.compile(r'"(?:[^"]|"")*+"')


def fold(name: str) -> str:
    """What is left of a field's name without letter case and stray spaces."""
    return " ".join(name.split()).casefold()


def _split_lines(path: epath.Path, skip: int, **dialect: Any) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not empty, each with the line on which it starts."""
    csv.field_size_limit(MAX_RECORD_CHARS)
    reader = csv.reader(itertools.islice(read_lines(path), skip, None), strict=True, **dialect)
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


def _find_header(path: epath.Path, required: Sequence[str], usual: str) -> tuple[int, str, str] | None:
    """The number of lines above the header, the delimiter and the header line. None for an empty file."""
    filled = ((skip, line) for skip, line in enumerate(read_lines(path)) if line.strip(",;\t \n"))
    lines = {skip: line[:_HEADER_CHARS] for skip, line in itertools.islice(filled, HEADER_SEARCH_LINES)}
    if not lines:
        return None

    def names(skip: int, delimiter: str) -> list[str]:
        cells = next(csv.reader([lines[skip]], delimiter=delimiter, skipinitialspace=True))
        return [fold(cell) for cell in cells if cell.strip()]

    if required:

        def match(skip: int, delimiter: str) -> tuple[int, int, int]:
            cells = names(skip, delimiter)
            return sum(fold(name) in cells for name in required), -skip, len(cells)

        skip, delimiter = max(itertools.product(lines, usual + _DELIMITERS), key=lambda place: match(*place))
        if match(skip, delimiter)[0] < len(required):
            raise MissingFieldError(
                f"{path} needs a header row with the columns {', '.join(required)}; "
                f"line {skip + 1} has {lines[skip].strip()[:200]!r}."
            )
        return skip, delimiter, lines[skip]

    # With no names to look for, the delimiter is the one that splits most lines, and a title is a lone cell.
    first, body = min(lines), [skip for skip in lines if not lines[skip].startswith("# ")]
    split = {mark: [skip for skip in body if len(names(skip, mark)) > 1] for mark in _DELIMITERS}
    delimiter = max(split, key=lambda mark: len(split[mark]))
    if split[delimiter][:1] != [first] and 2 * len(split[delimiter]) <= len(body):
        return first, usual, lines[first]
    return split[delimiter][0], delimiter, lines[split[delimiter][0]]


def _count_if_rectangular(rows: Iterable[tuple[int, list[str]]]) -> int:
    """The number of rows, or 0 unless all are equally wide."""
    try:
        widths = Counter(len(cells) for _, cells in rows)
    except UserError:
        return 0
    return widths.total() if len(widths) == 1 else 0


def _tsv_quoting(path: epath.Path, skip: int) -> Any:
    """Spreadsheets quote TSV cells; data sets such as GLUE leave quotes as they are, unbalanced too."""

    def rows(quoting: Any) -> Iterator[tuple[int, list[str]]]:
        return _split_lines(path, skip, delimiter="\t", quoting=quoting)

    literal, quoted = (_count_if_rectangular(rows(way)) for way in (csv.QUOTE_NONE, csv.QUOTE_MINIMAL))
    if literal and quoted and literal != quoted:
        raise UserError(
            f"{path} has {literal:,} rows if its quotes are text, but {quoted:,} if they enclose cells. "
            "Save it as CSV or JSONL."
        )
    if literal and quoted:
        cells = (cell for _, row in rows(csv.QUOTE_NONE) for cell in row)
        quoted = all(_QUOTED_CELL.fullmatch(cell) for cell in cells if '"' in cell)
    return csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE


def delimited_rows(
    path: epath.Path, required: Sequence[str], usual_delimiter: str
) -> Iterator[tuple[int, dict[str, Any]]]:
    if not (header := _find_header(path, required, usual_delimiter)):
        return
    skip, delimiter, header_line = header
    quoting = _tsv_quoting(path, skip) if delimiter == "\t" else csv.QUOTE_MINIMAL
    padded = f"{delimiter} " in header_line  # otherwise a cell's leading space is the user's text
    rows = _split_lines(path, skip, delimiter=delimiter, quoting=quoting, skipinitialspace=padded)
    names = [name.strip() for name in next(rows, (0, []))[1]]
    for name, count in Counter(names).items():
        if name and count > 1:
            raise UserError(f"{path}, line {skip + 1}: two columns are named {name!r}. Rename one.")
    width = max((index for index, name in enumerate(names, 1) if name), default=0)
    for line, cells in rows:
        if len(cells) < width or any(cell.strip() for cell in cells[len(names) :]):
            raise UserError(
                f"{path}, line {line}: {len(cells)} columns, but the header has {width}. "
                f"Quote any cell that holds {delimiter!r}."
            )
        yield line, {name: cell for name, cell in zip(names, cells, strict=False) if name}
