"""Supervised fine-tuning on demonstrations."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from etils import epath

from lmscale.alignment.supervised import Supervised
from lmscale.jobs.alignment.courses import PackedStage, PolicyStage
from lmscale.jobs.alignment.settings import PolicySettings
from lmscale.jobs.alignment.stage_job import stage_job
from lmscale.jobs.configuring.request import Request
from lmscale.jobs.running.course import Snapshot
from lmscale.jobs.running.training import run_sweep
from lmscale.objectives.cross_entropy import IGNORED
from lmscale.objectives.method import unigram_loss
from lmscale.results import Score


@dataclass(frozen=True)
class Settings(PolicySettings):
    epochs: Annotated[float | None, "Passes over the demonstrations; two, unless `train` gives a length."] = (
        None
    )


class Imitation(PackedStage, PolicyStage):
    name, kind = "sft", "demonstrations"

    def prepare(self, workdir: epath.Path) -> None:
        super().prepare(workdir)
        self.objective = Supervised(self.policy)

    def validate(self, snapshot: Snapshot) -> list[Score]:
        targets = np.concatenate([example.texts[0]["targets"] for _, example in self.split.held_out])
        scores = self.held_out_scores(snapshot, {"val_loss": unigram_loss(targets[targets != IGNORED])})
        return scores + (self.sampled_scores(snapshot) if snapshot.step == self.plan.schedule.steps else [])


JOB = stage_job(Imitation, "sft", Settings)


def run(request: Request) -> int:
    return run_sweep(JOB, request)
