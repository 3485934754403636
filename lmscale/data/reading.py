"""Opening users' files, plain or gzipped, local or remote."""

import contextlib
import gzip
import io
import zlib
from collections.abc import Iterator
from typing import IO, Any

from etils import epath

from lmscale.errors import UserError

MAX_RECORD_CHARS = 32 * 2**20
MAX_NESTING = 64


class MissingFieldError(UserError):
    """A reader cannot know which setting names the field, so its caller may add that."""


@contextlib.contextmanager
def open_bytes(path: epath.Path) -> Iterator[Any]:
    try:
        with path.open("rb") as file:
            yield gzip.GzipFile(fileobj=file) if path.name.lower().endswith(".gz") else file
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from error


@contextlib.contextmanager
def open_text(path: epath.Path, newline: str | None = None) -> Iterator[IO[str]]:
    """UTF-8 text, by default with any line ends turned into \\n."""
    with open_bytes(path) as file:
        text = io.TextIOWrapper(file, encoding="utf-8-sig", newline=newline)
        try:
            yield text
        except UnicodeDecodeError as error:
            line = _line_at(file, file.tell() - len(error.object) + error.start)
            raise UserError(
                f"{path}, line {line}: not UTF-8 text ({error.reason}). Save it as UTF-8, plain or as .gz."
            ) from error


def _line_at(file: IO[bytes], offset: int) -> int:
    file.seek(0)
    return 1 + sum(file.read(min(left, 2**20)).count(b"\n") for left in range(offset, 0, -(2**20)))


def is_too_long(size: int) -> bool:
    return size > MAX_RECORD_CHARS


def check_size(size: int, path: epath.Path, line: int, unit: str = "characters") -> None:
    if is_too_long(size):
        raise UserError(f"{path}, line {line}: a record has over {MAX_RECORD_CHARS:,} {unit}. Split it.")


def too_deep(path: epath.Path, line: int) -> UserError:
    return UserError(f"{path}, line {line}: a record is nested over {MAX_NESTING} levels deep. Flatten it.")


def read_lines(path: epath.Path, newline: str | None = None) -> Iterator[str]:
    with open_text(path, newline) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_CHARS + 1), ""), 1):
            check_size(len(line), path, number)
            yield line


def read_record(path: epath.Path) -> str:
    """A file that is one record as a whole."""
    with open_text(path) as file:
        text = file.read(MAX_RECORD_CHARS + 1)
    check_size(len(text), path, 1)
    return text
