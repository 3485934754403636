"""The names of a record's fields, and what its cells hold, however they were typed."""

import ast
import contextlib
import json
import math
import re
import unicodedata
from collections.abc import Collection, Mapping
from typing import Any

from lmscale.errors import UserError

_MOST_PYTHON_CHARS = 100_000  # parsing Python takes hundreds of bytes a character
_STRING = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")\s*,?""")


def fold(name: str) -> str:
    """What is left of a name or label without letter case, stray spaces and other forms of a character."""
    return " ".join(unicodedata.normalize("NFKC", name).replace("−", "-").split()).casefold()


def field_key(name: str) -> str:
    """The same for `answer_start` and `Answer Start`."""
    return fold(name.replace("_", " "))


def find_field(name: str, present: Collection[str], place: str) -> str | None:
    """The field that is spelt so or, failing that, the only one that is spelt nearly so."""
    if name in present:
        return name
    key = field_key(name)
    matches = [field for field in present if field_key(field) == key]
    if len(matches) > 1:
        raise UserError(f"{place}: both {matches[0]!r} and {matches[1]!r} could be {name!r}. Rename one.")
    return next(iter(matches), None)


def is_missing(cell: Any) -> bool:
    return cell is None or (isinstance(cell, float) and math.isnan(cell))  # as pandas writes a gap


def text_of(cell: Any) -> str:
    if isinstance(cell, Mapping | list | bytes | None) or (
        isinstance(cell, float) and not math.isfinite(cell)
    ):
        raise ValueError(f"{str(cell)[:40]} is not a text")
    text = str(cell)
    text.encode()  # JSON can spell half a character, which no tokenizer takes.
    return text


def without_point(text: str) -> str:
    """A column of whole numbers is often saved as 1.0, 2.0 and so on."""
    whole, _, decimals = text.partition(".")
    return whole if whole.lstrip("-").isdecimal() and not decimals.strip("0") else text


def list_in(cell: Any) -> list[Any] | None:
    """A list, or one that a cell of a CSV file spells as JSON, Python or NumPy does. Nothing in it is run."""
    if isinstance(cell, str) and cell.lstrip().startswith("["):
        with contextlib.suppress(ValueError, RecursionError):
            return list(json.loads(cell))
        if re.fullmatch(r"\[[0-9\s]*\]", cell.strip()):
            return [int(number) for number in re.findall("[0-9]{1,100}", cell)]
        if len(cell) <= _MOST_PYTHON_CHARS:
            # NumPy puts no commas between strings, which Python would join.
            with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                cell = json.loads(json.dumps(ast.literal_eval(_STRING.sub(_with_comma, cell.strip()))))
    return cell if isinstance(cell, list) else None


def _with_comma(string: re.Match[str]) -> str:
    is_key = string.string.startswith(":", string.end())
    return string[1] if is_key else f"{string[1]},"
