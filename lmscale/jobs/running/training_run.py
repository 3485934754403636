"""One run of a sweep: start or resume it, train it to the end, and score it."""

import contextlib
import dataclasses
import functools
import logging
import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import optax
from etils import epath
from jax.sharding import Mesh

from lmscale import files, results
from lmscale.jobs.configuring.run_settings import TrainingSettings
from lmscale.jobs.running.course import Course, Outcome, Snapshot
from lmscale.jobs.running.workdir import RunConfig, stored_configs
from lmscale.models.settings import Execution, ModelSettings
from lmscale.objectives.base import Batch, Objective, SelfUpdating, Variables
from lmscale.parallel import hosts
from lmscale.parallel.mesh import build_mesh
from lmscale.results import Score
from lmscale.training import checkpoints
from lmscale.training.batches import Feeder
from lmscale.training.divergence import Diverged
from lmscale.training.logbook import Line, Logbook
from lmscale.training.loop import Loop, Observer
from lmscale.training.optimizers import make_optimizer
from lmscale.training.plan import Plan
from lmscale.training.progress import Progress
from lmscale.training.saver import Saver
from lmscale.training.settings import OptimizerSettings
from lmscale.training.signals import Signals
from lmscale.training.step import Trainer, TrainState, boxed_variables

logger = logging.getLogger(__name__)

KEPT_PROGRAMS = 4  # how many models' compiled programs stay in memory, at about 50 MB each


@dataclass(frozen=True)
class Run:
    folder: epath.Path
    course: Course
    config: RunConfig
    scored_with: str
    signals: Signals
    profile: bool = False
    _latest_validation: list[Score] = dataclasses.field(default_factory=list, init=False)

    @property
    def settings(self) -> TrainingSettings:
        return self.course.settings

    @property
    def plan(self) -> Plan:
        return self.course.plan

    def complete(self) -> Outcome:
        """Raises `Diverged` or `Stopped` if it does not get to the end."""
        if not self.course.trains:
            return self._score_untrained()
        step, scores = self.plan.schedule.steps, self._latest_validation
        variables = self._train().variables  # Scoring has better use for the memory of the moments.
        self.signals.check(self._mesh)
        self.course.require_healthy(self._lines_up_to(self.folder, step))
        if best := self._best():
            kept = checkpoints.metadata(epath.Path(best))
            logger.info("%s: the weights after step %d did best.", self.folder.name, kept["step"])
            abstract = self.trainer.abstract_state.variables.params
            variables = variables._replace(params=checkpoints.restore_weights(epath.Path(best), abstract))
            step, scores = kept["step"], [Score(**score) for score in kept["scores"]]
        outcome = self.course.score(self._snapshot(step, variables, self.folder))
        return outcome._replace(scores=[*scores, *outcome.scores])

    def _score_untrained(self) -> Outcome:
        hosts.doing("the start of a run", may_take_long=True)
        given = self.course.starting_values_for(self.trainer.abstract_state.variables)
        with jax.set_mesh(self._mesh):
            variables = self.trainer.start(self.settings.seed, given).variables
        del given
        snapshot = self._snapshot(0, variables, self.folder)
        validated, outcome = self.course.validate(snapshot), self.course.score(snapshot)
        return outcome._replace(scores=[*validated, *outcome.scores])

    @cached_property
    def _mesh(self) -> Mesh:
        return build_mesh(self.plan.shape)

    @cached_property
    def compiled_for(self) -> tuple[Any, ...]:
        optimizer = dataclasses.replace(self.settings.optimizer, learning_rate=1.0)
        return self.course.objective, self.plan.model, self.plan.execution, optimizer, self._mesh

    @property
    def trainer(self) -> Trainer:
        """Not kept here, since a sweep keeps its runs to the end."""
        return _trainer(*self.compiled_for)

    def batch(self, step: int) -> Batch:
        rows = self.plan.schedule.rows_of(step)
        layout = self.plan.layout(len(rows), self.plan.schedule.length_of(step))
        return Feeder(functools.partial(self.course.rows, step), self.trainer.batch_sharding)(rows, layout)

    def _train(self) -> TrainState:
        steps, train = self.plan.schedule.steps, self.settings.train
        checkpoint, start = hosts.from_primary(self._starting_point)
        lines = self._lines_up_to(epath.Path(checkpoint).parent.parent, start) if start else []
        if start and start - (logged := lines[-1]["step"] if lines else 0) >= train.log_every:
            logger.warning("%s: metrics.jsonl lacks steps %d to %d.", self.folder.name, logged + 1, start)
        hosts.doing("the start of a run", may_take_long=True)
        batch = functools.lru_cache(maxsize=1)(self.batch)  # The first is asked for twice.
        with ThreadPoolExecutor(1) as pool:  # The step compiles while the state is drawn or read.
            if start < steps:
                first = batch(start + 1)
                with jax.set_mesh(self._mesh):
                    self.trainer.compile_ahead(first, pool)
            state = self._state_at(epath.Path(checkpoint) if start else None)
        with (
            contextlib.closing(Logbook(self.folder, lines, hosts.is_primary())) as logbook,
            self._saver("checkpoints", train.keep_checkpoints) as saver,
            Progress(
                self.folder.name, steps, self.course.spent(steps).tokens, hosts.is_primary()
            ) as progress,
        ):
            loop = Loop(
                self.trainer,
                self.plan,
                batch,
                self.course.spent,
                self.settings.optimizer.learning_rate,
                self.settings.seed,
                functools.partial(self._save, saver),
                logbook,
                progress,
                self.signals,
                self._observers(logbook),
                self.folder / "profile" if self.profile else None,
                functools.partial(self._before_step, saver),
            )
            return loop.run(state, start)

    def _state_at(self, checkpoint: epath.Path | None) -> TrainState:
        seed, abstract = self.settings.seed, self.trainer.abstract_state
        needed = not checkpoint or abstract.variables.frozen
        given = self.course.starting_values_for(abstract.variables) if needed else None
        with jax.set_mesh(self._mesh):
            if checkpoint:
                return checkpoints.restore_state(checkpoint, abstract, self.trainer.frozen(seed, given))
            return self.trainer.start(seed, given)

    def _before_step(self, saver: Saver, step: int, state: TrainState) -> TrainState:
        saver.check()
        if not self.course.refresh_every or (step - 1) % self.course.refresh_every:
            return state
        # No stop is looked for here: the loop takes it after the step, and saves.
        snapshot = dataclasses.replace(self._snapshot(step - 1, state.variables), carry_on=hosts.doing)
        placed = jax.tree.map(
            lambda new, old: jax.make_array_from_callback(old.shape, old.sharding, new.__getitem__),
            self.course.refresh(snapshot),
            state.variables.carried,
        )
        return state._replace(variables=state.variables._replace(carried=placed))

    def _starting_point(self) -> tuple[str, int]:
        """The run's own latest checkpoint, or a later fork in the trunk that it shares with other budgets."""
        own = self.folder / "checkpoints"
        if found := [(step, own) for step in checkpoints.saved_steps(own)]:
            checkpoints.kept(self.folder)  # If its best weights were lost, later ones would pass for them.
        if last := self.plan.schedule.last_stable_step:
            for name, other in stored_configs(self.folder.parent, self.config.job).items():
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
    def _saver(self, subfolder: str, keep: int = 1) -> Iterator[Saver]:
        saver = Saver(self.folder / subfolder, keep)
        try:
            yield saver
        finally:
            with self.signals.waiting():
                saver.close()

    def _save(self, saver: Saver, step: int, state: TrainState) -> None:
        weights, left = self._weights_id(step, state.variables.params), self.plan.schedule.steps - step
        saver.save(step, state, {"weights": weights, "steps_left": left, "has_best": bool(self._best())})

    def _best(self) -> str:
        return hosts.from_primary(lambda: str(checkpoints.latest(self.folder / "best") or ""))

    def _weights_id(self, step: int, params: Any) -> str:
        """A run that is trained again on other hardware has the same settings, but not the same weights."""
        with jax.set_mesh(self._mesh):
            return files.fingerprint([self.config.weights_id, step, checkpoints.checksum(params)])

    def _snapshot(self, step: int, variables: Variables, folder: epath.Path | None = None) -> Snapshot:
        identity = functools.partial(self._weights_id, step, variables.params)
        return Snapshot(
            step, variables, self._mesh, self.trainer.batch_sharding, folder, identity, self._carry_on
        )

    def _observers(self, logbook: Logbook) -> list[Observer]:
        schedule, course = self.plan.schedule, self.course
        validate_every = self.settings.train.validate_every or course.validate_every

        def evaluate(step: int, state: TrainState) -> Line:
            # The last step's records are kept, and the final scores are read from them.
            snapshot = self._snapshot(step, state.variables, self.folder if step == schedule.steps else None)
            return {"scores": [dataclasses.asdict(score) for score in course.score(snapshot).scores]}

        def fork(step: int, state: TrainState) -> Line:
            if not self._best():  # A branch would lack the best weights from before it.
                logbook.flush()
                with self.signals.waiting(), self._saver("fork") as saver:
                    self._save(saver, step, state)
            return {}

        observers = [
            Observer(lambda step: step % validate_every == 0 or step == schedule.steps, self._validate)
        ]
        if score_every := course.score_every:
            observers.append(
                Observer(lambda step: step % score_every == 0 or step == schedule.steps, evaluate)
            )
        return [*observers, Observer(lambda step: step == schedule.last_stable_step, fork)]

    def _validate(self, step: int, state: TrainState) -> Line:
        scores = self._latest_validation[:] = self.course.validate(self._snapshot(step, state.variables))
        if any(score.metric == "val_loss" and not math.isfinite(score.value) for score in scores):
            raise Diverged("its validation loss is not finite")
        if (merit := self.course.merit(scores)) is not None and merit > hosts.from_primary(self._best_merit):
            params = state.variables.params
            kept = {"weights": self._weights_id(step, params), "step": step, "merit": merit}
            with self.signals.waiting(), self._saver("best") as saver:
                saver.save_weights(params, kept | {"scores": [dataclasses.asdict(score) for score in scores]})
        # A second task with the same metric, such as MNLI's mismatched set, is logged under both names.
        first = {score.metric: score.task for score in reversed(scores)}
        return {s.metric if first[s.metric] == s.task else f"{s.task}/{s.metric}": s.value for s in scores}

    def _best_merit(self) -> float:
        best = checkpoints.latest(self.folder / "best")
        return checkpoints.metadata(best)["merit"] if best else -math.inf

    def _carry_on(self, place: str) -> None:
        hosts.doing(place)
        self.signals.check(self._mesh)


@functools.lru_cache(maxsize=KEPT_PROGRAMS)
def _trainer(
    objective: Objective | SelfUpdating,
    model: ModelSettings,
    execution: Execution,
    settings: OptimizerSettings,
    mesh: Mesh,
) -> Trainer:
    """Runs that differ only in seed, rate or length share their compiled programs."""
    if isinstance(objective, SelfUpdating):
        return Trainer(objective, optax.identity(), mesh, platform=execution.platform)
    optimizer = make_optimizer(settings, model, execution.precision, boxed_variables(objective).params)
    return Trainer(objective, optimizer, mesh, settings.clip_norm, execution.platform)
