"""The one training loop. The host stays a few steps ahead of the devices and never waits for the newest."""

import collections
import contextlib
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np
from etils import epath

from lmscale.errors import Stopped
from lmscale.objectives.base import Batch
from lmscale.parallel import hosts
from lmscale.parallel.hardware import chip_for
from lmscale.training.batches import prefetched
from lmscale.training.divergence import MOST_SKIPPED, Diverged
from lmscale.training.logbook import Line, Logbook
from lmscale.training.plan import Plan
from lmscale.training.progress import Progress
from lmscale.training.signals import Signals
from lmscale.training.step import Metrics, Trainer, TrainState

logger = logging.getLogger(__name__)

STEPS_AHEAD = 2
CHECKPOINT_SECONDS = 600
PROFILED_STEPS = 5
# What a host may ask of all hosts. A signal's number asks them to stop, and outranks these.
CARRY_ON, SAVE = 0, 1


class Observer(NamedTuple):
    """Looks at the state after some steps. What it returns joins the step's line of metrics."""

    due: Callable[[int], bool]
    look: Callable[[int, TrainState], Line]


class Spent(NamedTuple):
    tokens: int
    flops: float
    epochs: float | None  # passes over the data


class _Queued(NamedTuple):
    step: int
    metrics: Metrics
    wish: Any  # the highest of any host


@dataclass
class Loop:
    trainer: Trainer
    plan: Plan
    batch: Callable[[int], Batch]
    spent: Callable[[int], Spent]  # after that step
    peak_rate: float
    seed: int
    save: Callable[[int, TrainState], None]
    logbook: Logbook
    progress: Progress
    signals: Signals
    observers: Sequence[Observer] = ()
    profile_folder: epath.Path | None = None
    before_step: Callable[[int, TrainState], TrainState] = lambda step, state: state
    _queue: collections.deque[_Queued] = field(default_factory=collections.deque)
    _clock: tuple[int, float] | None = (
        None  # a step that had ended at a moment since which only steps have run
    )
    _saved_at: float = field(default_factory=time.monotonic)
    _wish: int = CARRY_ON
    _skipped: int = 0

    def run(self, state: TrainState, start: int) -> TrainState:
        """Trains from after step `start` to the end, and leaves a checkpoint there or wherever it is stopped."""
        schedule, every = self.plan.schedule, self.plan.schedule.train.checkpoint_every
        batches = prefetched(self.batch, range(start + 1, schedule.steps + 1))
        with self.signals.waiting(), contextlib.closing(batches), contextlib.ExitStack() as profile:
            self._skipped = max((line.get("skipped", 0) for line in self.logbook.lines), default=0)
            if start:
                self._observe(start, state)  # Again, since a stop may have cut it short.
            for step, batch in batches:
                hosts.doing(f"step {step}")
                state = self._dispatch(step, self.before_step(step, state), batch)
                if self.profile_folder and step == start + 1:
                    self._settle(0)
                    profile.enter_context(jax.profiler.trace(self.profile_folder))
                if self.profile_folder and step == start + 1 + PROFILED_STEPS:
                    self._settle(0)
                    profile.close()
                self._settle(self._steps_ahead)
                saving = self._wish or step == schedule.steps or (every and step % every == 0)
                if saving or any(observer.due(step) for observer in self.observers):
                    self._settle(0)
                    if saving or self._wish:
                        self._save(step, state)
                    if self._wish > SAVE:
                        raise Stopped(self._wish)
                    self._observe(step, state)
                    self._wish, self._clock = CARRY_ON, (step, time.monotonic())
        return state

    @property
    def _steps_ahead(self) -> int:
        """On a CPU every queued step takes its working memory at once, which only small ones can afford."""
        memory = self.plan.memory
        return (
            0 if self.plan.machine.platform == "cpu" and memory.total - memory.state > 2**28 else STEPS_AHEAD
        )

    def _dispatch(self, step: int, state: TrainState, batch: Batch) -> TrainState:
        rate = np.float32(self.peak_rate * self.plan.schedule.rate(step))
        with jax.set_mesh(self.trainer.mesh):
            state, metrics = self.trainer.step(state, batch, rate, np.uint32(self.seed), np.uint32(step))
        overdue = (
            not self.plan.schedule.train.checkpoint_every
            and time.monotonic() - self._saved_at > CHECKPOINT_SECONDS
        )
        wish = self.signals.received or (SAVE if overdue else CARRY_ON)
        self._queue.append(_Queued(step, metrics, hosts.highest(wish, self.trainer.mesh)))
        return state

    def _settle(self, ahead: int) -> None:
        """Takes in the oldest steps' results, until only `ahead` are outstanding."""
        schedule = self.plan.schedule
        while len(self._queue) > ahead:
            step, metrics, wish = self._queue.popleft()
            metrics["loss"].block_until_ready()
            self._wish = max(self._wish, int(wish))
            due = any(observer.due(step) for observer in self.observers)
            if due or step in (1, schedule.steps) or step % schedule.train.log_every == 0:
                self._log(step, {name: value.item() for name, value in jax.device_get(metrics).items()})
            # The first step also spent time compiling, so timing starts after it.
            self._clock = self._clock or (step, time.monotonic())

    def _place(self, step: int) -> Line:
        spent = self.spent(step)
        return {"step": step, "tokens": spent.tokens, "flops": spent.flops}

    def _log(self, step: int, metrics: Line) -> None:
        plan, schedule = self.plan, self.plan.schedule
        spent, now = self.spent(step), time.monotonic()
        in_a_row, skipped = metrics.pop("skipped_in_a_row"), metrics.pop("skipped")
        line = self._place(step) | metrics | {"learning_rate": self.peak_rate * schedule.rate(step)}
        line["epochs"] = spent.epochs
        if self._clock and step > self._clock[0]:
            before, seconds = self.spent(self._clock[0]), now - self._clock[1]
            line["tokens_per_second"] = (spent.tokens - before.tokens) / seconds
            if chip := chip_for(plan.machine.kind):
                work = plan.conventional_flops(spent.flops - before.flops) / seconds
                line["mfu"] = work / (chip.peak_flops * plan.machine.devices)
        self._clock = (step, now)
        if skipped > self._skipped:
            logger.warning(
                "By step %d, %d update(s) were skipped: their gradient was not finite.", step, skipped
            )
            line["skipped"] = self._skipped = skipped
        self.logbook.add(line)
        self.progress.update(line)
        if in_a_row >= MOST_SKIPPED or (step == schedule.steps and in_a_row > step / 2):
            raise Diverged(f"the gradient was not finite for {in_a_row} steps in a row, up to step {step}")

    def _observe(self, step: int, state: TrainState) -> None:
        try:
            for observer in self.observers:
                if observer.due(step):
                    with self.signals.waiting(False):
                        self.signals.check(self.trainer.mesh)
                        seen = observer.look(step, state)
                    self.logbook.add(self._place(step) | seen)
        except Stopped:
            self._save(step, state)
            raise

    def _save(self, step: int, state: TrainState) -> None:
        hosts.doing(f"the checkpoint of step {step}")
        self.logbook.flush()
        self.save(step, state)
        self._saved_at = time.monotonic()
