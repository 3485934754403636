"""JSONL files and JSON arrays, a record at a time."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import IO, Any

from etils import epath

from lmscale.data.reading import MAX_NESTING, check_size, open_text, read_lines, too_deep
from lmscale.errors import UserError

Records = Iterator[tuple[int, dict[str, Any]]]  # each after the line on which it starts

_NOT_SPACE = re.compile(r"\S")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs) and (twice := [name for name, value in pairs if fields[name] != value]):
        raise ValueError(f"the key {twice[0][:40]!r} has two values")
    return fields


_DECODER = json.JSONDecoder(object_pairs_hook=_object)


def json_rows(path: epath.Path) -> Records:
    with open_text(path) as file:
        if (cursor := _Cursor(path, file)).mark() == "[":
            yield from _checked(path, cursor.items())
            cursor.finish()
            return
    yield from _checked(path, _json_lines(path))


def has_entries(path: epath.Path) -> bool:
    """Whether the file opens as an object with a list named `data`, as those of SQuAD and CoQA do."""
    with open_text(path) as file:
        cursor = _Cursor(path, file)
        return cursor.mark() == "{" and any(cursor.entry_lists())


def json_entries(path: epath.Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """The members of that list, each after its place. They are the records, so the file may be of any size."""
    if not has_entries(path):
        raise UserError(f'{path} must be one JSON object with a list named "data".')
    with open_text(path) as file:
        cursor = _Cursor(path, file)
        entries = (entry for items in cursor.entry_lists() for entry in items)
        for number, (line, entry) in enumerate(_checked(path, entries), 1):
            yield f"{path}, line {line}, entry {number}", entry
        cursor.finish()


def _checked(path: epath.Path, values: Iterable[tuple[int, Any]]) -> Records:
    for line, value in values:
        if not isinstance(value, dict):
            raise UserError(
                f'{path}, line {line}: each record must be a JSON object, like {{"text": "..."}}.'
            )
        if _is_too_deep(value):
            raise too_deep(path, line)
        yield line, value


def _is_too_deep(record: dict[str, Any]) -> bool:
    values: Iterable[Any] = record.values()
    for _ in range(MAX_NESTING):
        if not (nested := [value for value in values if isinstance(value, (dict, list))]):
            return False
        values = [value for item in nested for value in (item.values() if isinstance(item, dict) else item)]
    return True


def _bad_json(path: epath.Path, line: int, error: Exception) -> UserError:
    if isinstance(error, RecursionError):
        return too_deep(path, line)
    return UserError(
        f"{path}, line {line}: invalid JSON ({getattr(error, 'msg', error)}). "
        "Write one object a line, or one array of objects."
    )


def _json_lines(path: epath.Path) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(read_lines(path), 1):
        try:
            if not line.isspace():
                yield number, _DECODER.decode(line.removeprefix("\ufeff"))  # of files joined end to end
        except (ValueError, RecursionError) as error:
            raise _bad_json(path, number, error) from error


class _Cursor:
    """Decodes a value at a time, so that the whole need not fit in memory."""

    def __init__(self, path: epath.Path, file: IO[str]) -> None:
        self._path, self._file = path, file
        self._text, self._position, self._line = "", 0, 1

    def mark(self) -> str:
        """Moves to the next character that is not a space, and returns it."""
        while not (found := _NOT_SPACE.search(self._text, self._position)):
            self._move_to(len(self._text))
            if not self._read_more():
                return ""
        self._move_to(found.start())
        return found[0]

    def items(self) -> Iterator[tuple[int, Any]]:
        for _ in self._members("[", "]"):
            yield self._line, self._value()

    def entry_lists(self) -> Iterator[Iterator[tuple[int, Any]]]:
        for _ in self._members("{", "}"):
            name = self._value()
            self._pass(":")
            if self.mark() == "[" and name == "data":
                yield self.items()
            else:
                self._value()

    def finish(self) -> None:
        if self.mark():
            raise _bad_json(self._path, self._line, ValueError("there is text after its end"))

    def _members(self, opening: str, closing: str) -> Iterator[None]:
        """Stops before each member, for the caller to read it."""
        self._pass(opening)
        while self.mark() != closing:
            yield
            if self.mark() != closing:
                self._pass(",")
        self._pass(closing)

    def _pass(self, mark: str) -> None:
        if self.mark() != mark:
            raise _bad_json(self._path, self._line, ValueError(f"it is cut short or lacks a {mark!r}"))
        self._position += 1

    def _value(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                ran_out = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                line = self._line + self._text.count("\n", self._position, error.pos)
                if not ran_out or not self._read_more():
                    raise _bad_json(self._path, line, error) from error
                continue
            except (ValueError, RecursionError) as error:
                raise _bad_json(self._path, self._line, error) from error
            size = end - self._position
            check_size(size, self._path, self._line)
            # A number may go on in what is not yet read.
            if not isinstance(value, int | float) or end < len(self._text) - 2 or not self._read_more():
                self._move_to(self._position + size)
                return value

    def _move_to(self, end: int) -> None:
        self._line += self._text.count("\n", self._position, end)
        self._position = end

    def _read_more(self) -> bool:
        held = self._text[self._position :]
        check_size(len(held), self._path, self._line)
        more = self._file.read(max(2**16, len(held) // 2))
        self._text, self._position = held + more, 0
        return bool(more)
