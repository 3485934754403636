"""The one reader of users' record files: JSONL, JSON arrays, CSV, TSV and Parquet, plain or gzipped."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from etils import epath

from lmscale.data.cells import find_field
from lmscale.data.delimited import delimited_rows
from lmscale.data.json_records import json_rows
from lmscale.data.reading import (
    MAX_NESTING,
    MissingFieldError,
    check_size,
    is_too_long,
    open_bytes,
    too_deep,
)
from lmscale.errors import UserError


class Row(NamedTuple):
    line: int  # where the record starts, from 1; its number in Parquet
    fields: Mapping[str, Any]


def record_format(path: epath.PathLike) -> str | None:
    """The file's extension, ignoring .gz, if it is that of a record format."""
    extension = epath.Path(epath.Path(path).name.lower().removesuffix(".gz")).suffix[1:]
    return extension if extension in ("jsonl", "ndjson", "json", "csv", "tsv", "parquet") else None


def is_typed(path: epath.PathLike) -> bool:
    """Whether its cells can be numbers, lists and objects, and not only text."""
    return record_format(path) not in ("csv", "tsv", None)


def read_rows(
    path: epath.PathLike,
    required: Sequence[str] = (),
    others: bool = True,
    *,
    likely: Collection[str] = (),
    totals: bool = False,
) -> Iterator[Row]:
    """Streams records that all have the `required` fields, spelt as given whatever their case in the file.

    Without `others`, the remaining fields may be left out, which makes wide Parquet files quick to read.
    If no field is required, the `likely` names help to tell a header from a title. A spreadsheet's row of
    totals is refused, unless the caller deals with `totals`.
    """
    path = epath.Path(path)
    kind = record_format(path)
    if kind == "parquet":
        records = _parquet_rows(path, () if others else required)
    elif is_typed(path):
        records = json_rows(path)
    else:
        records = delimited_rows(path, required, likely, "," if kind == "csv" else "\t", totals)
    for line, fields in records:
        for name in required:
            if name not in fields:
                if not (own := find_field(name, fields, place := f"{path}, line {line}")):
                    raise MissingFieldError(
                        f"{place}: needs one field named {name!r}, but has {str(list(fields))[:200]}."
                    )
                fields = {name if key == own else key: value for key, value in fields.items()}
        yield Row(line, fields)


def placed_rows(
    path: epath.Path, required: Sequence[str] = (), others: bool = True, *, likely: Collection[str] = ()
) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Each record after its place, such as `file, line 3`."""
    name = str(path)
    return ((f"{name}, line {line}", row) for line, row in read_rows(path, required, others, likely=likely))


def _parquet_rows(path: epath.Path, wanted: Sequence[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    import pyarrow
    import pyarrow.parquet

    try:
        with open_bytes(path) as file:
            table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            columns = list(wanted) if wanted and set(wanted) <= set(table.schema_arrow.names) else None
            _check_parquet(path, table, columns)
            line = 1
            for batch in table.iter_batches(128, columns=columns, use_threads=False):
                for index in range(len(batch) if is_too_long(batch.nbytes) else 0):
                    check_size(batch.slice(index, 1).nbytes, path, line + index, "bytes")
                yield from enumerate(batch.to_pylist(), line)
                line += len(batch)
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        raise UserError(f"{path} is not a whole Parquet file: {str(error).splitlines()[0]}") from error


def _check_parquet(path: epath.Path, table: Any, columns: Sequence[str] | None) -> None:
    """What the file's footer gives away, before any record is unpacked."""
    fields = [field for field in table.schema_arrow if not columns or field.name in columns]
    names = [field.name for field in fields]
    if len(set(names)) < len(names):
        raise UserError(f"{path}: two columns are named {max(names, key=names.count)!r}. Rename one.")
    for _ in range(MAX_NESTING):
        fields = [field.type.field(index) for field in fields for index in range(field.type.num_fields)]
    if fields:
        raise too_deep(path, 1)
    line = 1
    for group in map(table.metadata.row_group, range(table.num_row_groups)):
        chunks = map(group.column, range(group.num_columns))
        size = sum(own.total_uncompressed_size for own in chunks if own.path_in_schema.split(".")[0] in names)
        check_size(size // max(group.num_rows, 1), path, line, "bytes")
        line += group.num_rows
