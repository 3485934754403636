"""One run of fine-tuning: its rows, its validations, and the predictions that it leaves."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from lmscale import files
from lmscale.evaluation.model import Model
from lmscale.finetuning import planning
from lmscale.finetuning.material import Material
from lmscale.finetuning.metrics import LOWER_IS_BETTER
from lmscale.finetuning.objective import MIX, TaskObjective
from lmscale.finetuning.packing import Packing, by_example, by_token
from lmscale.finetuning.predictions import write_predictions
from lmscale.finetuning.shapes.base import Prediction
from lmscale.finetuning.shapes.text import Generation
from lmscale.finetuning.splits import DEV, PREDICT, TEST, TRAIN
from lmscale.finetuning.starting import fresh_parameters, kept_heads
from lmscale.jobs.finetune.settings import FinetuneSettings
from lmscale.jobs.running.base_model import find_base
from lmscale.jobs.running.course import MOST_VALIDATIONS, Course, Outcome, Snapshot
from lmscale.models.settings import Execution
from lmscale.models.weights import Weights
from lmscale.nested import merge
from lmscale.objectives.base import Batch, Variables
from lmscale.parallel import hosts
from lmscale.parallel.mesh import Machine
from lmscale.results import Curve, Score, Table
from lmscale.scaling.accounting import Workload, count_params, flops_per_token
from lmscale.training.divergence import Diverged
from lmscale.training.logbook import Line
from lmscale.training.loop import Spent
from lmscale.training.plan import Plan
from lmscale.training.validation import ratio

# Of a full step's FLOPs. A frozen matrix needs no gradient of its own, and a frozen body passes none on.
WORK = {"all": 1, "adapters": 2 / 3, "lora": 2 / 3, "head": 1 / 3}
CHOSEN = (
    "The dev set chose which weights to keep, so its score (protocol best_on_dev) is a little optimistic."
)


class Seen(NamedTuple):
    loss: Score
    predictions: list[Prediction]  # none for generated text, which is written only at the end


class Finetuning(Course):
    settings: FinetuneSettings
    objective: TaskObjective

    def __init__(self, settings: FinetuneSettings, material: Material, machine: Machine) -> None:
        self.base = base = find_base(settings.base)
        self.material, self.tokenizer, self.trains = material, base.tokenizer, settings.trains
        self.settings = dataclasses.replace(settings, **material.options)
        self.name, self.labels = material.task.name, material.shape.labels
        self.plan, self.packing = plan_for(settings, material, machine)
        self._heads = {}
        if not settings.from_scratch:
            self._heads = kept_heads(
                base.weights, settings.model, material.shape, settings.labels, self.trains
            )
        self._live_vocab = base.tokenizer.vocab_size if settings.from_scratch else base.weights.live_vocab
        self.objective = dataclasses.replace(
            _objective(settings, material),
            execution=self.plan.execution,
            live_vocab=self._live_vocab,
            mixes=settings.trained == "mix" or MIX in self._heads,
        )
        start = None if settings.from_scratch else base.fingerprint
        self.fingerprint = files.fingerprint([material.fingerprint, start])
        self.frozen_base = base.record if self.trains and settings.trained != "all" else None
        self.notes = [*material.notes, *self._starting_notes()]
        if material.shape.head and self.trains:
            self.curves = [Curve("step", material.metric, "Step", f"Dev {material.metric}")]
        self._best: tuple[float, str, dict[str, Seen]] | None = None  # its merit, weights and predictions

    def _starting_notes(self) -> list[str]:
        wanted, given = jax.eval_shape(self.objective.init, jax.random.key(0)), self.starting_values()
        fresh = (
            fresh_parameters(wanted, given) if given else None
        )  # It also refuses a base that does not fit.
        if not self.trains:
            return []
        own, frozen = self.plan.workload.other_params, self.plan.workload.frozen_params
        if fresh is None:
            return [f"From scratch, all {own:,} parameters start at random and are trained.", CHOSEN]
        return [
            f"With trained={self.settings.trained}, {own:,} parameters are trained: "
            f"{own / (own + frozen):.2%} of all. What starts at random: {', '.join(fresh) or 'nothing'}.",
            CHOSEN,
        ]

    def starting_values(self) -> Variables | None:
        return (
            None
            if self.settings.from_scratch
            else self.base.starting_values(self.objective.trained, self._heads)
        )

    @property
    def live_vocab(self) -> int:
        return self._live_vocab

    def rows(self, step: int, numbers: np.ndarray) -> Batch:
        return self.packing.rows(numbers)

    def spent(self, step: int) -> Spent:
        return planning.spent(self.plan, self.packing, step if self.trains else 0)

    @property
    def validate_every(self) -> int:
        """After each epoch, or each few of a long run."""
        per_epoch = math.ceil(len(self.packing.examples) / self.settings.train.batch_size)
        return per_epoch * math.ceil(self.packing.steps / per_epoch / MOST_VALIDATIONS)

    def require_healthy(self, lines: Sequence[Line]) -> None:
        """The loss of a few examples leaps about, and a run that ends badly still has its best weights."""

    def validate(self, snapshot: Snapshot) -> list[Score]:
        seen = {split: self._look(snapshot, split) for split in self.material.dev_splits}
        scores = [seen[DEV].loss] if seen else []
        if self.material.shape.head:
            scores += [score for split in seen for score in self._scores(split, seen[split].predictions)]
        if scores and (merit := self.merit(scores)) > (self._best[0] if self._best else -math.inf):
            self._best = merit, snapshot.weights_id(), seen
        return scores

    def merit(self, scores: Sequence[Score]) -> float:
        """By the first dev set. Generated text is judged by its loss."""
        chosen = next((score for score in scores if score.primary), scores[0])
        return -chosen.value if chosen.metric in ("val_loss", *LOWER_IS_BETTER) else chosen.value

    def score(self, snapshot: Snapshot) -> Outcome:
        material, scores = self.material, []
        known, self._best = (
            self._best[2] if self._best and self._best[1] == snapshot.weights_id() else {},
            None,
        )
        model = self._model(snapshot) if isinstance(material.shape, Generation) else None
        for split in (name for name in material.items if name != TRAIN):
            if model and isinstance(material.shape, Generation):
                predictions = material.shape.generate(material.items[split], model)
            else:
                predictions = (known.get(split) or self._look(snapshot, split)).predictions
            if split == TEST or (model and split != PREDICT):
                scores += self._scores(split, predictions)
            if snapshot.folder and hosts.is_primary():
                write_predictions(
                    snapshot.folder, split, material.items[split], predictions, self.settings.files.predict
                )
        return Outcome(scores, self._mix_table(snapshot))

    def _look(self, snapshot: Snapshot, split: str) -> Seen:
        material = self.material
        shape, items, examples = material.shape, material.items[split], material.examples[split]
        packing, per_call = planning.pack_once(self.plan, examples)
        rows = packing.rows()
        tally, logits = snapshot.over_rows(TaskObjective.held_out, self.objective.on(packing), rows, per_call)
        loss = Score(
            "validation", None, "val_loss", *ratio(*tally), shape.trivial_loss(examples), items=len(items)
        )
        if not math.isfinite(loss.value):
            raise Diverged(f"its loss on the {split} set is not finite")
        if logits is None:
            return Seen(loss, [])
        return Seen(
            loss,
            shape.predict(items, examples, list((by_token if shape.per_token else by_example)(rows, logits))),
        )

    def _scores(self, split: str, predictions: Sequence[Prediction]) -> list[Score]:
        protocol = TEST if split == TEST else "best_on_dev" if self.trains else DEV
        return self.material.scores(split, [own["prediction"] for own in predictions], protocol)

    def _model(self, snapshot: Snapshot) -> Model:
        params = merge(snapshot.variables.frozen, snapshot.variables.params)
        weights = Weights(self.plan.model, params, self.live_vocab, self.plan.execution.precision, "")
        return snapshot.stoppable(Model(weights, self.tokenizer, snapshot.mesh))

    def _mix_table(self, snapshot: Snapshot) -> list[Table]:
        if not self.objective.mixes:
            return []
        odds = np.exp(np.asarray(snapshot.variables.params["heads"][MIX]["weights"], float))
        rows = [
            [layer or "embeddings", round(share, 4)]
            for layer, share in enumerate((odds / odds.sum()).tolist())
        ]
        return [Table("The mix of layers", ["layer", "weight"], rows)]


def plan_for(settings: FinetuneSettings, material: Material, machine: Machine) -> tuple[Plan, Packing]:
    """A run that only scores is planned as one step over its first split, with the body frozen."""
    model, objective = settings.model, _objective(settings, material)
    trained, frozen = (
        sum(x.size for x in jax.tree.leaves(tree))
        for tree in jax.eval_shape(objective.init, jax.random.key(0))[:2]
    )
    padding = (model.padded_vocab - model.vocab) * (model.embedding_dim + (not model.tied) * model.output_dim)
    predicted = float(bool(settings.lm_weight) or not material.shape.head)
    workload = Workload(
        count_params(model),
        lambda length: WORK[objective.trained] * flops_per_token(model, length, predicted=predicted),
        other_params=trained - padding * (not frozen),
        frozen_params=frozen and frozen - padding,
        trained_share=0.0,
        activations=min(1.0, 3 / model.layers) if objective.trained == "head" else 1.0,
    )
    train: Any = settings.train if settings.trains else dataclasses.replace(settings.train, steps=1)
    examples = next(iter(material.examples.values()))
    return planning.plan_packed(
        model,
        train,
        settings.optimizer.name,
        settings.mesh,
        machine,
        workload,
        examples,
        settings.epochs,
        settings.seed,
    )


def _objective(settings: FinetuneSettings, material: Material) -> TaskObjective:
    """As far as it is known before the plan and the base's weights."""
    trained = "head" if settings.trained == "mix" or not settings.trains else settings.trained
    return TaskObjective(
        *(settings.model, Execution(), material.shape, material.template.summary, settings.model.vocab),
        trained=trained,
        mixes=settings.trained == "mix",
        lm_weight=settings.lm_weight,
    )
