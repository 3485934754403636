"""A reward model from ranked answers."""

from dataclasses import dataclass, field
from typing import Annotated

import numpy as np
from etils import epath

from lmscale.alignment.preferences import BASELINES, RewardModel
from lmscale.alignment.rewards import SHIFT, head_outputs
from lmscale.alignment.splits import records_of
from lmscale.data.order import shuffled
from lmscale.jobs.alignment.courses import PackedStage, mean_score
from lmscale.jobs.alignment.settings import AlignmentSettings
from lmscale.jobs.alignment.stage_job import stage_job
from lmscale.jobs.configuring.request import Request
from lmscale.jobs.running.course import Outcome, Snapshot
from lmscale.jobs.running.training import run_sweep
from lmscale.objectives.base import Variables
from lmscale.results import Curve, Score


@dataclass(frozen=True)
class Files:
    demonstrations: Annotated[
        str | None, "Rewards are shifted so that these average zero; by default, the preferred answers."
    ] = None


@dataclass(frozen=True)
class Settings(AlignmentSettings):
    epochs: Annotated[float | None, "Passes over the preferences; one, unless `train` gives a length."] = None
    files: Files = field(default_factory=Files)


class RewardModelling(PackedStage):
    name, kind, labels = "reward", "preferences", ("reward",)
    curves = (Curve("step", "val_acc", "Step", "Held-out preference accuracy"),)
    settings: Settings

    def prepare(self, workdir: epath.Path) -> None:
        super().prepare(workdir)
        self.objective = RewardModel(self.policy)
        source = self.settings.files.demonstrations
        records = (
            records_of(source, "demonstrations") if source else [record for record, _ in self.split.training]
        )
        count = min(len(records), self.settings.data.validation_items)
        chosen = (records[index].exchanges for index in shuffled(np.arange(count), len(records), 0, 0))
        # An earlier turn belongs to the prompt of the last.
        self._demonstrations = [("".join(map("".join, own[:-1])) + own[-1][0], own[-1][1]) for own in chosen]

    def validate(self, snapshot: Snapshot) -> list[Score]:
        return self.held_out_scores(snapshot, BASELINES)

    def score(self, snapshot: Snapshot) -> Outcome:
        variables = Variables(self.policy.weights(snapshot.variables))
        outputs = head_outputs(
            self.policy, variables, self.start.framing(), self._demonstrations, snapshot.mesh
        )
        return Outcome([mean_score(SHIFT, -outputs)])


JOB = stage_job(RewardModelling, "reward", Settings)


def run(request: Request) -> int:
    return run_sweep(JOB, request)
