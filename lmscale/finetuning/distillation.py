"""A task's objective with a fine-tuned teacher beside it, for every shape of task that has a head."""

import functools
from dataclasses import dataclass, field, replace

import jax
from jaxtyping import Array

from lmscale.finetuning.objective import MIX, TaskObjective, mix_layers
from lmscale.objectives.base import Batch, Tally, Term, Variables
from lmscale.objectives.distill_losses import Imitation, Reading, divergence

TEACHER = "teacher"  # its name in the frozen tree, which is merged with the student's


@dataclass(frozen=True)
class TaughtTask(TaskObjective):
    imitation: Imitation = field(kw_only=True)
    teacher_mixes: bool = False

    @property
    def teacher(self) -> TaskObjective:
        return TaskObjective(
            *(self.imitation.teacher, replace(self.execution, remat="none"), self.shape, self.summary),
            self.live_vocab,
            mixes=self.teacher_mixes,
        )

    def init(self, key: Array) -> Variables:
        params = super().init(key).params
        if projections := self.imitation.init_projections(jax.random.fold_in(key, 3)):
            params["aides"] = projections
        return Variables(params, {TEACHER: self.teacher.init(key).params})

    def terms(self, variables: Variables, batch: Batch, key: Array) -> tuple[dict[str, Term], None]:
        params, frozen, loss = variables.params, variables.frozen[TEACHER], self.imitation.loss
        body_key, head_key = jax.random.split(key)
        ours, theirs = self._readings(variables, batch, body_key)
        tallies = self.imitation.tallies(params.get("aides", {}), ours, theirs, batch)
        logits = self.logits(params, ours.states, batch, head_key)
        losses = functools.partial(self.shape.losses, rows=batch)
        if loss.hard:
            tallies["hard"] = losses(logits)
        if loss.soft:
            states = mix_layers(frozen["heads"][MIX], theirs.trace) if self.teacher_mixes else theirs.states
            wanted = self.teacher.logits(frozen, states, batch)
            tallies["soft"] = divergence(losses, logits, wanted, loss.temperature)
        return loss.terms(tallies), None

    def held_out_imitation(self, variables: Variables, batch: Batch) -> dict[str, Tally]:
        projections = variables.params.get("aides", {})
        return self.imitation.held_out(projections, *self._readings(variables, batch), batch)

    def _readings(
        self, variables: Variables, batch: Batch, key: Array | None = None
    ) -> tuple[Reading, Reading]:
        return (
            self.imitation.student_reads(self.execution, variables.params, batch, key),
            self.imitation.teacher_reads(self.execution, variables.frozen[TEACHER], batch),
        )
