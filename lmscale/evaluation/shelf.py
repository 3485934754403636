"""A list that lives in a temporary file, so that a task of any size costs 8 bytes of memory an item."""

import array
import hashlib
import json
import tempfile
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

T = TypeVar("T")

IN_MEMORY_BYTES = 2**18


class Shelf(Generic[T]):
    """Takes values that JSON can hold, and gives each back through `restore`."""

    def __init__(self, restore: Callable[[Any], T]) -> None:
        self._restore = restore
        self._file = tempfile.SpooledTemporaryFile(IN_MEMORY_BYTES)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._offsets = array.array("q", [0])
        self._digest = hashlib.sha256()

    def append(self, value: Any) -> None:
        stored = json.dumps(value, ensure_ascii=False).encode()
        try:
            self._file.seek(self._offsets[-1])
            self._offsets.append(self._offsets[-1] + self._file.write(stored))
        except OSError as error:
            advice = "Free some space there, or set TMPDIR."
            raise OSError(
                f"Cannot keep a task's items in {tempfile.gettempdir()}: {error}. {advice}"
            ) from error
        self._digest.update(stored)

    @property
    def fingerprint(self) -> str:
        return self._digest.hexdigest()

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> T:
        start, end = self._offsets[index], self._offsets[index + 1]
        self._file.seek(start)
        return self._restore(json.loads(self._file.read(end - start)))

    def __iter__(self) -> Iterator[T]:
        return map(self.__getitem__, range(len(self)))
