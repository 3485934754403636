"""Anyone's table of runs: reading it, and keeping what was read in the workdir."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated

from etils import epath

from lmscale import results
from lmscale.data import tables
from lmscale.data.cells import find_field, fold
from lmscale.data.delimited import is_total
from lmscale.data.numbers import parse_numbers
from lmscale.data.reading import MissingFieldError
from lmscale.data.tables import Row
from lmscale.errors import UserError
from lmscale.scaling.run_groups import separating, setting_value, spelt_alike

FILE = "points.json"
MAX_ROWS = 100_000
MAX_RUNS = 5_000
MAX_EPOCHS = 4  # up to here repeated data is nearly as good as fresh (Muennighoff et al. 2023)
LEAST_COUNT = 100  # fewer parameters or tokens than this means a column in millions or billions
NO_LOSS = ("", "-", "nan", "inf", "infinity", "na", "n/a", "#n/a", "null", "none", "diverged", "failed")
UNITS = {"k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9, "t": 1e12}


@dataclass(frozen=True)
class Columns:
    params: Annotated[str, "The column of parameter counts."] = "params"
    tokens: Annotated[str, "The column of training tokens; without it, FLOPs / (6 × parameters)."] = "tokens"
    flops: Annotated[str, "The column of training FLOPs; without it, 6 × parameters × tokens."] = "flops"
    loss: Annotated[str, "The column of final losses."] = "loss"
    name: Annotated[str, "The column of run names; without it, runs are named by line."] = "name"
    unique_tokens: Annotated[
        str, "The column of corpus sizes, if any. Runs of over four epochs are left out."
    ] = "unique_tokens"
    group: Annotated[tuple[str, ...], "Columns in which runs must agree to share a law."] = ()
    ignore: Annotated[tuple[str, ...], "Columns to disregard, so that they separate no runs."] = ()


@dataclass(frozen=True)
class TableRow:
    name: str
    params: float
    tokens: float
    flops: float
    loss: float
    group: Mapping[str, str]  # rows of different groups never share a fit


@dataclass(frozen=True)
class RunTable:
    rows: Sequence[TableRow]
    left_out: Sequence[Sequence[str]]  # (name, reason)
    parameter_count: str
    flop_count: str
    notes: Sequence[str]


def save(workdir: epath.Path, table: RunTable) -> None:
    results.write_versioned(workdir / FILE, dataclasses.asdict(table))


def load(workdir: epath.Path) -> RunTable | None:
    if not (workdir / FILE).exists():
        return None
    content = results.read_versioned(workdir / FILE)
    return RunTable(**{**content, "rows": [TableRow(**row) for row in content["rows"]]})


def read(path: epath.Path, columns: Columns, where: Sequence[str] = (), drop_highest: int = 0) -> RunTable:
    """`where` holds conditions of the form column=value."""
    records = _records(path, columns)
    header = _Header(path, list(records[0].fields), columns)
    for condition in where:
        column, _, value = condition.partition("=")
        key = header.require(column, "where")
        wanted = setting_value(key, value)
        if not (
            records := [record for record in records if setting_value(key, _text(record, key)) == wanted]
        ):
            raise UserError(f"{path} has no row with {condition}. Write --config.where=COLUMN=VALUE.")

    def name(record: Row) -> str:
        return _text(record, header.known.get("name")) or f"line {record.line}"

    reasons = [(record, _why_no_run(record, header)) for record in records]
    left_out = [(name(record), reason) for record, reason in reasons if reason]
    records = [record for record, reason in reasons if not reason]
    numbers = {
        role: _numbers(path, records, key, role) for role, key in header.known.items() if role != "name"
    }

    usable = []
    for index, record in enumerate(records):
        cells = {role: column[index] for role, column in numbers.items()}
        row = _row(f"{path}, line {record.line}", name(record), cells)
        if (epochs := row.tokens / cells.get("unique_tokens", row.tokens)) > MAX_EPOCHS * 1.01:
            left_out.append((row.name, f"it repeats its data for over {MAX_EPOCHS} epochs ({epochs:.3g})"))
        else:
            usable.append((record, row))
    usable.sort(key=lambda pair: -pair[1].loss)
    left_out += [
        (row.name, f"it is among the {drop_highest} highest losses") for _, row in usable[:drop_highest]
    ]
    usable = sorted(usable[drop_highest:], key=lambda pair: pair[0].line)
    if not usable:
        raise UserError(f"{path} has no run left to fit: {left_out[-1][0]}, as {left_out[-1][1]}.")
    if len({(row.params, row.tokens) for _, row in usable}) > MAX_RUNS:
        raise UserError(f"{path} has over {MAX_RUNS:,} different runs. Give each run's final loss only.")

    chosen = [header.require(name, "columns.group") for name in columns.group]
    groups = {
        key: spelt_alike(key, [_text(record, key) for record, _ in usable])
        for key in (*header.others, *chosen)
    }
    keys, notes = separating(groups, [(row.params, row.tokens) for _, row in usable], chosen)
    rows = [
        dataclasses.replace(row, group={key: groups[key][index] for key in keys})
        for index, (_, row) in enumerate(usable)
    ]
    flops = f"the column {header.known['flops']!r}" if "flops" in numbers else "6 × parameters × tokens"
    flops += "" if "tokens" in numbers else "; tokens are FLOPs / (6 × parameters)"
    return RunTable(rows, left_out, f"the column {header.known['params']!r}", flops, notes)


def _records(path: epath.Path, columns: Columns) -> list[Row]:
    records: list[Row] = []
    try:
        for record in tables.read_rows(path, required=(columns.params, columns.loss), totals=True):
            records.append(record)
            if len(records) > MAX_ROWS:
                raise UserError(f"{path} has over {MAX_ROWS:,} rows. Give each run's final loss only.")
    except MissingFieldError as error:
        if records:
            raise
        raise UserError(f'{error} Name yours with --config.columns.params="..." and .loss.') from error
    if not records:
        raise UserError(f"{path} has no runs. It needs the columns params, loss, and tokens or flops.")
    # A JSON record may leave out a field that others have, or spell it otherwise.
    names = dict.fromkeys(records[0].fields)
    for line, fields in records:
        names |= {name: None for name in fields if not find_field(name, names, f"{path}, line {line}")}
    return [
        Row(
            line, {name: fields.get(find_field(name, fields, f"{path}, line {line}") or "") for name in names}
        )
        for line, fields in records
    ]


class _Header:
    """The table's own spelling of each column that has a role, and the columns that have none."""

    def __init__(self, path: epath.Path, names: Sequence[str], columns: Columns) -> None:
        self.path, self.names = path, names
        ignored = [self.require(name, "columns.ignore") for name in columns.ignore]
        self.known = {}
        for role in ("params", "tokens", "flops", "loss", "name", "unique_tokens"):
            name = getattr(columns, role)
            if role in ("params", "loss") or name != role:
                self.known[role] = self.require(name, f"columns.{role}")
            elif (own := find_field(name, names, str(path))) and own not in ignored:
                self.known[role] = own
        if not {"tokens", "flops"} & set(self.known):
            raise UserError(
                f"{path} needs a column of tokens or flops, but has {self.listed}. "
                'Name yours with --config.columns.tokens="..." or --config.columns.flops="...".'
            )
        self.labels = (names[0], self.known.get("name"))
        self.others = [key for key in names if key not in (*self.known.values(), *ignored)]

    @property
    def listed(self) -> str:
        return ", ".join(self.names)[:300]

    def require(self, name: str, setting: str) -> str:
        if not (own := find_field(name, self.names, str(self.path))):
            raise UserError(f"{setting} names the column {name!r}, but {self.path} has {self.listed}.")
        return own


def _text(record: Row, key: str | None) -> str:
    value = record.fields.get(key) if key else None
    return "" if value is None else str(value).strip()


def _why_no_run(record: Row, header: _Header) -> str:
    if any(is_total(_text(record, key)) for key in header.labels):
        return "it sums up other rows"
    return "it has no loss" if fold(_text(record, header.known["loss"])) in NO_LOSS else ""


def _numbers(path: epath.Path, records: Sequence[Row], key: str, role: str) -> list[float]:
    """A column of positive numbers. Counts may be written as 125M or 1.3B."""
    wheres = [f"{path}, line {record.line}, column {key!r}" for record in records]
    cells, units = [], []
    for record in records:
        text = _text(record, key)
        short = re.fullmatch(r"(.*\d) ?([kmbgt])", text, re.IGNORECASE) if role != "loss" else None
        cells.append(short[1] if short else text)
        units.append(UNITS[short[2].lower()] if short else 1)
    values = [value * unit for value, unit in zip(parse_numbers(cells, wheres), units, strict=True)]
    for where, cell, value in zip(wheres, cells, values, strict=True):
        if role != "loss" and value < 1000 and re.fullmatch(r"[1-9][0-9]{2}\.[0-9]{3}", cell):
            raise UserError(f"{where}: {cell} is no whole count. Write it without separators, or as 1.3B.")
        if not 0 < value < 1e40:
            raise UserError(f"{where}: {value:g} must be above 0 and below 1e40.")
    return values


def _row(where: str, name: str, cells: Mapping[str, float]) -> TableRow:
    params = cells["params"]
    tokens = cells.get("tokens") or cells["flops"] / (6 * params)
    flops = cells.get("flops") or 6 * params * tokens
    if min(params, tokens) < LEAST_COUNT or not 0.1 < flops / (6 * params * tokens) < 1000:
        raise UserError(
            f"{where}: {params:g} parameters, {tokens:g} tokens and {flops:g} FLOPs cannot be a run. "
            "Give plain counts, such as 1.3e9 or 1.3B, not billions or PF-days."
        )
    return TableRow(name, params, tokens, flops, cells["loss"], {})
