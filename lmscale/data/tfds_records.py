"""The records of a prepared TFDS data set, as plain values."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from lmscale.data.reading import MissingFieldError
from lmscale.data.sources import Source
from lmscale.errors import UserError

_AT_ONCE = 256


def tfds_rows(source: Source, required: Sequence[str]) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """The `required` fields of each record, after its place."""
    size = len(source.dataset)
    batches = (
        source.dataset.__getitems__(range(start, min(start + _AT_ONCE, size)))
        for start in range(0, size, _AT_ONCE)
    )
    for number, record in enumerate(itertools.chain.from_iterable(batches), 1):
        if missing := [name for name in required if name not in record]:
            raise MissingFieldError(f"{source.name} has no field {missing[0]!r}, only {list(record)}.")
        place = f"{source.name}, record {number}"
        try:
            fields = {name: _plain(record[name]) for name in required}
        except UnicodeDecodeError as error:
            raise UserError(f"{place} is not UTF-8 text ({error.reason}). Name a field of text.") from error
        yield place, fields


def _plain(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list):
        return [_plain(member) for member in value]
    return value.decode() if isinstance(value, bytes) else value
