"""What the train step needs from an objective."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from jaxtyping import Array

Batch = Mapping[str, Any]  # arrays whose first axis is the rows


@dataclass(frozen=True)
class Term:
    """One part of a loss. It is never a mean: the step divides by the count over the whole batch."""

    sum: Array
    count: Array
    weight: float = 1.0


class Variables(NamedTuple):
    params: Any  # trained
    frozen: Any = None  # read but never updated, such as a teacher
    carried: Any = None  # passed from one batch to the next, such as a memory


class Objective(Protocol):
    def init(self, key: Array) -> Variables:
        """Fresh variables, boxed with their logical axis names."""

    def terms(self, variables: Variables, batch: Batch, key: Array) -> tuple[Mapping[str, Term], Any]:
        """The loss's terms by name, and the new carried tree."""
