"""JSONL files and JSON arrays, a record at a time."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from etils import epath

from lmscale.data.reading import MAX_RECORD_CHARS, open_text, read_lines, too_long
from lmscale.errors import UserError

MAX_NESTING = 64


def json_rows(path: epath.Path) -> Iterator[tuple[int, dict[str, Any]]]:
    with open_text(path) as file:
        is_array = file.read(4096).lstrip().startswith("[")
    for line, value in _array_items(path) if is_array else _json_lines(path):
        if not isinstance(value, dict):
            raise UserError(
                f'{path}, line {line}: each record must be a JSON object, like {{"text": "..."}}.'
            )
        if _too_deep(value):
            raise _bad_json(path, line, RecursionError())
        yield line, value


def _too_deep(record: dict[str, Any]) -> bool:
    values: Iterable[Any] = record.values()
    for _ in range(MAX_NESTING):
        if not (nested := [value for value in values if isinstance(value, (dict, list))]):
            return False
        values = [value for item in nested for value in (item.values() if isinstance(item, dict) else item)]
    return True


def _bad_json(path: epath.Path, line: int, error: Exception) -> UserError:
    if isinstance(error, RecursionError):
        return UserError(f"{path}, line {line}: JSON is nested over {MAX_NESTING} levels deep. Flatten it.")
    return UserError(
        f"{path}, line {line}: invalid JSON ({getattr(error, 'msg', error)}). "
        "Write one object a line, or one array of objects."
    )


def _json_lines(path: epath.Path) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(read_lines(path), 1):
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
                raise too_long(path, line)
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
                except json.JSONDecodeError as error:
                    ran_out = error.msg.startswith("Unterminated") or error.pos > len(text) - 16
                    if not ran_out or not read_more():
                        raise _bad_json(path, line + text.count("\n", position, error.pos), error) from error
                except (ValueError, RecursionError) as error:
                    raise _bad_json(path, line, error) from error
            yield line, value
            if (mark := advance(end)) == "[":
                break
        if mark != "]" or advance(position + 1):
            raise _bad_json(
                path, line, ValueError("the array is cut short, lacks a comma or has text after it")
            )
