"""Runs as the laws see them, and the stored form of a user's table of runs."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from etils import epath

from lmscale import results

TABLE_FILE = "points.json"


@dataclass(frozen=True)
class TableRow:
    name: str
    params: float
    tokens: float
    flops: float
    loss: float
    group: str = ""  # rows of different groups never share a fit


def write_rows(workdir: epath.Path, rows: Sequence[TableRow]) -> None:
    results.write_versioned(workdir / TABLE_FILE, {"rows": [dataclasses.asdict(row) for row in rows]})


def read_rows(workdir: epath.Path) -> list[TableRow]:
    path = workdir / TABLE_FILE
    return [TableRow(**row) for row in results.read_versioned(path)["rows"]] if path.exists() else []
