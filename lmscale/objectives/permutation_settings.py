"""Settings of the permutation objective."""

from dataclasses import dataclass
from typing import Annotated

from lmscale.errors import UserError, require_positive


@dataclass(frozen=True)
class PermutationSettings:
    one_in: Annotated[int, "One token in this many comes last in the order, and is predicted."] = 6
    longest_span: Annotated[int, "Targets come in spans of 1 to this many tokens, n with odds of 1/n."] = 5

    def __post_init__(self) -> None:
        require_positive("objective.permutation", self, "longest_span")
        if self.one_in < 2:
            raise UserError(f"objective.permutation.one_in must be at least 2, not {self.one_in}.")
