"""Texts beside their translations: two files that match line by line, or a table with a column for each."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from etils import epath

from lmscale import files
from lmscale.data import builtin_pairs, sources
from lmscale.data.reading import MissingFieldError, open_text, read_lines
from lmscale.data.settings import DataSettings
from lmscale.data.tables import is_typed, read_rows, record_format
from lmscale.errors import UserError

Texts = tuple[str, str]

_OPENING_CHARS = 2**20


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
    whole = not files.is_remote(name) and epath.Path(name).expanduser().exists()
    return [name] if whole else [part.strip() for part in name.split(",")]


def _texts(path: epath.Path) -> Iterator[str]:
    """Crawled text has stray carriage returns, which end a line only in a file with no line feed."""
    with open_text(path, newline="") as file:
        has_line_feeds = "\n" in file.read(_OPENING_CHARS)
    return (line.replace("\r", " ") for line in read_lines(path, "\n" if has_line_feeds else None))


def _lines(first: epath.Path, second: epath.Path) -> Iterator[Texts]:
    fix = "so the two do not match line by line. Give each text one line, in the same order in both."
    lead, since, ends_alone = 0, 0, False  # how many more texts the first file has had, and since which line
    for number, (source, target) in enumerate(itertools.zip_longest(_texts(first), _texts(second)), 1):
        filled = [bool(text and text.strip()) for text in (source, target)]
        if not any(filled):
            continue
        if source is None or target is None:
            shorter, longer = (first, second) if source is None else (second, first)
            raise UserError(f"{longer}, line {number}: {shorter} has ended, {fix}")
        since = since if lead else number
        lead, ends_alone = lead + filled[0] - filled[1], not all(filled)
        yield source, target
    if ends_alone and not lead:
        raise UserError(
            f"{first} and {second}, line {since}: one has an empty line that the other makes up for at its end, {fix}"
        )


def _cells(path: epath.Path, columns: Sequence[str]) -> Iterator[Texts]:
    def cell(fields: Mapping[str, Any], column: str, line: int) -> str:
        value: Any = fields
        for key in keys[column]:
            value = value.get(key) if isinstance(value, Mapping) else None
        if not isinstance(value, str):
            raise UserError(f"{path}, line {line}: {column} must be text, not {value!r:.60}.")
        return value

    keys = {column: column.split(".") if is_typed(path) else [column] for column in columns}
    try:
        for line, fields in read_rows(
            path, list(dict.fromkeys(key[0] for key in keys.values())), others=False
        ):
            yield cell(fields, columns[0], line), cell(fields, columns[1], line)
    except MissingFieldError as error:
        raise UserError(f"{error} data.columns names the two to read.") from error
