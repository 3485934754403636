"""Numbers as people and spreadsheets write them in table cells."""

import math
import re
from collections.abc import Sequence

from lmscale.errors import UserError

_MAX_CHARS = 100


def _pattern(decimal: str, group: str) -> re.Pattern[str]:
    whole = rf"[0-9]+|[1-9][0-9]{{0,2}}(?P<group>[{group}_'’\s])(?:[0-9]{{2,3}}(?P=group))*[0-9]{{3}}"
    return re.compile(rf"[+-]?(?:(?:{whole})(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+)(?:[eE][+-]?[0-9]+)?")


_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}


def _readings(cell: object, where: str) -> dict[str, float]:
    """The cell's value under each decimal mark with which it is a number."""
    if isinstance(cell, int | float) and not isinstance(cell, bool):
        readings = dict.fromkeys(_PATTERNS, float(str(cell)))
    else:
        text = str(cell).strip().replace("−", "-")
        readings = {}
        for mark, pattern in _PATTERNS.items():
            match = len(text) <= _MAX_CHARS and pattern.fullmatch(text)
            if match and not (match["group"] and "e" in text.lower()):  # 1,500E+09 has no thousands
                digits = text.replace(match["group"], "") if match["group"] else text
                readings[mark] = float(digits.replace(mark, "."))
    if not readings or not all(map(math.isfinite, readings.values())):
        raise UserError(f"{where}: {str(cell)[:40]!r} is not a finite number. Write it like 1234.5 or 1.2e9.")
    return readings


def _ambiguous(cell: object, where: str, reading: dict[str, float]) -> UserError:
    return UserError(
        f"{where}: {cell!r} could mean {reading['.']:g} or {reading[',']:g}. "
        "Write the column with decimal points, and with no thousands separators or trailing zeros."
    )


def _may_group_by_points(cells: Sequence[object], readings: Sequence[dict[str, float]]) -> bool:
    """Beside 225, which has no decimals, 1.500 would hardly have been given its zeros as a fraction."""
    texts = [cell.strip() if isinstance(cell, str) else "" for cell in cells]
    doubtful = (text for text, own in zip(texts, readings, strict=True) if len(set(own.values())) > 1)
    return any(text.endswith("0") for text in doubtful) and any(
        re.fullmatch("[1-9][0-9]{1,2}", text) for text in texts
    )


def parse_numbers(cells: Sequence[object], wheres: Sequence[str]) -> list[float]:
    """A column. Cells that can be read only one way, such as 2,5 or 1,000,000, settle cells like 1,234."""
    readings = [_readings(cell, where) for cell, where in zip(cells, wheres, strict=True)]
    marks = {mark for reading in readings if len(reading) == 1 for mark in reading}
    if not marks and _may_group_by_points(cells, readings):
        marks = set(_PATTERNS)
    values = []
    for cell, where, reading in zip(cells, wheres, readings, strict=True):
        if len(set(reading.values())) == 1:
            values.append(next(iter(reading.values())))
        elif len(marks) == 1:
            values.append(reading[next(iter(marks))])
        elif not marks and "," not in str(cell):
            values.append(reading["."])
        else:
            raise _ambiguous(cell, where, reading)
    return values


def parse_number(text: object, where: str) -> float:
    """One cell. A lone point is a decimal point; 1,234 is ambiguous and refused."""
    return parse_numbers([text], [where])[0]


class NumberStream:
    """A column that is too long to hold. It cannot revise a cell, so it refuses one that proves doubtful."""

    def __init__(self) -> None:
        self._doubtful: tuple[object, str] | None = None
        self._has_decimal_commas = False

    def parse(self, cell: object, where: str) -> float:
        readings = _readings(cell, where)
        self._has_decimal_commas |= "." not in readings
        if len(set(readings.values())) > 1:
            self._doubtful = cell, where
        if self._doubtful and self._has_decimal_commas:
            cell, where = self._doubtful
            raise _ambiguous(cell, where, _readings(cell, where))
        return parse_number(cell, where)
