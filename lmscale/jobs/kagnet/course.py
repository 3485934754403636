"""One run of KagNet: its rows, its validations, and the answers and paths that it leaves."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from etils import epath

from lmscale.data import order
from lmscale.data.corpus import PADDING
from lmscale.finetuning.material import Material
from lmscale.finetuning.predictions import write_predictions
from lmscale.finetuning.splits import DEV, TEST, TRAIN
from lmscale.jobs.finetune.course import CHOSEN
from lmscale.jobs.kagnet.settings import EPOCHS, KagNetSettings
from lmscale.jobs.running.course import Course, Outcome, Snapshot
from lmscale.kagnet.network import KagNet
from lmscale.kagnet.questions import Questions
from lmscale.kagnet.triples import CONCEPTNET_RELATIONS
from lmscale.models.settings import Execution, ModelSettings
from lmscale.objectives.base import Batch
from lmscale.parallel import hosts
from lmscale.parallel.mesh import Machine, MeshShape
from lmscale.results import Curve, Score, Table
from lmscale.scaling.accounting import ParamCount, Workload
from lmscale.training.batches import Feeder, over_rows
from lmscale.training.logbook import Line
from lmscale.training.loop import Spent
from lmscale.training.memory import Memory
from lmscale.training.plan import Plan
from lmscale.training.schedule import make_schedule
from lmscale.training.validation import ratio

SHOWN_QUESTIONS = 12


class KagNetCourse(Course):
    settings: KagNetSettings
    objective: KagNet

    def __init__(
        self,
        settings: KagNetSettings,
        material: Material,
        splits: Mapping[str, Questions],
        fingerprint: str,
        machine: Machine,
    ) -> None:
        self.settings, self.material, self.splits, self.fingerprint = settings, material, splits, fingerprint
        self.name, self.tokenizer = material.task.name, material.template.tokenizer
        knowledge = splits[TRAIN].knowledge
        relations = len(knowledge.triples.relations) if knowledge else 0
        self.plan, self.objective = plan_for(settings, material, machine, relations)
        self.curves = [Curve("step", "acc", "Step", "Dev accuracy")]
        self.notes = [*material.notes, CHOSEN]
        if knowledge:
            right, wrong = splits[DEV].connected()
            self.notes.append(
                f"The graph has {len(knowledge.triples.ids):,} triples on {len(knowledge.triples.concepts):,} "
                f"concepts. In the dev set a path leads to {right:.0%} of the right candidates and to "
                f"{wrong:.0%} of the wrong ones."
            )

    def rows(self, step: int, numbers: np.ndarray) -> Batch:
        train = self.splits[TRAIN]
        indices = order.shuffled(np.maximum(numbers, 0), len(train.items), self.settings.seed, 0)
        return train.rows(np.where(numbers == PADDING, PADDING, indices))

    def spent(self, step: int) -> Spent:
        spent = super().spent(step)
        return spent._replace(epochs=spent.tokens / len(self.splits[TRAIN].items))

    def require_healthy(self, lines: Sequence[Line]) -> None:
        """The loss of a few questions leaps about, and a run that ends badly still has its best weights."""

    def validate(self, snapshot: Snapshot) -> list[Score]:
        answers = self._answers(snapshot, DEV)
        losses, said = answers["losses"], answers["logits"].argmax(1).tolist()
        guessing = float(np.mean([math.log(len(item.texts) - 1) for item in self.splits[DEV].items]))
        loss = Score(
            "validation", None, "val_loss", *ratio(losses, np.ones(len(said))), guessing, items=len(said)
        )
        return [loss, *self.material.scores(DEV, said, "best_on_dev")]

    def merit(self, scores: Sequence[Score]) -> float:
        return next(score.value for score in scores if score.primary)

    def score(self, snapshot: Snapshot) -> Outcome:
        scores, tables = [], []
        for split in (name for name in self.splits if name != TRAIN):
            questions, answers = self.splits[split], self._answers(snapshot, split)
            predictions = self.material.shape.predict(questions.items, (), answers["logits"])
            if questions.knowledge:
                for index, own in enumerate(predictions):
                    own["paths"] = questions.attended(index, answers["attention"][index])
                tables += [_table(questions, predictions)] if split == DEV else []
            if split == TEST:
                scores += self.material.scores(split, [own["prediction"] for own in predictions], TEST)
            if snapshot.folder and hosts.is_primary():
                write_predictions(
                    snapshot.folder, split, questions.items, predictions, self.settings.files.predict
                )
        return Outcome(scores, tables)

    def save_beside(self, folder: epath.Path) -> None:
        """Nothing: the tokenizer is the base's."""

    def _answers(self, snapshot: Snapshot, split: str) -> dict[str, Any]:
        """Not `Snapshot.over_rows`, which would need every question's concept vectors in memory at once."""
        questions, per_call = self.splits[split], self.plan.layout(self.settings.train.batch_size)[1]
        feeder, between = (
            Feeder(questions.rows, snapshot.batch_sharding),
            functools.partial(snapshot.carry_on, split),
        )
        with jax.set_mesh(snapshot.mesh):
            return over_rows(
                KagNet.answer,
                self.objective,
                snapshot.variables,
                feeder,
                len(questions.items),
                per_call,
                between,
            )


def _table(questions: Questions, predictions: Sequence[Mapping[str, Any]]) -> Table:
    rows = []
    for item, own in list(zip(questions.items, predictions, strict=True))[:SHOWN_QUESTIONS]:
        paths = "; ".join(
            f"{path['path']} ({path['attention']:.2f})" for path in own["paths"][own["prediction"]][:3]
        )
        rows.append([item.texts[0], item.texts[1 + item.answer], own["choice"], paths])
    return Table("The first dev questions", ["question", "answer", "chosen", "its paths (attention)"], rows)


def plan_for(
    settings: KagNetSettings, material: Material, machine: Machine, relations: int = CONCEPTNET_RELATIONS
) -> tuple[Plan, KagNet]:
    """Of the network alone, since the encoder's work is done beforehand. A token is a question."""
    encoder, train, items = material.template.model, settings.train, material.items[TRAIN]
    objective = KagNet(
        settings.network, settings.graph if settings.use_graph else None, relations, encoder.width
    )
    params = jax.eval_shape(objective.init, jax.random.key(0)).params
    size, candidates = (
        sum(x.size for x in jax.tree.leaves(params)),
        max(len(item.texts) - 1 for item in items),
    )
    flops = candidates * objective.flops_per_candidate(params)
    workload = Workload(ParamCount(size, size), lambda _: flops, branches=False)
    steps = train.steps or math.ceil((settings.epochs or EPOCHS) * len(items) / train.batch_size)
    schedule = make_schedule(
        dataclasses.replace(train, steps=steps), 1, workload.flops_per_token, branches=False
    )
    at_once = train.micro_batch or min(math.ceil(train.batch_size / machine.devices), 32)
    # The LSTM keeps about a hundred values for each path and unit, and a node has a one-hot place on every path.
    graph = settings.graph
    values = settings.use_graph * graph.paths * (100 * settings.network.lstm_width + 16 * graph.nodes)
    memory = Memory(12 * size, 4 * size, 4 * at_once * candidates * values)
    shape, execution = MeshShape(machine.devices, 1, 1), Execution(machine.platform)
    stand_in = ModelSettings(causal=False, vocab_size=1)
    return Plan(stand_in, workload, schedule, machine, shape, execution, at_once, memory, None), objective
