"""CSV and TSV files as people and spreadsheets save them."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from etils import epath

from lmscale.data.cells import field_key, fold
from lmscale.data.reading import MAX_RECORD_CHARS, MissingFieldError, check_size, read_lines
from lmscale.errors import UserError

HEADER_SEARCH_LINES = 30

_HEADER_CHARS = 2**16
_DELIMITERS = "\t;,"
_QUOTED_CELL = re.compile(r'"(?:[^"]|"")*+"')
_FIGURE = re.compile(r"[-+−]?[0-9][0-9.,\s]*([eE][-+]?[0-9]+)?")
_TOTALS = ("total", "totals", "grand total", "sum", "average")


class _Header(NamedTuple):
    skip: int  # lines above it
    delimiter: str
    padded: bool  # a space follows the delimiter; otherwise a cell's leading space is the user's text


def is_total(label: str) -> bool:
    """Whether a spreadsheet's row that opens so sums up the others."""
    return fold(label).rstrip(":") in _TOTALS


def split_line(line: str, delimiter: str) -> list[str]:
    csv.field_size_limit(MAX_RECORD_CHARS)
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]


def split_tabs(line: str) -> list[str]:
    """Without empty cells at the end. Quotes are text, unless only a spreadsheet would have put them so."""
    cells = line.rstrip().split("\t")
    if line.startswith('"') or '\t"' in line:
        quoted = [len(cell) > 2 and bool(_QUOTED_CELL.fullmatch(cell)) for cell in cells]
        every = len(cells) > 1 and all(own or cell == '""' for own, cell in zip(quoted, cells, strict=True))
        cells = [
            cell[1:-1].replace('""', '"')
            if every or (own and '"' in cell[1:-1] and cell.strip('"'))
            else cell
            for own, cell in zip(quoted, cells, strict=True)
        ]
    return cells


def tab_rows(path: epath.Path, widths: Sequence[int]) -> Iterator[tuple[int, list[str]]]:
    """The rows of a published layout that has no header, each after its line."""
    for number, line in enumerate(read_lines(path), 1):
        if not line.isspace():
            if len(cells := split_tabs(line)) not in widths:
                raise UserError(
                    f"{path}, line {number}: {len(cells)} tab-separated columns, not {widths[0]}. "
                    "This layout has no title or header."
                )
            yield number, cells


def delimited_rows(
    path: epath.Path, required: Sequence[str], likely: Collection[str], usual_delimiter: str, totals: bool
) -> Iterator[tuple[int, dict[str, Any]]]:
    if not (header := _find_header(path, required, likely, usual_delimiter)):
        return
    line, fields = 0, dict[str, Any]()
    for line, fields in _rows(path, header, _quoting(path, header)):
        yield line, fields
    label, *figures = [cell.strip() for cell in fields.values() if cell.strip()] or [""]
    if not totals and is_total(label) and figures and all(map(_FIGURE.fullmatch, figures)):
        raise UserError(
            f"{path}, line {line}: the last row, {label!r}, seems to sum up the others. "
            "Remove it or, if it is data, move it up."
        )


def _find_header(
    path: epath.Path, required: Sequence[str], likely: Collection[str], usual: str
) -> _Header | None:
    """None for an empty file."""
    filled = ((skip, line) for skip, line in enumerate(read_lines(path)) if line.strip('",;\t \n'))
    lines = {skip: line[:_HEADER_CHARS] for skip, line in itertools.islice(filled, HEADER_SEARCH_LINES)}
    delimiters = usual + _DELIMITERS
    if told := re.match(f"sep=([{_DELIMITERS}|])", lines.get(0, "")):  # Excel's own way
        delimiters = usual = told[1]
        del lines[0]
    if not lines:
        return None
    names = {
        (skip, mark): [field_key(cell) for cell in split_line(lines[skip], mark) if cell]
        for skip, mark in itertools.product(lines, delimiters)
    }
    wanted = set(map(field_key, required or likely))
    found = {place: len(wanted.intersection(cells)) for place, cells in names.items()}
    skip, mark = max(names, key=lambda place: (found[place], -place[0], len(names[place])))
    if required and found[skip, mark] < len(wanted):
        raise MissingFieldError(
            f"{path} needs a header row with the columns {', '.join(required)}; "
            f"line {skip + 1} has {lines[skip].strip()[:200]!r}."
        )
    # A row of data may hold one likely name by chance, so that counts only at the top or below a gap.
    if not required and found[skip, mark] < (1 if lines.get(skip - 1, "#").startswith("#") else 2):
        # The delimiter is then the one that splits most lines, and a title is a lone cell.
        first, body = min(lines), [skip for skip in lines if not lines[skip].startswith("# ")]
        marks = usual if told else _DELIMITERS
        split = {mark: [skip for skip in body if len(names[skip, mark]) > 1] for mark in marks}
        mark = max(split, key=lambda mark: len(split[mark]))
        is_split = split[mark][:1] == [first] or 2 * len(split[mark]) > len(body)
        skip, mark = (split[mark][0], mark) if is_split else (first, usual)
    return _Header(skip, mark, f"{mark} " in lines[skip])


def _quoting(path: epath.Path, header: _Header) -> Any:
    """Spreadsheets quote TSV cells; data sets such as GLUE leave quotes as they are, unbalanced too."""
    if header.delimiter != "\t":
        return csv.QUOTE_MINIMAL
    opening = re.compile(r'(?:^|\t) *"')
    if not any('"' in line and opening.search(line) for line in read_lines(path)):
        return csv.QUOTE_NONE

    def count(quoting: Any) -> int:
        """Of the rows with the header, or 0 unless all fit it."""
        try:
            return 1 + sum(1 for _ in _rows(path, header, quoting))
        except UserError:
            return 0

    literal, quoted = count(csv.QUOTE_NONE), count(csv.QUOTE_MINIMAL)
    if literal and quoted and literal != quoted:
        raise UserError(
            f"{path} has {literal:,} rows if its quotes are text, but {quoted:,} if they enclose cells. "
            "Save it as CSV or JSONL."
        )
    if literal and quoted:
        cells = (cell for _, row in _cells(path, header, csv.QUOTE_NONE) for cell in row)
        quoted = all(_QUOTED_CELL.fullmatch(cell) for cell in cells if '"' in cell)
    return csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE


def _cells(path: epath.Path, header: _Header, quoting: Any) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not empty, each after the line on which it starts."""
    line, size = header.skip + 1, 0

    def lines() -> Iterator[str]:
        nonlocal size
        for text in itertools.islice(read_lines(path), header.skip, None):
            check_size(size := size + len(text), path, line)
            yield text

    csv.field_size_limit(MAX_RECORD_CHARS)
    reader = csv.reader(
        lines(), delimiter=header.delimiter, quoting=quoting, skipinitialspace=header.padded, strict=True
    )
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line, size = header.skip + reader.line_num + 1, 0
    except csv.Error as error:
        raise UserError(
            f'{path}, line {line}: {error}. Close the quoted cell, and write " in it as "".'
        ) from error


def _rows(path: epath.Path, header: _Header, quoting: Any) -> Iterator[tuple[int, dict[str, Any]]]:
    rows = _cells(path, header, quoting)
    titles = next(rows, (0, []))[1]
    names = [name.strip() for name in titles]
    for name, count in Counter(names).items():
        if name and count > 1:
            raise UserError(f"{path}, line {header.skip + 1}: two columns are named {name!r}. Rename one.")
    width = max((index for index, name in enumerate(names, 1) if name), default=0)

    def misfit(line: int, count: int) -> UserError:
        fix = f"Quote any cell that holds {header.delimiter!r}, and name every column"
        return UserError(
            f"{path}, line {line}: {count} columns, but the header has {width}. "
            f"{fix if count > width else 'Give every column a cell, and quote any with a line break'}."
        )

    first_lines: dict[int, int] = {}  # by number of cells
    may_end_empty = False
    for line, cells in rows:
        if len(cells) < width or any(cell.strip() for cell in cells[width:]):
            raise misfit(line, len(cells))
        # Where the last column may be empty, a spare cell in some rows may be that column, pushed along.
        first_lines.setdefault(max(len(cells), len(names)), line)
        may_end_empty = may_end_empty or not cells[width - 1].strip()
        if may_end_empty and len(first_lines) > 1:
            raise misfit(first_lines[max(first_lines)], max(first_lines))
        # Files that were joined end to end repeat their header.
        if width == 1 or cells[1:] != titles[1:] or cells[0].lstrip("\ufeff") != titles[0]:
            yield line, {name: cell for name, cell in zip(names, cells, strict=False) if name}
