"""Direct preference optimisation: a policy from ranked answers, with no reward model and no sampling."""

from dataclasses import dataclass
from typing import Annotated

from etils import epath

from lmscale.alignment.preferences import BASELINES, DirectPreference
from lmscale.errors import UserError
from lmscale.jobs.alignment.courses import PackedStage, PolicyStage
from lmscale.jobs.alignment.settings import PolicySettings
from lmscale.jobs.alignment.stage_job import stage_job
from lmscale.jobs.configuring.request import Request
from lmscale.jobs.running.course import Snapshot
from lmscale.jobs.running.training import run_sweep
from lmscale.results import Curve, Score


@dataclass(frozen=True)
class Settings(PolicySettings):
    epochs: Annotated[float | None, "Passes over the preferences; one, unless `train` gives a length."] = None
    beta: Annotated[
        float, "Reward for each nat over the reference; the higher, the closer the policy stays."
    ] = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.beta > 0:
            raise UserError(f"beta must be above 0, not {self.beta}.")


class DirectOptimisation(PackedStage, PolicyStage):
    name, kind, needs_reference = "dpo", "preferences", True
    curves = (Curve("step", "val_acc", "Step", "Held-out preference accuracy"),)
    settings: Settings

    def prepare(self, workdir: epath.Path) -> None:
        super().prepare(workdir)
        self.objective = DirectPreference(self.policy, self.settings.beta)

    def validate(self, snapshot: Snapshot) -> list[Score]:
        scores = self.held_out_scores(snapshot, BASELINES)
        return scores + (self.sampled_scores(snapshot) if snapshot.step == self.plan.schedule.steps else [])


JOB = stage_job(DirectOptimisation, "dpo", Settings)


def run(request: Request) -> int:
    return run_sweep(JOB, request)
