"""What a job that trains must say about itself and its runs. Sweeps, checkpoints and the report are shared."""

import abc
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from etils import epath
from jax.sharding import Mesh, NamedSharding

from lmscale.data.forms import written_forms
from lmscale.data.tokenizer import Tokenizer
from lmscale.evaluation.model import Model
from lmscale.jobs.configuring.fields import Flat
from lmscale.jobs.configuring.run_settings import TrainingSettings
from lmscale.objectives.base import Batch, Objective, SelfUpdating, Variables
from lmscale.parallel.mesh import Machine
from lmscale.results import Curve, Score, Table
from lmscale.training.batches import Feeder, over_rows
from lmscale.training.divergence import require_recovered
from lmscale.training.logbook import Line
from lmscale.training.loop import Spent
from lmscale.training.plan import Plan

MOST_VALIDATIONS = 10


class Outcome(NamedTuple):
    scores: Sequence[Score] = ()
    tables: Sequence[Table] = ()


@dataclass(frozen=True)
class Snapshot:
    """A run after some step, for a course to look at. All hosts look together; only the primary writes."""

    step: int
    variables: Variables
    mesh: Mesh
    batch_sharding: NamedSharding
    folder: epath.Path | None  # where to keep records, if these are the run's final weights
    weights_id: Callable[[], str]
    carry_on: Callable[[str], None]  # says what is being done, and raises if the run was asked to stop

    def over_rows(
        self,
        function: Callable[[Any, Variables, Batch], Any],
        objective: Any,
        rows: Batch,
        rows_per_call: int,
    ) -> Any:
        """`function(objective, variables, batch)` on all of `rows`: a tree of arrays with an entry for each row."""
        feeder = Feeder(lambda numbers: jax.tree.map(lambda x: x[numbers], rows), self.batch_sharding)
        count, between = len(jax.tree.leaves(rows)[0]), functools.partial(self.carry_on, "validation")
        with jax.set_mesh(self.mesh):
            return over_rows(function, objective, self.variables, feeder, count, rows_per_call, between)

    def stoppable(self, model: Model) -> Model:
        """The same model, but many hosts can agree to stop between its calls."""
        hook = functools.partial(self.carry_on, f"the evaluation of step {self.step}")
        return cast(Model, _BeforeEachCall(model, hook))


class Course(abc.ABC):
    """What one run learns from, and how it is judged. Making one checks the input, but compiles nothing."""

    name: str  # of the objective; the report compares losses only within one
    settings: TrainingSettings  # as they are stored, with `model` resolved
    plan: Plan
    objective: Objective | SelfUpdating
    tokenizer: Tokenizer
    fingerprint: str  # of the data and the starting weights: a run with another is not resumed
    notes: Sequence[str] = ()  # for the log and the report
    curves: Sequence[Curve] = ()
    labels: Sequence[str] = ()
    frozen_base: Mapping[str, Any] | None = (
        None  # from `Base.record`, if the run saves only a part of its model
    )
    score_every: int | None = None  # steps between calls of `score` during training
    refresh_every: int | None = None  # steps between calls of `refresh`
    trains: bool = True  # False only scores the starting weights, and saves none

    @abc.abstractmethod
    def rows(self, step: int, numbers: np.ndarray) -> Batch:
        """Some of the step's rows, as a pure function of the seed and these two. PADDING counts for nothing."""

    @abc.abstractmethod
    def validate(self, snapshot: Snapshot) -> list[Score]:
        """Called along the way and at the end. The scores go to metrics.jsonl, and the last to results.csv."""

    def score(self, snapshot: Snapshot) -> Outcome:
        """Whatever else is to be measured or written once training is over."""
        return Outcome()

    def merit(self, scores: Sequence[Score]) -> float | None:
        """How good a validation was, if the run is to end with its best weights and not its last."""
        return None

    def starting_values(self) -> Variables | None:
        """Leaves, in host memory, that replace the objective's random ones."""
        return None

    def starting_values_for(self, wanted: Variables) -> Variables | None:
        """Those, and the tokenizer's spellings or glyphs for a model that reads them and has none from a base."""
        given = self.starting_values()
        params = given.params if given else {}
        if "forms" not in wanted.params or "forms" in params:
            return given
        forms = written_forms(self.plan.model, self.tokenizer)
        return (given or Variables({}))._replace(params={**params, "forms": forms})

    def refresh(self, snapshot: Snapshot) -> Any:
        """A new carried tree in host memory, such as fresh rollouts. The first call comes before any step."""
        raise NotImplementedError

    def spent(self, step: int) -> Spent:
        return Spent(self.plan.schedule.tokens_after(step), self.plan.flops_after(step), None)

    @property
    def validate_every(self) -> int:
        """Where train.validate_every is not set."""
        return math.ceil(self.plan.schedule.steps / MOST_VALIDATIONS)

    @property
    def live_vocab(self) -> int:
        """The rows of the output layer that the softmax runs over."""
        return self.tokenizer.vocab_size

    def require_healthy(self, lines: Sequence[Line]) -> None:
        require_recovered(lines)

    def save_beside(self, folder: epath.Path) -> None:
        """What the run's folder needs besides weights, if the model is to be used on its own."""
        self.tokenizer.save(folder / "tokenizer")


@dataclass(frozen=True)
class TrainingJob:
    """A job's module names this JOB, and its settings class Settings."""

    name: str
    settings: type  # a subclass of TrainingSettings
    plan: Callable[[Any, Machine], Plan]  # for --plan and --launch: it reads as little as it can
    courses: Callable[
        [Mapping[str, Any], Machine, epath.Path], Mapping[str, Course]
    ]  # by run; gets the workdir
    local_inputs: Callable[[Any], Sequence[str]]  # paths that a cluster would have to see
    defaults: Callable[[Flat], Flat] = lambda known: {}
    # For each of these settings: a finished run is scored again, without training, when this changes.
    scored_with: Callable[[Sequence[Any]], Sequence[str]] = lambda settings: ["final"] * len(settings)
    # Besides `base`: runs that are meant to differ in one of these may differ in anything, as defaults follow.
    defaults_follow: Sequence[str] = ()
    keeps_best: bool = False  # its validations may choose a run's weights, so a resumed run cannot move them


@dataclass(frozen=True)
class _BeforeEachCall:
    model: Model
    hook: Callable[[], None]

    def __getattr__(self, name: str) -> Any:
        if name in ("score", "score_documents", "generate", "sample_tokens"):
            self.hook()
        return getattr(self.model, name)
