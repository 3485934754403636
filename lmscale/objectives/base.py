"""What the train step needs from an objective."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, runtime_checkable

from jaxtyping import Array

Batch = Mapping[str, Any]  # arrays whose first axis is the rows


@dataclass(frozen=True)
class Term:
    """One part of a loss. It is never a mean: the step divides by the count over the whole batch."""

    sum: Array
    count: Array
    weight: float = 1.0  # zero for what is only to be logged, such as an accuracy


class Variables(NamedTuple):
    params: Any  # trained
    frozen: Any = None  # read but never updated, such as a teacher; no checkpoint holds it
    carried: Any = None  # passed from one batch to the next, such as a memory


class Objective(Protocol):
    def __hash__(self) -> int:
        """Runs with equal objectives share their compiled programs."""

    def init(self, key: Array) -> Variables:
        """Fresh variables, boxed with their logical axis names."""

    def terms(self, variables: Variables, batch: Batch, key: Array) -> tuple[Mapping[str, Term], Any]:
        """The loss's terms by name, and the new carried tree."""


@runtime_checkable
class SelfUpdating(Protocol):
    """An objective that needs no optimizer, because it changes only a few rows of its tables."""

    def __hash__(self) -> int: ...

    def init(self, key: Array) -> Variables: ...

    def update(
        self, variables: Variables, batch: Batch, rate: Array, key: Array
    ) -> tuple[Variables, dict[str, Array]]:
        """The new variables, and metrics that include "loss". The batch's axes are (passes, rows, ...)."""


class Tally(NamedTuple):
    """A held-out metric is the sum of `sums` over that of `counts`. Both have a value for each row."""

    sums: Array
    counts: Array


class Validated(Objective, Protocol):
    def held_out(self, variables: Variables, batch: Batch) -> Mapping[str, Tally]:
        """Metrics by name, "val_loss" among them, without dropout and with a float32 output layer."""
