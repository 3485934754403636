"""Distillation on a corpus: all of DistilBERT's recipe, and the general stage of TinyBERT's."""

import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass, field

from etils import epath

from lmscale import files
from lmscale.data.corpus import Corpus, check_source
from lmscale.data.settings import DataSettings
from lmscale.errors import UserError
from lmscale.evaluation.suite import load_suite
from lmscale.jobs import plan as planning
from lmscale.jobs.configuring.fields import Flat
from lmscale.jobs.configuring.run_settings import RunSettings, TrainingSettings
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
from lmscale.jobs.finetune.settings import BERT_RECIPE
from lmscale.jobs.inputs import corpus_inputs, existing, shared_corpus
from lmscale.jobs.pretrain import Pretraining
from lmscale.jobs.running.base_model import find_base
from lmscale.jobs.running.course import TrainingJob
from lmscale.models.transformer import Params
from lmscale.objectives.base import Variables
from lmscale.objectives.distill_masked import TaughtTokens
from lmscale.objectives.masking_settings import MaskingSettings
from lmscale.objectives.settings import ObjectiveSettings
from lmscale.parallel import hosts
from lmscale.parallel.mesh import Machine
from lmscale.scaling.accounting import Workload, flops_per_token
from lmscale.training.plan import Plan, make_plan

TOKENS = 10**10  # about three passes over BERT's corpus
RECIPES = {
    "distilbert": {
        **THREE_LOSSES,
        "train.length": 512,
        "train.batch_size": 1024,
        "optimizer.learning_rate": 5e-4,
    },
    "tinybert": {
        **LAYER_LOSSES,
        "train.length": 128,
        "train.batch_size": 256,
        "optimizer.learning_rate": 1e-4,
    },
}


@dataclass(frozen=True)
class RowSettings:
    masking: MaskingSettings = field(default_factory=MaskingSettings)


@dataclass(frozen=True)
class Settings(StudentSettings, TrainingSettings):
    files: StudentFile = field(default_factory=StudentFile)
    data: DataSettings = field(default_factory=DataSettings)
    objective: RowSettings = field(default_factory=RowSettings)

    def __post_init__(self) -> None:
        TrainingSettings.__post_init__(self)
        if self.model.causal:
            raise UserError(
                "Distillation on a corpus needs an encoder as its teacher. A decoder can be distilled on a task: "
                "give --config.task or --config.files.train, and no data.source."
            )
        for name in ("tokenizer", "vocab_size"):
            if getattr(self.data, name) != getattr(DataSettings, name):
                raise UserError(f"The student has the teacher's tokenizer: leave data.{name} out.")
        self.objective.masking.refuse("span_boundary", "pre-training")

    @property
    def pretraining(self) -> RunSettings:
        """The same run without a teacher."""
        shared = {own.name: getattr(self, own.name) for own in dataclasses.fields(TrainingSettings)}
        objective = ObjectiveSettings("masked", self.objective.masking)
        return RunSettings(**shared, model=self.model, data=self.data, objective=objective)


def defaults(known: Flat) -> Flat:
    flat: Flat = (
        BERT_RECIPE | RECIPES[known.get("method", Settings.method)] | student_defaults(known, on_corpus=True)
    )
    given = flat | known
    return flat | {
        "train.tokens": TOKENS,
        "train.length": min(flat["train.length"], given["model.context"]),
        "objective.masking.pairs": "order" if (given["model.segment_types"] or 0) > 1 else "none",
    }


def plan_for(settings: Settings, machine: Machine) -> Plan:
    model, masking, imitation = settings.model, settings.objective.masking, settings.imitation
    unpaired = ObjectiveSettings("masked", dataclasses.replace(masking, pairs="none"))
    workload = dataclasses.replace(TaughtTokens.workload(model, unpaired), packed=masking.pairs != "none")
    if not imitation.loss.predicts:
        body = functools.partial(flops_per_token, model, predicted=0)
        workload = Workload(workload.params, body, packed=workload.packed)
    workload = with_teacher(workload, imitation, masking.rate)
    return make_plan(model, settings.train, settings.optimizer.name, settings.mesh, machine, workload)


class OnCorpus(Pretraining):
    def __init__(self, settings: Settings, corpus: Corpus, machine: Machine) -> None:
        alone, train = settings.pretraining, settings.train
        super().__init__(alone, corpus, load_suite(alone.eval), machine)
        self.settings, self.plan = settings, plan_for(settings, machine)  # type: ignore[assignment]
        self.teacher, self.loss = find_base(settings.base), settings.imitation.loss
        self.start = Start(settings, settings.files.student)
        self.method = TaughtTokens(
            *(settings.model, self.plan.execution, alone.objective, corpus),
            *(settings.seed, self.plan.schedule.length, train.batch_size, train.isolate_documents),
            *(self.teacher.model, self.loss),
        )
        self.objective = self.method.objective
        self.name = "masked" if self.loss.predicts else "imitation"
        self.fingerprint = files.fingerprint([corpus.fingerprint, self.start.fingerprint])
        self.curves = [curve for curve in self.curves if self.loss.predicts and curve.y == "val_masked_acc"]
        passes = corpus.epochs(self.plan.schedule.tokens)
        repeated = [f"The student makes {passes:,.1f} passes over that text."] * (passes > 1)
        self.notes = [*self.notes, *repeated, self.start.note]
        self._teacher_values()  # A teacher without a head is refused before any run starts.

    def _teacher_values(self) -> Params | None:
        if not self.loss.taught:
            return None
        return teacher_values(self.teacher, self.teacher.weights.heads, ["masked"] * bool(self.loss.soft))

    def starting_values(self) -> Variables:
        origin = self.start.origin
        heads = origin.weights.heads if origin and self.loss.predicts else {}
        kept = {name: head for name, head in heads.items() if name == "masked"}
        return Variables(self.start.values(kept), self._teacher_values())


def courses(runs: Mapping[str, Settings], machine: Machine, workdir: epath.Path) -> dict[str, OnCorpus]:
    for run in runs.values():
        if not run.data.source:
            raise UserError(
                "Give text to distil on, with --config.data.source=PATH, or a task, as in --config.task=sst2. "
                "configs/distill.py:tiny needs neither."
            )
        check_source(run.data)
    planning.require_fits({name: plan_for(run, machine) for name, run in runs.items()})
    hosts.doing("reading the text and the teacher", may_take_long=True)
    corpus_for = functools.cache(lambda data, base: shared_corpus(data, workdir, find_base(base).tokenizer))
    return {name: OnCorpus(run, corpus_for(run.data, run.base), machine) for name, run in runs.items()}


JOB = TrainingJob(
    "distill_general",
    Settings,
    plan_for,
    courses,
    lambda settings: corpus_inputs(settings.data) + existing([settings.base, settings.files.student]),
    defaults,
    defaults_follow=("stage", "alone", "from_scratch", "files.student"),
)
