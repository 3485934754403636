"""A run's metrics.jsonl as columns, since a sweep's lines together can be millions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np


@dataclass(frozen=True)
class History:
    columns: Mapping[str, np.ndarray] = field(default_factory=dict)  # NaN where a line has no number
    scored: Sequence[Mapping[str, Any]] = ()  # the lines that hold task scores

    @classmethod
    def of(cls, lines: Sequence[Mapping[str, Any]]) -> Self:
        columns = {
            name: np.array(
                [x if isinstance(x := line.get(name), (int, float)) else None for line in lines], float
            )
            for name in set().union(*lines)
        }
        return cls(columns, [line for line in lines if line.get("scores")])

    def points(self, x: str, y: str) -> np.ndarray:
        """(lines, 2), of the lines in which both are finite."""
        if x not in self.columns or y not in self.columns:
            return np.zeros((0, 2))
        pairs = np.stack([self.columns[x], self.columns[y]], axis=1)
        return pairs[np.isfinite(pairs).all(axis=1)]
