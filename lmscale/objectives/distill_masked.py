"""Distillation on a corpus: the masked objective's rows and loss, and a frozen teacher that reads the same rows."""

from dataclasses import dataclass, replace
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array

from lmscale.data.corpus import PADDING
from lmscale.models.product import full_precision, product
from lmscale.models.settings import ModelSettings
from lmscale.models.transformer import Params
from lmscale.objectives.base import Batch, Tally, Term, Variables
from lmscale.objectives.cross_entropy import IGNORED
from lmscale.objectives.distill_losses import Imitation, LossSettings, Reading, divergence
from lmscale.objectives.masked_lm import MaskedLM, MaskedTokens, Output
from lmscale.objectives.method import HeldOut


@dataclass(frozen=True)
class TaughtMaskedLM:
    """The frozen tree is the teacher's, with its "masked" head if that is needed."""

    student: MaskedLM
    imitation: Imitation

    @property
    def teacher(self) -> MaskedLM:
        return replace(self.student, model=self.imitation.teacher)

    def init(self, key: Array) -> Variables:
        loss = self.imitation.loss

        def tree(own: MaskedLM, with_head: bool) -> Params:
            return {name: x for name, x in own.init(key).params.items() if with_head or name != "heads"}

        params = tree(self.student, loss.predicts)
        if projections := self.imitation.init_projections(jax.random.fold_in(key, 1)):
            params["aides"] = projections
        return Variables(params, tree(self.teacher, bool(loss.soft)))

    def terms(self, variables: Variables, batch: Batch, key: Array) -> tuple[dict[str, Term], None]:
        params, loss = variables.params, self.imitation.loss
        ours, theirs = self._readings(variables, batch, key)
        terms = loss.terms(self.imitation.tallies(params.get("aides", {}), ours, theirs, batch))
        if loss.predicts:
            output = self.student.output(params, ours.states, batch)
        if loss.hard:
            terms["hard"] = replace(self.student.term(output, batch), weight=loss.hard)
        if loss.soft:
            wanted = self.teacher.output(variables.frozen, theirs.states, batch)
            terms |= loss.terms({"soft": self._soft(output, wanted, batch)})
        return terms, None

    def held_out(self, variables: Variables, batch: Batch) -> dict[str, Tally]:
        params, loss = variables.params, self.imitation.loss
        ours, theirs = self._readings(variables, batch)
        metrics = self.imitation.held_out(params.get("aides", {}), ours, theirs, batch)
        if loss.predicts:
            output = self.student.output(params, ours.states.astype(jnp.float32), batch)
            metrics["val_loss"], metrics["val_masked_acc"] = self.student.tallies(output, batch)
        if loss.soft:
            wanted = self.teacher.output(variables.frozen, theirs.states.astype(jnp.float32), batch)
            metrics["val_soft_loss"] = self._soft(output, wanted, batch)
            metrics["teacher_loss"], metrics["teacher_masked_acc"] = self.teacher.tallies(wanted, batch)
        return metrics

    def _readings(
        self, variables: Variables, batch: Batch, key: Array | None = None
    ) -> tuple[Reading, Reading]:
        execution = self.student.execution
        return (
            self.imitation.student_reads(execution, variables.params, batch, key),
            self.imitation.teacher_reads(execution, variables.frozen, batch),
        )

    def _soft(self, student: Output, teacher: Output, batch: Batch) -> Tally:
        targets = batch["targets"]
        chosen = targets != IGNORED

        def logits(hidden: Array, table: Array) -> Array:
            with full_precision(hidden.dtype):
                flat = product(hidden.reshape(targets.size, -1), table.astype(hidden.dtype).T, "float32")
            return jnp.where(jnp.arange(len(table)) < self.student.live_vocab, flat, -1e9).reshape(
                *targets.shape, -1
            )

        def losses(scores: Array) -> Tally:
            each = optax.softmax_cross_entropy_with_integer_labels(scores, jnp.maximum(targets, 0))
            return Tally(jnp.where(chosen, each, 0).sum(1), chosen.sum(1))

        return divergence(losses, logits(*student), logits(*teacher), self.imitation.loss.temperature)


@dataclass(frozen=True, eq=False)
class TaughtTokens(MaskedTokens):
    """Rows may hold pairs of texts, so that the student learns both segment types, but no pair is judged."""

    teacher: ModelSettings
    loss: LossSettings

    @cached_property
    def objective(self) -> MaskedLM | TaughtMaskedLM:
        student = replace(self.masked_lm, pairs=False)
        return (
            TaughtMaskedLM(student, Imitation(self.model, self.teacher, self.loss))
            if self.loss.taught
            else student
        )

    def train_rows(self, numbers: np.ndarray, length: int, progress: float) -> Batch:
        rows = self._adapted(super().train_rows(numbers, length, progress))
        return {**rows, "real": rows["real"] & (numbers != PADDING)[:, None]}

    def held_out(self, most_tokens: int) -> HeldOut:
        rows, baselines, tokens = super().held_out(most_tokens)
        kept = ("val_loss", "val_masked_acc") if self.loss.predicts else ()
        return HeldOut(self._adapted(rows), {name: baselines[name] for name in kept}, tokens)

    def _adapted(self, masked: Batch) -> Batch:
        """Where nothing is predicted, nothing is hidden either."""
        rows = {name: column for name, column in masked.items() if not name.startswith("pair_")}
        rows["real"] = rows["segments"] > 0 if "segments" in rows else np.ones_like(rows["text"])
        if not self.loss.predicts:
            row, slot = np.nonzero(rows["targets"] != IGNORED)
            rows["tokens"][row, rows["places"][row, slot]] = rows["targets"][row, slot]
        return rows
