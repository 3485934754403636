"""The one reader of users' record files: JSONL, JSON arrays, CSV, TSV and Parquet, plain or gzipped."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from etils import epath

from lmscale.data.delimited import delimited_rows, fold
from lmscale.data.json_records import json_rows
from lmscale.data.numbers import parse_number, parse_numbers
from lmscale.data.reading import MissingFieldError, open_bytes, open_text
from lmscale.errors import UserError

__all__ = ["Row", "open_text", "parse_number", "parse_numbers", "read_rows", "record_format"]


class Row(NamedTuple):
    line: int  # where the record starts, from 1; its number in Parquet
    fields: Mapping[str, Any]


def record_format(path: epath.PathLike) -> str | None:
    """The file's extension, ignoring .gz, if it is that of a record format."""
    extension = epath.Path(epath.Path(path).name.lower().removesuffix(".gz")).suffix[1:]
    return extension if extension in ("jsonl", "ndjson", "json", "csv", "tsv", "parquet") else None


def read_rows(path: epath.PathLike, required: Sequence[str] = (), others: bool = True) -> Iterator[Row]:
    """Streams records that all have the `required` fields, spelt as given whatever their case in the file.

    Without `others`, the remaining fields may be left out, which makes wide Parquet files quick to read.
    """
    path = epath.Path(path)
    kind = record_format(path)
    if kind in ("jsonl", "ndjson", "json"):
        records = json_rows(path)
    elif kind == "parquet":
        records = _parquet_rows(path, () if others else required)
    else:
        records = delimited_rows(path, required, usual_delimiter="," if kind == "csv" else "\t")
    for line, fields in records:
        for name in required:
            if name not in fields:
                matches = [key for key in fields if fold(key) == fold(name)]
                if len(matches) != 1:
                    raise MissingFieldError(
                        f"{path}, line {line}: needs one field named {name!r}, "
                        f"but has {str(list(fields))[:200]}."
                    )
                fields = {name if key == matches[0] else key: value for key, value in fields.items()}
        yield Row(line, fields)


def _parquet_rows(path: epath.Path, wanted: Sequence[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    import pyarrow
    import pyarrow.parquet

    try:
        with open_bytes(path) as file:
            table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            found = wanted and set(wanted) <= set(table.schema_arrow.names)
            batches = table.iter_batches(128, columns=list(wanted) if found else None, use_threads=False)
            yield from enumerate((record for batch in batches for record in batch.to_pylist()), 1)
    except pyarrow.ArrowException as error:
        raise UserError(f"{path} is not a whole Parquet file: {str(error).splitlines()[0]}") from error
