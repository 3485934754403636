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
def open_text(path: epath.Path) -> Iterator[IO[str]]:
    """UTF-8 text with any line ends turned into \\n."""
    try:
        with open_bytes(path) as file:
            yield io.TextIOWrapper(file, encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(
            f"{path} is not UTF-8 text ({error.reason}). Save it as UTF-8, plain or as .gz."
        ) from error


def too_long(path: epath.Path, line: int) -> UserError:
    return UserError(f"{path}, line {line}: a record has over {MAX_RECORD_CHARS:,} characters. Split it.")


def read_lines(path: epath.Path) -> Iterator[str]:
    with open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_CHARS + 1), ""), 1):
            if len(line) > MAX_RECORD_CHARS:
                raise too_long(path, number)
            yield line
