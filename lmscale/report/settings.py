"""What a user can ask of the report."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from lmscale.errors import UserError


@dataclass(frozen=True)
class ReportSettings:
    gpt3_overlay: Annotated[bool, "Draw GPT-3's published scores beside yours, where it has any."] = False
    params: Annotated[Literal["total", "no_embedding"], "The parameter count that laws use."] = "total"
    budgets: Annotated[
        tuple[float, ...], "FLOPs to forecast and allocate; by default 1 to 1,000 times the largest run."
    ] = ()
    bootstrap: Annotated[int, "Bootstrap samples behind each interval."] = 1000
    holdout: Annotated[tuple[str, ...], "Runs or sizes that no law is fitted to, only forecast."] = ()
    examples: Annotated[int, "Prompts shown per task and shot count; 0 keeps them out of the page."] = 8

    def __post_init__(self) -> None:
        if self.params not in ("total", "no_embedding"):
            raise UserError(f"report.params is {self.params!r}; use total or no_embedding.")
        if not all(math.isfinite(budget) and 1e6 <= budget <= 1e40 for budget in self.budgets):
            raise UserError(f"report.budgets is {self.budgets}; give FLOPs from 1e6 to 1e40, such as 1e21.")
        if not 100 <= self.bootstrap <= 20_000:
            raise UserError(f"report.bootstrap is {self.bootstrap}; use 100 to 20,000 samples.")
        if not 0 <= self.examples <= 1000:
            raise UserError(f"report.examples is {self.examples}; use 0 to 1,000.")

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Self:
        """The inverse of `dataclasses.asdict` and a trip through JSON."""
        if unknown := set(stored) - {field.name for field in dataclasses.fields(cls)}:
            raise UserError(f"experiment.json has unknown report settings: {', '.join(sorted(unknown))}.")
        values: dict[str, Any] = {k: tuple(v) if isinstance(v, list) else v for k, v in stored.items()}
        return cls(**values)
