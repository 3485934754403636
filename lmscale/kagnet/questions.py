"""A split's questions as rows for the network, and the paths that it attended to in them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lmscale.data.corpus import PADDING
from lmscale.finetuning.records import Item
from lmscale.kagnet.paths import NONE
from lmscale.kagnet.schemas import Knowledge, Schemas
from lmscale.objectives.base import Batch

WRITTEN_PATHS = 10  # for each candidate


@dataclass(frozen=True, eq=False)
class Questions:
    items: Sequence[Item]
    statements: np.ndarray  # (questions, candidates, width)
    knowledge: Knowledge | None
    schemas: Schemas  # empty without the graph

    def rows(self, indices: np.ndarray) -> Batch:
        items = [self.items[index] for index in indices]
        counts = np.array([len(item.texts) - 1 for item in items]) * (indices != PADDING)
        rows = {name: x[indices] for name, x in self.schemas.items() if name != "scores"}
        if self.knowledge:
            rows["vectors"] = self.knowledge.vectors["concepts"][rows["nodes"]]
            rows["vectors"][rows["nodes"] == NONE] = 0
        return rows | {
            "statement": self.statements[indices],
            "candidates": np.arange(self.statements.shape[1]) < counts[:, None],
            "label": np.array([item.answer or 0 for item in items], np.int32),
        }

    def attended(self, index: int, attention: np.ndarray) -> list[list[dict[str, Any]]]:
        """For each of a question's candidates, the paths with the most attention."""
        assert self.knowledge
        written = []
        for choice in range(len(self.items[index].texts) - 1):
            schema, shares = {name: x[index, choice] for name, x in self.schemas.items()}, attention[choice]
            ranked = [path for path in np.argsort(-shares, kind="stable") if schema["pairs"][path] != NONE]
            written.append(
                [
                    {
                        "path": self.knowledge.spell(schema, path),
                        "attention": round(float(shares[path]), 4),
                        "transe": round(float(schema["scores"][path]), 4),
                    }
                    for path in ranked[:WRITTEN_PATHS]
                ]
            )
        return written

    def connected(self) -> tuple[float, float]:
        """The shares of the right candidates, and of the wrong ones, that have a path."""
        has_path, rows = self.schemas["pairs"][..., 0] != NONE, np.arange(len(self.items))
        right = int(has_path[rows, [item.answer for item in self.items]].sum())
        return right / len(rows), (has_path.sum() - right) / sum(len(item.texts) - 2 for item in self.items)
