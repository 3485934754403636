"""What every shape of task must say: how its files are read, and its examples learnt, predicted and scored."""

import abc
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from lmscale.finetuning.metrics import Measures
from lmscale.finetuning.packing import Example
from lmscale.finetuning.records import Item, Split
from lmscale.finetuning.template import Template
from lmscale.objectives.base import Batch, Tally

Head = Callable[[Array], Array]  # states to logits
Prediction = dict[str, Any]  # "prediction", and whatever else goes into the file


class Encoded(NamedTuple):
    examples: list[Example]  # each has its item's index as the value "item"
    cut: int = 0  # items that lost text


@dataclass(frozen=True)
class Shape(abc.ABC):
    """Its fields are all that the compiled step depends on. They may include settings: see SHAPE_OPTIONS."""

    head: ClassVar[str | None]  # its name in models/heads.py
    per_token: ClassVar[bool] = False  # or else its logits are for each slot
    length: ClassVar[int] = 512  # by default, and at most the context

    labels: tuple[str, ...] = ()  # of the head's outputs

    @classmethod
    @abc.abstractmethod
    def read(cls, split: Split) -> Iterable[Item]: ...

    @classmethod
    def labels_in(cls, train: Sequence[Item], held_out: Sequence[Item]) -> tuple[str, ...]:
        return ()

    def checked(self, items: Sequence[Item], numbered: Sequence[str]) -> list[Item]:
        """With answers spelt as `labels` are. A file may give a label by its index in `numbered`."""
        return list(items)

    @abc.abstractmethod
    def encode(self, items: Sequence[Item], template: Template) -> Encoded: ...

    def overlong(self, items: Sequence[Item], template: Template) -> int:
        """How many of the answers have more tokens than a prediction may."""
        return 0

    def logits(self, head: Head, states: Float[Array, "rows length width"], rows: Batch) -> Array:
        """`rows["summary"]` has the place that stands for each text."""
        return head(states)

    @abc.abstractmethod
    def losses(self, logits: Array, rows: Batch) -> Tally: ...

    @abc.abstractmethod
    def predict(
        self, items: Sequence[Item], examples: Sequence[Example], logits: Sequence[np.ndarray]
    ) -> list[Prediction]:
        """From each example's logits."""

    @abc.abstractmethod
    def trivial(self, items: Sequence[Item]) -> list[Any]:
        """Predictions that need no model, whose scores are the baselines."""

    @abc.abstractmethod
    def trivial_loss(self, examples: Sequence[Example]) -> float:
        """Of a model that does not read its input."""

    @abc.abstractmethod
    def measures(self, items: Sequence[Item], said: Sequence[Any]) -> Measures:
        """The usual metric comes first."""

    def groups(self, items: Sequence[Item]) -> np.ndarray:
        """Items of one group are one sample in a standard error."""
        return np.arange(len(items))


def tallied(losses: Array, real: Array) -> Tally:
    return Tally(jnp.where(real, losses, 0).sum(1), real.sum(1))


def cross_entropy(logits: Array, targets: Array) -> Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, targets)


def probabilities(logits: np.ndarray) -> list[float]:
    odds = np.exp(logits.astype(float) - logits.max())
    return (odds / odds.sum()).round(6).tolist()
