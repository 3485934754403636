"""Distillation on a task, from a teacher that is fine-tuned on it: first its layers, then its logits."""

import copy
import dataclasses
import functools
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
from etils import epath

from lmscale import files
from lmscale.errors import UserError
from lmscale.finetuning import planning
from lmscale.finetuning.distillation import TEACHER, TaughtTask
from lmscale.finetuning.material import Material, load_material
from lmscale.finetuning.objective import MIX
from lmscale.finetuning.packing import Packing
from lmscale.finetuning.settings import FileSettings
from lmscale.finetuning.splits import DEV
from lmscale.finetuning.starting import kept_heads
from lmscale.finetuning.tasks import find_task
from lmscale.jobs.configuring.fields import Flat
from lmscale.jobs.distill.student import (
    LAYER_LOSSES,
    THREE_LOSSES,
    Start,
    StudentFile,
    StudentSettings,
    student_defaults,
    teacher_values,
    with_teacher,
)
from lmscale.jobs.finetune import course as finetune_course
from lmscale.jobs.finetune import job as finetune
from lmscale.jobs.finetune import settings as finetune_settings
from lmscale.jobs.finetune.settings import FinetuneSettings
from lmscale.jobs.running.base_model import find_base
from lmscale.jobs.running.course import Outcome, Snapshot, TrainingJob
from lmscale.models.transformer import Params
from lmscale.objectives.base import Variables
from lmscale.parallel import hosts
from lmscale.parallel.mesh import Machine
from lmscale.results import Curve, Score
from lmscale.training import validation
from lmscale.training.plan import Plan

logger = logging.getLogger(__name__)

LAYERS = {**LAYER_LOSSES, "epochs": 20, "optimizer.learning_rate": 5e-5}
LOGITS = {
    "distilbert": {**THREE_LOSSES, "epochs": 3, "optimizer.learning_rate": 3e-5},
    "tinybert": {"loss.hard": 0.0, "loss.soft": 1.0, "epochs": 3, "optimizer.learning_rate": 3e-5},
}


@dataclass(frozen=True)
class TaskFiles(StudentFile, FileSettings):
    pass


@dataclass(frozen=True)
class Settings(StudentSettings, FinetuneSettings):
    files: TaskFiles = field(default_factory=TaskFiles)

    def __post_init__(self) -> None:
        if self.trained != "all" or self.lm_weight or not self.trains:
            raise UserError("trained, lm_weight and epochs=0 are for configs/finetune.py: leave them out.")
        FinetuneSettings.__post_init__(self)
        if not find_task(self.task).shape.head:
            raise UserError("Generated text cannot be distilled: the task must be one with a head.")


def defaults(known: Flat) -> Flat:
    recipe = LAYERS if known.get("stage") == "layers" else LOGITS[known.get("method", Settings.method)]
    flat = finetune_settings.defaults(known | {"epochs": recipe["epochs"]})
    dropout = {name: value for name, value in flat.items() if name.endswith("dropout")}
    flat |= student_defaults(known, on_corpus=False) | dropout | recipe
    return flat | {"train.length": min(flat["train.length"], (flat | known)["model.context"])}


def teacher_heads(settings: Settings, material: Material) -> Params:
    """In the order of the task's labels; none if it is not fine-tuned. A teacher of other labels is refused."""
    teacher = find_base(settings.base)
    if material.shape.head not in teacher.weights.heads:
        return {}
    return kept_heads(teacher.weights, teacher.model, material.shape, settings.labels, trains=False)


def plan_for(settings: Settings, material: Material, machine: Machine) -> tuple[Plan, Packing]:
    imitation, (plan, packing) = settings.imitation, finetune_course.plan_for(settings, material, machine)
    if not imitation.loss.taught:
        return plan, packing
    teacher_heads(settings, material)  # so that a chain is refused before its first stage
    return planning.plan_packed(
        *(settings.model, settings.train, settings.optimizer.name, settings.mesh, machine),
        *(with_teacher(plan.workload, imitation), packing.examples, settings.epochs, settings.seed),
    )


class OnTask(finetune_course.Finetuning):
    def __init__(self, settings: Settings, material: Material, machine: Machine) -> None:
        self.teacher, self.loss = find_base(settings.base), settings.imitation.loss
        self.start = Start(settings, settings.files.student)
        student = dataclasses.replace(settings, base=settings.files.student or settings.base)
        super().__init__(student, material, machine)
        self.settings = dataclasses.replace(self.settings, base=settings.base)
        self.fingerprint = files.fingerprint([material.fingerprint, self.start.fingerprint])
        self._heads.pop(MIX, None)
        self.objective = dataclasses.replace(self.objective, mixes=False)
        if not self.loss.taught:
            return
        self._teacher_heads = teacher_heads(settings, material)
        if not self._teacher_heads:
            raise UserError(
                f"The teacher {settings.base} is not fine-tuned on {material.task.name}. Do that first, with "
                "configs/finetune.py, or leave out --config.stage."
            )
        self.plan, self.packing = plan_for(settings, material, machine)
        fields: dict[str, Any] = {**vars(self.objective), "execution": self.plan.execution}
        self.objective = TaughtTask(
            **fields,
            imitation=settings.imitation,
            teacher_mixes=MIX in self._teacher_heads,
        )
        if not self.loss.predicts:
            self.name, self.curves = "imitation", [Curve("step", "val_loss", "Step", "Dev loss")]

    def _starting_notes(self) -> list[str]:
        return [self.start.note, *[finetune_course.CHOSEN] * self.loss.predicts]

    def starting_values(self) -> Variables:
        params = self.start.values(self._heads)
        if not self.loss.taught:
            return Variables(params)
        needed = jax.eval_shape(self.objective.init, jax.random.key(0)).frozen[TEACHER]["heads"]
        return Variables(params, {TEACHER: teacher_values(self.teacher, self._teacher_heads, list(needed))})

    def validate(self, snapshot: Snapshot) -> list[Score]:
        """While the head does not learn, the task's metric would say nothing."""
        if self.loss.predicts:
            return super().validate(snapshot)
        packing, per_call = planning.pack_once(self.plan, self.material.examples[DEV])
        tallies = snapshot.over_rows(
            TaughtTask.held_out_imitation, self.objective.on(packing), packing.rows(), per_call
        )
        return validation.scores_of(tallies, {}, len(self.material.items[DEV]))

    def merit(self, scores: Sequence[Score]) -> float | None:  # type: ignore[override]
        return super().merit(scores) if self.loss.predicts else None

    def score(self, snapshot: Snapshot) -> Outcome:
        if not self.loss.predicts:
            return Outcome()
        outcome = super().score(snapshot)
        return outcome._replace(scores=[*outcome.scores, *self._teacher_scores(snapshot)])

    def _teacher_scores(self, snapshot: Snapshot) -> list[Score]:
        """On the same dev set. One near the baseline betrays a teacher of another task."""
        if not isinstance(self.objective, TaughtTask):
            return []
        twin = copy.copy(self)
        twin.objective = self.objective.teacher
        seen = twin._look(
            dataclasses.replace(snapshot, variables=Variables(snapshot.variables.frozen[TEACHER])), DEV
        )
        scores = self.material.scores(DEV, [own["prediction"] for own in seen.predictions], DEV)
        headline = next(score for score in scores if score.primary)
        logger.info("The teacher's dev %s is %.4f.", headline.metric, headline.value)
        return [dataclasses.replace(headline, metric=f"teacher_{headline.metric}", primary=False)]


def courses(runs: Mapping[str, Settings], machine: Machine, workdir: epath.Path) -> dict[str, OnTask]:
    hosts.doing("reading the examples and the teacher", may_take_long=True)
    load = functools.cache(lambda settings, template, _: load_material(settings, template))
    return {name: OnTask(run, finetune.material_for(run, load), machine) for name, run in runs.items()}


JOB = TrainingJob(
    "distill_task",
    Settings,
    lambda settings, machine: plan_for(settings, finetune.material_for(settings), machine)[0],
    courses,
    finetune.local_inputs,
    defaults,
    finetune.scored_with,
    defaults_follow=("task", "stage", "alone", "trained", "from_scratch", "files.student"),
    keeps_best=True,
)
