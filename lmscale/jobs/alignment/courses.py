"""The courses of alignment: what every stage does, what those on packed records do, and those that make a policy."""

import abc
import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from etils import epath

from lmscale import files
from lmscale.alignment import recipes
from lmscale.alignment.examples import LeftOut
from lmscale.alignment.functions import find_function
from lmscale.alignment.policy import Policy
from lmscale.alignment.records import Kind
from lmscale.alignment.sampling import HELD_OUT_SEED, Samples, inference_model, sample, sampling_keys
from lmscale.alignment.splits import Item, Split, load_split
from lmscale.evaluation.model import Model
from lmscale.evaluation.suite import load_suite
from lmscale.finetuning import planning
from lmscale.finetuning.packing import Packing, by_example
from lmscale.jobs.alignment.settings import AlignmentSettings, PolicySettings
from lmscale.jobs.alignment.start import Start
from lmscale.jobs.running.course import Course, Outcome, Snapshot
from lmscale.models.weights import Weights
from lmscale.objectives.base import Batch, Variables
from lmscale.parallel import hosts
from lmscale.parallel.mesh import Machine
from lmscale.results import Score, Table
from lmscale.training import validation
from lmscale.training.loop import Spent

SHOWN = 8  # samples in the report
PRIMARY = ("task_score", "label_share")  # these do not depend on a learned reward


class Stage(Course):
    kind: Kind
    needs_reference = False
    start: Start
    split: Split
    policy: Policy

    def __init__(self, settings: AlignmentSettings, machine: Machine) -> None:
        self.start = start = Start.of(settings)
        self.settings = replace(settings, start_token=start.start_token)
        self.tokenizer = start.tokenizer
        self.lay_out(settings, machine)

    @abc.abstractmethod
    def lay_out(self, settings: Any, machine: Machine) -> None:
        """Sets `split` and `plan`, which is all that --plan needs."""

    def prepare(self, workdir: epath.Path) -> None:
        """The rest, which reads weights. A subclass adds its objective."""
        base = self.start.base
        self.policy = self.start.policy(self.plan.execution, self.needs_reference)
        self.fingerprint = files.fingerprint([self.split.fingerprint, base and base.fingerprint])
        self.frozen_base = base.record if base and self.plan.model.lora_rank else None
        self.notes = list(self.split.notes)
        if self.needs_reference and (self.plan.model.dropout or self.plan.model.attention_dropout):
            self.notes.append(f"{self.name.upper()} compares the policy with its reference without dropout.")

    def starting_values(self) -> Variables | None:
        return self.start.values(self.policy)

    @property
    def live_vocab(self) -> int:
        return self.start.live_vocab

    def save_beside(self, folder: epath.Path) -> None:
        super().save_beside(folder)
        self.split.save_topics(folder)


class PackedStage(Stage):
    packing: Packing

    def lay_out(self, settings: Any, machine: Machine) -> None:
        self.split = load_split(settings.data, self.kind, self.start.framing(), self.start.seen)
        predicted = isinstance(settings, PolicySettings)
        workload = self.start.workload(self.needs_reference, self.needs_reference, predicted)
        self.plan, self.packing = planning.plan_packed(
            *(settings.model, settings.train, settings.optimizer.name, settings.mesh, machine),
            replace(workload, masked=self.kind == "preferences"),  # whose answers share their prompt
            [example for _, example in self.split.training],
            settings.epochs or recipes.PAPER_LENGTH[self.name],
            settings.seed,
        )

    def rows(self, step: int, numbers: np.ndarray) -> Batch:
        return self.packing.rows(numbers)

    def spent(self, step: int) -> Spent:
        return planning.spent(self.plan, self.packing, step)

    def held_out_scores(self, snapshot: Snapshot, baselines: Mapping[str, float]) -> list[Score]:
        packing, per_call = planning.pack_once(self.plan, [example for _, example in self.split.held_out])
        execution, rows = planning.execution_for(self.plan.execution, packing), packing.rows()
        objective = replace(self.objective, policy=replace(self.policy, execution=execution))  # type: ignore[type-var]
        tallies = snapshot.over_rows(validation.held_out, objective, rows, per_call)
        tallies = jax.tree.map(functools.partial(by_example, rows), tallies)
        scores = validation.scores_of(tallies, baselines, len(self.split.held_out))
        return [replace(score, primary=score.metric == "val_acc") for score in scores]


class PolicyStage(Stage):
    """Its answers to held-out prompts and its few-shot scores are set beside those of its base."""

    settings: PolicySettings
    _latest: Samples | None = None

    def prepare(self, workdir: epath.Path) -> None:
        super().prepare(workdir)
        settings, start = self.settings, self.start
        self.suite = load_suite(settings.eval)
        # A run is loaded with the start token that its `eval` section records.
        self.settings = replace(settings, eval=replace(settings.eval, start_token=start.start_token))
        self.score_every = settings.eval.every if self.suite.entries else None
        self.task = find_function(settings.task) if settings.task else None
        self.max_tokens = settings.sample.tokens_in(start.model.context)
        records = list({record.prompt: record for record, _ in self.split.held_out}.values())
        prompts = zip(records, start.framing(self.max_tokens).prompts(records), strict=True)
        self.held_out_prompts = [item for item in prompts if not isinstance(item[1], LeftOut)]

    def measure(self, samples: Samples, snapshot: Snapshot) -> dict[str, np.ndarray]:
        """For each answer, by metric."""
        return {"task_score": self.task(samples.prompts, samples.answers)} if self.task else {}

    @property
    def scored_prompts(self) -> Sequence[Item]:
        return self.held_out_prompts if self.task else self.held_out_prompts[:SHOWN]

    def sampled_scores(self, snapshot: Snapshot) -> list[Score]:
        if not self.scored_prompts:
            return []
        self._latest = self._held_out_samples(snapshot.stoppable(self.model_at(snapshot)))
        return self._means(self._latest, snapshot)

    def score(self, snapshot: Snapshot) -> Outcome:
        after = self._few_shot(self.model_at(snapshot, snapshot.weights_id()), snapshot)
        if snapshot.folder is None:
            return Outcome(after)
        scores, tables, columns = [], [], {"after": self._latest}
        if base := self.start.base:
            weights = replace(base.weights, precision=self.plan.execution.precision)
            model = inference_model(weights, self.start.framing(), snapshot.mesh)
            before = self._few_shot(model, snapshot)
            tables += [_alignment_tax(before, after)] if after else []
            scores += [score for score in before if score.primary]
            if self._latest:
                columns = {
                    "before": (samples := self._held_out_samples(snapshot.stoppable(model))),
                    **columns,
                }
                scores += self._means(samples, snapshot)
        if self._latest:
            shown = zip(
                self._latest.prompts[:SHOWN], *(x.answers for x in columns.values() if x), strict=False
            )
            tables.insert(0, Table("Answers to held-out prompts", ("prompt", *columns), list(shown)))
        before = [replace(score, metric=f"{score.metric}_before", primary=False) for score in scores]
        return Outcome([*after, *before], tables)

    def model_at(self, snapshot: Snapshot, identity: str = "") -> Model:
        params, precision = self.policy.weights(snapshot.variables), self.plan.execution.precision
        weights = Weights(self.plan.model, params, self.live_vocab, precision, identity)
        return inference_model(weights, self.start.framing(), snapshot.mesh)

    def answer(self, model: Model, prompts: Sequence[Item], keys: np.ndarray) -> Samples:
        return sample(
            model, self.start.framing(), prompts, keys, self.max_tokens, self.settings.sample.temperature
        )

    def _means(self, samples: Samples, snapshot: Snapshot) -> list[Score]:
        scores = itertools.starmap(mean_score, self.measure(samples, snapshot).items())
        return [replace(score, synthetic=self.settings.data.source == "builtin") for score in scores]

    def _held_out_samples(self, model: Model) -> Samples:
        prompts = self.scored_prompts
        return self.answer(model, prompts, sampling_keys(HELD_OUT_SEED, np.arange(len(prompts))))

    def _few_shot(self, model: Model, snapshot: Snapshot) -> list[Score]:
        return self.suite.evaluate(snapshot.stoppable(model), snapshot.folder, None, hosts.is_primary())


def mean_score(metric: str, values: np.ndarray) -> Score:
    value, stderr = validation.ratio(values, np.ones(len(values)))
    task = "held_out" if metric in PRIMARY else "validation"
    return Score(task, None, metric, value, stderr, primary=metric in PRIMARY, items=len(values))


def _alignment_tax(before: Sequence[Score], after: Sequence[Score]) -> Table:
    rows = [
        (new.task, new.shots, new.metric, old.value, new.value, new.value - old.value, new.stderr)
        for old, new in zip(before, after, strict=True)
        if new.primary
    ]
    columns = ("task", "shots", "metric", "before", "after", "change", "standard error after")
    return Table("Few-shot scores before and after", columns, rows)
