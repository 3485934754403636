"""A run as a list of phases. Every step's rows and rate follow from its number alone, in exact host arithmetic."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from lmscale.errors import UserError
from lmscale.training.settings import TrainSettings

# Each batch size is a compiled program, so the linear ramp is climbed in a few stairs.
RAMP_STAIRS = 8


class Phase(NamedTuple):
    steps: int
    rows: int  # sequences per step
    length: int


@dataclass(frozen=True)
class Schedule:
    """Steps count from 1; step 0 is the state before any update."""

    train: TrainSettings
    length: int  # the longest
    phases: tuple[Phase, ...]
    branches: bool = True  # whether the objective lets a shorter run start just as a longer one does

    @cached_property
    def steps(self) -> int:
        return sum(phase.steps for phase in self.phases)

    @cached_property
    def tokens(self) -> int:
        return self.tokens_after(self.steps)

    def until(self, step: int) -> list[Phase]:
        """The phases, cut off after that step."""
        taken = []
        for phase in self.phases:
            taken.append(phase._replace(steps=min(step, phase.steps)))
            step -= taken[-1].steps
        return [phase for phase in taken if phase.steps]

    def rows_after(self, step: int) -> int:
        return sum(phase.steps * phase.rows for phase in self.until(step))

    def tokens_after(self, step: int) -> int:
        return sum(phase.steps * phase.rows * phase.length for phase in self.until(step))

    def length_of(self, step: int) -> int:
        return self.until(step)[-1].length

    def _seen(self, step: int) -> int:
        """The tokens by which the rate goes. A short row counts as a full one, so BERT's rate goes by steps."""
        return self.rows_after(step) * self.length

    def rows_of(self, step: int) -> range:
        """The numbers, in the run's endless stream of sequences, of those that this step trains on."""
        return range(self.rows_after(step - 1), self.rows_after(step))

    @cached_property
    def warmup_tokens(self) -> float:
        if self.train.warmup_steps is None:
            return self.train.warmup_fraction * self._seen(self.steps)
        return self._seen(self.train.warmup_steps)

    @cached_property
    def last_stable_step(self) -> int | None:
        """Under `wsd`, the last step that a longer run would take in just the same way."""
        train = self.train
        if (
            train.schedule != "wsd"
            or not self.branches
            or len(self.phases) > 1
            or (train.warmup_steps is None and train.warmup_fraction)
        ):
            return None
        step = math.floor(self._decay_span[0] / self.tokens_after(1))
        return step if 0 < step < self.steps else None

    @cached_property
    def _decay_span(self) -> tuple[float, float]:
        train, end = self.train, self._seen(self.steps)
        if train.schedule == "wsd":
            return max(self.warmup_tokens, end - round(train.cooldown_fraction * end)), end
        return self.warmup_tokens, max(self.warmup_tokens, train.decay_end * end)

    def rate(self, step: int) -> float:
        """The share of the peak learning rate that this step uses."""
        seen = self._seen(step)
        start, end = self._decay_span
        if seen <= self.warmup_tokens:
            return seen / self.warmup_tokens
        if self.train.schedule == "inverse_sqrt":
            return math.sqrt(max(self.warmup_tokens, self._seen(1)) / seen)
        if seen <= start:
            return 1.0
        # A floor of zero lies one step past the end, so that the last step is not wasted.
        end += 0 if self.train.final_rate else len(self.rows_of(self.steps)) * self.length
        progress = 1.0 if seen >= end else (seen - start) / (end - start)
        left = (1 + math.cos(math.pi * progress)) / 2 if self.train.schedule == "cosine" else 1 - progress
        return self.train.final_rate + (1 - self.train.final_rate) * left


def make_schedule(
    train: TrainSettings, length: int, flops_per_token: Callable[[int], float], branches: bool = True
) -> Schedule:
    if sum(budget is not None for budget in (train.steps, train.tokens, train.flops)) != 1:
        raise UserError("Give the run's length as exactly one of train.steps, train.tokens and train.flops.")
    starts_short = train.short_fraction and (train.short_length or length) < length
    phases = (_lengthening if starts_short else _ramping)(train, length, flops_per_token)
    schedule = Schedule(train, length, tuple(phase for phase in phases if phase.steps > 0), branches)
    if (train.warmup_steps or 0) > schedule.steps:
        raise UserError(
            f"train.warmup_steps={train.warmup_steps} is longer than the run's {schedule.steps} steps."
        )
    return schedule


def _lengthening(train: TrainSettings, length: int, flops_per_token: Callable[[int], float]) -> list[Phase]:
    if _ramp_sizes(train):
        raise UserError("A run cannot start with both shorter rows and fewer: set train.ramp_fraction=0.")
    short = train.short_length or length
    shares = {short: train.short_fraction, length: 1 - train.short_fraction}
    per_row = sum(share * n * (flops_per_token(n) if train.flops else 1) for n, share in shares.items())
    steps = train.steps or math.ceil((train.tokens or train.flops or 0) / per_row / train.batch_size - 1e-9)
    first = round(train.short_fraction * steps)
    return [Phase(first, train.batch_size, short), Phase(steps - first, train.batch_size, length)]


def _ramping(train: TrainSettings, length: int, flops_per_token: Callable[[int], float]) -> list[Phase]:
    sizes = _ramp_sizes(train)
    if train.steps:
        ramp_steps_per_row = train.ramp_fraction / (sum(sizes) / len(sizes)) if sizes else 0
        full_steps_per_row = (1 - train.ramp_fraction * bool(sizes)) / train.batch_size
        rows = train.steps / (ramp_steps_per_row + full_steps_per_row)
    else:
        rows = math.ceil((train.tokens or (train.flops or 0) / flops_per_token(length)) / length)
    # The batch grows linearly with the step, so every stair has the same number of steps.
    ramp_steps = int(train.ramp_fraction * rows / (sum(sizes) / len(sizes))) if sizes else 0
    ramp = [
        Phase(ramp_steps // len(sizes) + (stair < ramp_steps % len(sizes)), size, length)
        for stair, size in enumerate(sizes)
    ]
    ramp_rows = sum(phase.steps * phase.rows for phase in ramp)
    full_steps = train.steps - ramp_steps if train.steps else math.ceil((rows - ramp_rows) / train.batch_size)
    return [*ramp, Phase(full_steps, train.batch_size, length)]


def _ramp_sizes(train: TrainSettings) -> list[int]:
    first = train.ramp_from
    if not first or not train.ramp_fraction or first >= train.batch_size:
        return []
    rise = (train.batch_size - first) / RAMP_STAIRS
    sizes = {first * round(1 + stair * rise / first) for stair in range(RAMP_STAIRS)}
    return sorted(size for size in sizes if size < train.batch_size)
