"""One run of a sweep: start or resume it, train it to the end, and score it."""

import contextlib
import dataclasses
import functools
import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

import jax
import numpy as np
from etils import epath
from jax.sharding import Mesh

from lmscale import files, results
from lmscale.data.corpus import Corpus
from lmscale.evaluation.interface import LanguageModel
from lmscale.evaluation.model import Model
from lmscale.evaluation.suite import Suite
from lmscale.jobs.run_settings import RunSettings
from lmscale.jobs.workdir import RunConfig, stored_configs
from lmscale.models.weights import Weights
from lmscale.objectives.base import Batch
from lmscale.objectives.causal_lm import CausalLM
from lmscale.parallel import hosts
from lmscale.parallel.mesh import build_mesh
from lmscale.results import Score
from lmscale.training import checkpoints
from lmscale.training.batches import Feeder, most_documents_in_a_row
from lmscale.training.divergence import Diverged, require_recovered
from lmscale.training.logbook import Line, Logbook
from lmscale.training.loop import Loop, Observer
from lmscale.training.optimizers import make_optimizer
from lmscale.training.plan import Plan
from lmscale.training.progress import Progress
from lmscale.training.settings import OptimizerSettings
from lmscale.training.signals import Signals
from lmscale.training.step import Trainer, TrainState
from lmscale.training.validation import Validation

logger = logging.getLogger(__name__)

MOST_VALIDATIONS = 10
# Validations along the way may score this many tokens for each one trained on: 1% of the compute.
VALIDATION_SHARE = 0.03


@dataclass(frozen=True)
class Run:
    folder: epath.Path
    settings: RunSettings
    config: RunConfig
    plan: Plan
    corpus: Corpus
    suite: Suite
    signals: Signals
    profile: bool = False
    _latest_validation: list[Score] = dataclasses.field(default_factory=list, init=False)

    def complete(self) -> list[Score]:
        """Raises `Diverged` or `Stopped` if it does not get to the end."""
        state = self._train()
        self.signals.check(self._mesh)
        require_recovered(self._lines_up_to(self.folder, self.plan.schedule.steps))
        params = state.variables.params
        del state  # Scoring has better use for the memory of the moments.
        return self._latest_validation + self._evaluate(params, self.plan.schedule.steps, self.folder)

    @cached_property
    def _mesh(self) -> Mesh:
        return build_mesh(self.plan.shape)

    @cached_property
    def _objective(self) -> CausalLM:
        tokenizer, execution = self.corpus.tokenizer, self.plan.execution
        if not self.settings.train.isolate_documents:
            return CausalLM(self.plan.model, execution, tokenizer.vocab_size)
        streams = (*self.corpus.train, *self.corpus.validation)
        most = max(most_documents_in_a_row(stream.offsets, self.plan.schedule.length) for stream in streams)
        execution = dataclasses.replace(execution, most_segments=most)
        return CausalLM(self.plan.model, execution, tokenizer.vocab_size, tokenizer.end_id)

    @cached_property
    def trainer(self) -> Trainer:
        return _trainer(
            self._objective, dataclasses.replace(self.settings.optimizer, learning_rate=1.0), self._mesh
        )

    @cached_property
    def _validation(self) -> Validation:
        rows = self.corpus.validation_rows(self.plan.schedule.length, self.settings.train.validation_tokens)
        return Validation(
            self._objective, rows, self.corpus.byte_lengths, self.plan, self.trainer.batch_sharding
        )

    def batch(self, step: int) -> Batch:
        read = functools.partial(self.corpus.train_rows, self.settings.seed, self.plan.schedule.length)
        rows = self.plan.schedule.rows_of(step)
        return Feeder(read, self._objective.make_batch, self.trainer.batch_sharding)(
            rows, self.plan.layout(len(rows))
        )

    def _train(self) -> TrainState:
        schedule = self.plan.schedule
        checkpoint, start = hosts.from_primary(self._starting_point)
        lines = self._lines_up_to(epath.Path(checkpoint).parent.parent, start) if start else []
        hosts.doing("the start of a run")
        with jax.set_mesh(self._mesh):
            if start:
                state = checkpoints.restore_state(epath.Path(checkpoint), self.trainer.abstract_state)
            else:
                state = self.trainer.init(np.uint32(self.settings.seed))
        with (
            contextlib.closing(Logbook(self.folder, lines, hosts.is_primary())) as logbook,
            self._saving("checkpoints", self.settings.train.keep_checkpoints) as save,
            Progress(self.folder.name, schedule.steps, schedule.tokens, hosts.is_primary()) as progress,
        ):
            loop = Loop(
                self.trainer,
                self.plan,
                self.batch,
                self.corpus.epochs,
                self.settings.optimizer.learning_rate,
                self.settings.seed,
                save,
                logbook,
                progress,
                self.signals,
                self._observers(logbook),
                self.folder / "profile" if self.profile else None,
            )
            return loop.run(state, start)

    def _starting_point(self) -> tuple[str, int]:
        """The run's own latest checkpoint, or a later fork in the trunk that it shares with other budgets."""
        own = self.folder / "checkpoints"
        found = [(step, own) for step in checkpoints.saved_steps(own)]
        if last := self.plan.schedule.last_stable_step:
            for name, other in stored_configs(self.folder.parent).items():
                fork = self.folder.parent / name / "fork"
                if self.config.shares_trunk(other):
                    found += [(step, fork) for step in checkpoints.saved_steps(fork) if step <= last]
        step, folder = max(found, key=lambda place: place[0], default=(0, own))
        if 0 < step < self.plan.schedule.steps:
            how = "resuming" if folder.parent == self.folder else f"branching off {folder.parent.name}"
            logger.info("%s: %s after step %d.", self.folder.name, how, step)
        return str(folder / str(step)), step

    def _lines_up_to(self, folder: epath.Path, step: int) -> list[Line]:
        return hosts.from_primary(
            lambda: [line for line in results.read_metrics(folder) if line["step"] <= step]
        )

    @contextlib.contextmanager
    def _saving(self, subfolder: str, keep: int) -> Iterator[Callable[[int, TrainState], None]]:
        saver = checkpoints.Saver(self.folder / subfolder, keep)
        try:
            yield lambda step, state: saver.save(step, state, self._weights_id(step, state.variables.params))
        finally:
            with self.signals.waiting():
                saver.close()

    def _weights_id(self, step: int, params: Any) -> str:
        """A run that is trained again on other hardware has the same settings, but not the same weights."""
        with jax.set_mesh(self._mesh):
            return files.fingerprint([self.config.weights_id, step, checkpoints.checksum(params)])

    def _observers(self, logbook: Logbook) -> list[Observer]:
        schedule, train, eval_every = self.plan.schedule, self.settings.train, self.settings.eval.every
        affordable = int(VALIDATION_SHARE * schedule.tokens / self._validation.tokens)
        validate_every = train.validate_every or math.ceil(
            schedule.steps / min(max(affordable, 1), MOST_VALIDATIONS)
        )

        def validate(step: int, state: TrainState) -> Line:
            self._latest_validation[:] = self._validate(state)
            return {score.metric: score.value for score in self._latest_validation}

        def evaluate(step: int, state: TrainState) -> Line:
            # The last step's records are kept, and the final scores are read from them.
            scores = self._evaluate(
                state.variables.params, step, self.folder if step == schedule.steps else None
            )
            return {"scores": [dataclasses.asdict(score) for score in scores]}

        def fork(step: int, state: TrainState) -> Line:
            logbook.flush()
            with self.signals.waiting(), self._saving("fork", 1) as save:
                save(step, state)
            return {}

        observers = [Observer(lambda step: step % validate_every == 0 or step == schedule.steps, validate)]
        if eval_every and self.suite.entries:
            observers.append(
                Observer(lambda step: step % eval_every == 0 or step == schedule.steps, evaluate)
            )
        return [*observers, Observer(lambda step: step == schedule.last_stable_step, fork)]

    def _validate(self, state: TrainState) -> list[Score]:
        with jax.set_mesh(self._mesh):
            scores = self._validation(state.variables, functools.partial(self._carry_on, "validation"))
        if not math.isfinite(scores[0].value):
            raise Diverged("its validation loss is not finite")
        return scores

    def _evaluate(self, params: Any, step: int, folder: epath.Path | None) -> list[Score]:
        if not self.suite.entries:
            return []
        tokenizer = self.corpus.tokenizer
        weights = Weights(
            self.plan.model,
            params,
            tokenizer.vocab_size,
            self.plan.execution.precision,
            self._weights_id(step, params),
        )
        model = Model(weights, tokenizer, self._mesh, start_token=self.settings.eval.start_token)
        stoppable = _BeforeEachCall(
            model, functools.partial(self._carry_on, f"the evaluation of step {step}")
        )
        hosts.doing("the contamination check", may_take_long=True)
        return self.suite.evaluate(
            cast(LanguageModel, stoppable), folder, self.corpus.training_texts, hosts.is_primary()
        )

    def _carry_on(self, place: str) -> None:
        hosts.doing(place)
        self.signals.check(self._mesh)


@functools.lru_cache(maxsize=4)
def _trainer(objective: CausalLM, settings: OptimizerSettings, mesh: Mesh) -> Trainer:
    """Runs that differ only in seed, rate or length share their compiled programs."""
    optimizer = make_optimizer(settings, objective.model, objective.execution.precision)
    return Trainer(objective, optimizer, mesh, settings.clip_norm, objective.execution.platform)


@dataclass(frozen=True)
class _BeforeEachCall:
    """Stands for a model, so that many hosts can agree to stop in the middle of an evaluation."""

    model: Model
    hook: Callable[[], None]

    def __getattr__(self, name: str) -> Any:
        if name in ("score", "score_documents", "generate"):
            self.hook()
        return getattr(self.model, name)
