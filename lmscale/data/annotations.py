"""Phrases and entities that a record marks in its own text."""

import re
from collections.abc import Mapping
from typing import Any, Self

from lmscale.data.cells import is_missing, list_in
from lmscale.errors import UserError

Spans = list[tuple[int, int]]  # of characters, without the end


class AnnotatedText(str):
    """It passes through cleaning and splitting as any text does."""

    spans: Mapping[str, Spans]  # by kind of unit

    def __new__(cls, text: str, spans: Mapping[str, Spans]) -> Self:
        self = super().__new__(cls, text)
        self.spans = spans
        return self

    def part(self, start: int, end: int) -> "AnnotatedText":
        spans = {
            kind: [(a - start, b - start) for a, b in found if a < end and b > start]
            for kind, found in self.spans.items()
        }
        return AnnotatedText(self[start:end], spans)


def read_spans(value: Any, text: str, where: str) -> Spans:
    """A list of [start, end, ...], of objects with a start and an end, or of strings that the text holds."""
    if is_missing(value) or (isinstance(value, str) and not value.strip()):
        return []
    if (items := list_in(value)) is None:
        raise UserError(f'{where} must be a list such as [[0, 8]] or ["New York"], not {str(value)[:80]!r}.')
    return [span for item in items for span in _spans_of(item, text, where)]


def _spans_of(item: Any, text: str, where: str) -> Spans:
    if isinstance(item, str) and item.strip():
        pattern = re.escape(item.strip())
        # Whole words if there are any; Chinese has no spaces around its words.
        found = list(re.finditer(rf"(?<!\w){pattern}(?!\w)", text)) or list(re.finditer(pattern, text))
        if not found:
            raise UserError(f"{where}: the text does not hold {item[:80]!r}. Correct or remove it.")
        return [match.span() for match in found]
    match item:
        case [int(start), int(end), *_] | {"start": int(start), "end": int(end)} if (
            0 <= start < end <= len(text)
        ):
            return [(start, end)]
    raise UserError(
        f"{where}: {str(item)[:80]} is no start and end among the text's {len(text):,} characters. "
        "Count characters from 0, and leave the end out."
    )
