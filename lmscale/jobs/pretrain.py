"""The main job: pre-train a sweep of models on a corpus, with any objective, and score them."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence

import jax
import numpy as np
from etils import epath

from lmscale.data.corpus import Corpus, check_source
from lmscale.data.forms import check_font
from lmscale.errors import UserError
from lmscale.evaluation.model import Model
from lmscale.evaluation.suite import Suite, load_suite
from lmscale.jobs import plan as planning
from lmscale.jobs.configuring.request import Request
from lmscale.jobs.configuring.run_settings import RunSettings
from lmscale.jobs.configuring.vocabulary import planned_model
from lmscale.jobs.inputs import corpus_inputs, eval_inputs, existing, shared_corpus
from lmscale.jobs.running.course import MOST_VALIDATIONS, Course, Outcome, Snapshot, TrainingJob
from lmscale.jobs.running.training import run_sweep
from lmscale.models.parts import body
from lmscale.models.weights import Weights
from lmscale.objectives.base import Batch
from lmscale.objectives.method import HeldOut, method_of
from lmscale.parallel import hosts
from lmscale.parallel.mesh import Machine
from lmscale.results import Curve, Score
from lmscale.training import validation
from lmscale.training.divergence import require_recovered
from lmscale.training.logbook import Line
from lmscale.training.loop import Spent
from lmscale.training.plan import Plan, make_plan

Settings = RunSettings
# Validations along the way may score this many tokens for each one trained on: 1% of the compute.
VALIDATION_SHARE = 0.03


class Pretraining(Course):
    settings: RunSettings

    def __init__(self, settings: RunSettings, corpus: Corpus, suite: Suite, machine: Machine) -> None:
        self.plan = plan = plan_for(settings, machine, corpus.tokenizer.vocab_size)
        train, length = settings.train, plan.schedule.length
        corpus.check_fits(length, plan.model.vocab)
        self.settings = dataclasses.replace(settings, model=plan.model)
        self.corpus, self.suite, self.tokenizer = corpus, suite, corpus.tokenizer
        self.name, self.fingerprint = settings.objective.name, corpus.fingerprint
        self.score_every = settings.eval.every if suite.entries else None
        self.method = method_of(settings.objective)(
            *(plan.model, plan.execution, settings.objective, corpus),
            *(settings.seed, length, train.batch_size, train.isolate_documents),
        )
        self.objective = self.method.objective
        self.notes = [
            f"The corpus {settings.data.source or 'builtin'} has {corpus.train_tokens:,} training and "
            f"{corpus.validation_tokens:,} validation tokens; {corpus.remainder(length):,} "
            "fill no row and are left out.",
            *check_font(plan.model, corpus),
        ]
        # A few rows now, so that an unsuitable corpus is refused before any run starts.
        accuracies = [name for name in self.method.held_out(1).baselines if name.endswith(("acc", "auc"))]
        self.curves = [Curve("flops", name, "Training compute (FLOPs)", name) for name in accuracies]

    @functools.cached_property
    def _held_out(self) -> HeldOut:
        return self.method.held_out(self.settings.train.validation_tokens)

    def rows(self, step: int, numbers: np.ndarray) -> Batch:
        schedule = self.plan.schedule
        return self.method.train_rows(numbers, schedule.length_of(step), (step - 1) / schedule.steps)

    def spent(self, step: int) -> Spent:
        spent = super().spent(step)
        return spent._replace(epochs=self.corpus.epochs(spent.tokens))

    @property
    def validate_every(self) -> int:
        schedule = self.plan.schedule
        affordable = int(VALIDATION_SHARE * schedule.tokens / self._held_out.tokens)
        return math.ceil(schedule.steps / min(max(affordable, 1), MOST_VALIDATIONS))

    def require_healthy(self, lines: Sequence[Line]) -> None:
        before = self.method.last_stage * self.plan.schedule.steps
        for name in self.method.watched:
            require_recovered([line for line in lines if line["step"] - 1 >= before] or lines, name)

    def validate(self, snapshot: Snapshot) -> list[Score]:
        rows, baselines, tokens = self._held_out
        _, per_call = self.plan.layout(len(jax.tree.leaves(rows)[0]))
        tallies = snapshot.over_rows(validation.held_out, self.objective, rows, per_call)
        if snapshot.step == self.plan.schedule.steps:
            del self._held_out  # A sweep keeps its courses to the end.
        return validation.scores_of(tallies, baselines, tokens)

    def score(self, snapshot: Snapshot) -> Outcome:
        if not self.suite.entries:
            return Outcome()
        plan = self.plan
        params = body(snapshot.variables.params)
        weights = Weights(
            plan.model, params, self.live_vocab, plan.execution.precision, snapshot.weights_id()
        )
        model = Model(weights, self.tokenizer, snapshot.mesh, start_token=self.settings.eval.start_token)
        hosts.doing("the contamination check", may_take_long=True)
        return Outcome(
            self.suite.evaluate(
                snapshot.stoppable(model), snapshot.folder, self.corpus.training_texts, hosts.is_primary()
            )
        )


def plan_for(settings: RunSettings, machine: Machine, tokenizer_size: int | None = None) -> Plan:
    model = planned_model(settings.model, settings.data, tokenizer_size)
    workload = method_of(settings.objective).workload(model, settings.objective)
    if model.memory and not workload.remembered:
        raise UserError("model.memory is for objective.name=recurrent or permuted: set it to None.")
    if settings.eval.tasks and not model.causal:
        raise UserError(
            "eval.tasks asks a model to continue text, which an encoder cannot: "
            "set --config.eval.tasks= and score it with configs/finetune.py."
        )
    return make_plan(model, settings.train, settings.optimizer.name, settings.mesh, machine, workload)


def courses(runs: Mapping[str, RunSettings], machine: Machine, workdir: epath.Path) -> dict[str, Pretraining]:
    """The quick checks come first."""
    for data in dict.fromkeys(settings.data for settings in runs.values()):
        check_source(data)
    planning.require_fits({name: plan_for(settings, machine) for name, settings in runs.items()})
    hosts.doing("loading tasks and text", may_take_long=True)
    _suite.cache_clear()  # A task's file may have changed since this process's last command.
    suites = {name: _suite(settings.eval) for name, settings in runs.items()}
    corpus_for = functools.cache(lambda data: shared_corpus(data, workdir))
    return {name: Pretraining(run, corpus_for(run.data), suites[name], machine) for name, run in runs.items()}


_suite = functools.cache(load_suite)  # read once, for the courses and for `scored_with`


def _local_inputs(settings: RunSettings) -> list[str]:
    return corpus_inputs(settings.data) + eval_inputs(settings.eval) + existing([settings.model.font])


JOB = TrainingJob(
    "pretrain",
    RunSettings,
    plan_for,
    courses,
    _local_inputs,
    scored_with=lambda runs: [_suite(settings.eval).fingerprint for settings in runs],
)


def run(request: Request) -> int:
    return run_sweep(JOB, request)
