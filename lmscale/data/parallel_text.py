"""Texts beside their translations: two files that match line by line, or a table with a column for each."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from etils import epath

from lmscale.data import builtin_pairs, sources
from lmscale.data.reading import MissingFieldError, read_lines
from lmscale.data.settings import DataSettings
from lmscale.data.tables import read_rows, record_format
from lmscale.errors import UserError

Texts = tuple[str, str]


@dataclass(frozen=True)
class ParallelSettings:
    source: Annotated[
        str | None, "builtin; two line-aligned files, as in train.en,train.de; or a table. Globs work too."
    ] = None
    validation_source: Annotated[
        str | None, "Pairs to validate on; by default a twentieth of the source, and at most about 3,000."
    ] = None
    test_source: Annotated[str | None, "Pairs to translate and score; by default the validation pairs."] = (
        None
    )
    columns: Annotated[
        tuple[str, ...], "A table's two columns, the source first; translation.en names a nested field."
    ] = ("source", "target")
    tokenizer: Annotated[
        str, "sentencepiece or bpe (trained on both languages), bytes, a Hugging Face name or a run's folder."
    ] = "sentencepiece"
    vocab_size: Annotated[int, "How many pieces a tokenizer is trained to have."] = 32000

    def __post_init__(self) -> None:
        if len(self.columns) != 2 or len(set(self.columns)) != 2:
            raise UserError(f"data.columns must name two columns, as in en,de, not {','.join(self.columns)}.")
        if self.vocabulary.tokenizer == "wordpiece":
            raise UserError(
                "data.tokenizer=wordpiece cannot write text back as it was. Use sentencepiece or bpe."
            )

    @property
    def vocabulary(self) -> DataSettings:
        return DataSettings(tokenizer=self.tokenizer, vocab_size=self.vocab_size)


@dataclass(frozen=True)
class ParallelText:
    """Iterating reads it afresh. Texts lose the spaces around them, and a pair of two blanks is no pair."""

    name: str
    sides: tuple[sources.Source, ...]  # two of lines, one of tables, or none for the built-in pairs
    columns: tuple[str, ...]

    @classmethod
    def find(cls, name: str, columns: tuple[str, ...]) -> "ParallelText":
        if name == "builtin":
            return cls(name, (), columns)
        sides = tuple(sources.locate(part, None) for part in parts_of(name))
        tables = [record_format(path) is not None for side in sides for path in side.paths]
        if not (len(sides) == 1 and tables and all(tables)) and not (len(sides) == 2 and not any(tables)):
            raise UserError(
                f"{name} is not parallel text. Give two line-aligned files with the source first, as in "
                "train.en,train.de, or one table (CSV, TSV, JSONL or Parquet)."
            )
        if len({len(side.paths) for side in sides}) > 1:
            raise UserError(f"The two halves of {name} must match equally many files.")
        return cls(name, sides, columns)

    @property
    def identity(self) -> Any:
        """Changes whenever the pairs do."""
        return [[side.identity for side in self.sides], self.columns] if self.sides else builtin_pairs.pairs()

    def __iter__(self) -> Iterator[Texts]:
        if not self.sides:
            yield from builtin_pairs.pairs()
        for paths in zip(*(side.paths for side in self.sides), strict=True):
            for source, target in _lines(*paths) if len(paths) == 2 else _cells(paths[0], self.columns):
                if any(pair := (source.strip(), target.strip())):
                    yield pair


def parts_of(name: str) -> list[str]:
    """A comma separates two files, unless it is part of one's name."""
    whole = "://" not in name and epath.Path(name).expanduser().exists()
    return [name] if whole else [part.strip() for part in name.split(",")]


def _lines(first: epath.Path, second: epath.Path) -> Iterator[Texts]:
    for number, (source, target) in enumerate(
        itertools.zip_longest(read_lines(first), read_lines(second)), 1
    ):
        if source is not None and target is not None:
            yield source, target
        elif (source or target).strip():
            shorter, longer = (first, second) if source is None else (second, first)
            raise UserError(
                f"{longer}, line {number}: {shorter} has ended, so the two do not match line by line. "
                "Give each text one line, in the same order in both."
            )


def _cells(path: epath.Path, columns: Sequence[str]) -> Iterator[Texts]:
    def cell(fields: Mapping[str, Any], column: str, line: int) -> str:
        value: Any = fields
        for key in keys[column]:
            value = value.get(key) if isinstance(value, Mapping) else None
        if not isinstance(value, str):
            raise UserError(f"{path}, line {line}: {column} must be text, not {value!r:.60}.")
        return value

    nests = record_format(path) not in ("csv", "tsv")
    keys = {column: column.split(".") if nests else [column] for column in columns}
    try:
        for line, fields in read_rows(
            path, list(dict.fromkeys(key[0] for key in keys.values())), others=False
        ):
            yield cell(fields, columns[0], line), cell(fields, columns[1], line)
    except MissingFieldError as error:
        raise UserError(f"{error} data.columns names the two to read.") from error
