"""A way of pre-training: how a corpus becomes rows, and the objective that scores them."""

import abc
import importlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from lmscale.data.corpus import PADDING, Corpus
from lmscale.models.settings import Execution, ModelSettings
from lmscale.objectives.base import Batch, Validated
from lmscale.objectives.settings import MODULES, ObjectiveSettings
from lmscale.scaling.accounting import Workload


class HeldOut(NamedTuple):
    rows: Batch
    baselines: Mapping[str, float]  # what a trivial predictor scores on them, by metric
    tokens: int


@dataclass(frozen=True, eq=False)
class Method(abc.ABC):
    """Each objective's module names its subclass METHOD."""

    model: ModelSettings
    execution: Execution
    settings: ObjectiveSettings
    corpus: Corpus
    seed: int
    length: int  # of the longest rows
    batch_size: int
    isolate_documents: bool

    # The keys of metrics.jsonl whose rise means divergence. Each is in nats, without any weight.
    watched: ClassVar[tuple[str, ...]] = ("loss",)

    @property
    def last_stage(self) -> float:
        """The share of the run after which the task gets no harder."""
        return 0.0

    def text_rows(self, numbers: np.ndarray, length: int) -> np.ndarray:
        """The corpus's training rows of `length` + 1 tokens. A row that is numbered PADDING holds nothing else."""
        rows = self.corpus.train_rows(self.seed, length, np.maximum(numbers, 0))
        rows[numbers == PADDING] = PADDING
        return rows

    @staticmethod
    @abc.abstractmethod
    def workload(model: ModelSettings, settings: ObjectiveSettings) -> Workload:
        """Known before any text is read. It refuses a model that does not suit the objective."""

    @property
    @abc.abstractmethod
    def objective(self) -> Validated: ...

    @abc.abstractmethod
    def train_rows(self, numbers: np.ndarray, length: int, progress: float) -> Batch:
        """Each row follows from the seed and its own number, so no host needs another's. PADDING scores nothing.

        `progress` is the share of the run's steps that lie before these rows.
        """

    @abc.abstractmethod
    def held_out(self, most_tokens: int) -> HeldOut:
        """The same rows for every seed. It refuses a corpus that does not suit the objective."""


def method_of(settings: ObjectiveSettings) -> type[Method]:
    return importlib.import_module(f"lmscale.objectives.{MODULES[settings.name]}").METHOD


def unigram_loss(targets: np.ndarray) -> float:
    """Nats a token, for a predictor that knows only how often each of these targets occurs."""
    shares = np.unique(targets, return_counts=True)[1] / len(targets)
    return float(-(shares * np.log(shares)).sum())
