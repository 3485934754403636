"""The stages of alignment in turn, in one workdir. Each starts from the `sft` run, and PPO is rewarded by `reward`.

`--config.ppo.seed` is one stage's setting, and `--config.seed` goes to every stage that has it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, make_dataclass, replace
from typing import Annotated, Literal

from lmscale import results
from lmscale.alignment.rewards import find_reward
from lmscale.errors import UserError
from lmscale.jobs import plan as planning
from lmscale.jobs.alignment import dpo, ppo, reward, sft
from lmscale.jobs.configuring.fields import Flat, fields_of, flatten, typed
from lmscale.jobs.configuring.request import Request
from lmscale.jobs.configuring.sweep import expand
from lmscale.jobs.running.course import TrainingJob
from lmscale.jobs.running.training import conclude, run_stage
from lmscale.parallel.mesh import this_machine

JOBS = {job.name: job for job in (sft.JOB, reward.JOB, ppo.JOB, dpo.JOB)}


@dataclass(frozen=True)
class Chain:
    base: Annotated[str | None, "The MODEL that the first stage starts from."] = ""
    stages: Annotated[tuple[Literal["sft", "reward", "ppo", "dpo"], ...], "Which stages to run."] = (
        "sft",
        "reward",
        "ppo",
    )


# For --settings and for naming mistakes. Each stage builds its own.
Settings = make_dataclass(
    "Settings",
    [(name, job.settings, field(default_factory=job.settings)) for name, job in JOBS.items()],
    bases=(Chain,),
    frozen=True,
)


def show_plan(request: Request, target: str | None) -> int:
    """`--plan`. Every stage has the shape and the tokenizer of the chain's base, so none need have run."""
    for stage, own in _stages(request).items():
        planning.show(JOBS[stage], own, target)
        print()
    return 0


def run(request: Request) -> int:
    stages = _stages(request)
    for stage, own in stages.items():
        _check(JOBS[stage], own, list(stages))
    made: dict[str, str] = {}  # a stage's folder has another name if the workdir held that run already
    for stage, own in stages.items():
        links = {"base": made.get("sft"), "files.reward": made.get("reward") if stage == "ppo" else None}
        config = {**own.config, **{name: folder for name, folder in links.items() if folder}}
        code, folders = run_stage(JOBS[stage], replace(own, config=config), "rlhf")
        if code:
            break
        made[stage] = str(next(iter(folders.values())))
    runs = sorted(results.read_summaries(request.workdir), key=lambda run: list(JOBS).index(run.job))
    conclude(request.workdir, [request.workdir / run.name for run in runs])
    return code


def _stages(request: Request) -> dict[str, Request]:
    """In their order, each as if it started from the chain's base."""
    config, overrides = flatten(request.config), dict(request.overrides)
    own = {
        name: layer.pop(name) for layer in (config, overrides) for name in fields_of(Chain) if name in layer
    }
    chain = Chain(**typed(Chain, own))
    stages: list[str] = [stage for stage in JOBS if stage in chain.stages]
    if not stages:
        raise UserError(f"stages must name some of {', '.join(JOBS)}.")
    _require_used(config, list(JOBS))
    _require_used(overrides, stages)
    layers = {stage: (_of_stage(stage, config), _of_stage(stage, overrides)) for stage in stages}
    _connect(request, layers)
    return {
        stage: replace(
            request, config=lower | {"base": chain.base, "runs": [{"name": stage}]}, overrides=upper
        )
        for stage, (lower, upper) in layers.items()
    }


def _check(job: TrainingJob, request: Request, stages: list[str]) -> None:
    """A mistake in the last stage's settings or inputs should not wait for the first to finish."""
    points = expand(request, job.settings, job.defaults)
    if points[0].swept and job.name != stages[-1]:
        raise UserError(f"Only the last stage can be swept, as in --config.{stages[-1]}.sweep.seed=0,1.")
    planning.require_fits({point.name: job.plan(point.settings, this_machine()) for point in points})
    job.scored_with([point.settings for point in points])
    for point in points if job.name == "ppo" and "reward" not in stages else ():
        find_reward(point.settings.files.reward, point.settings.reward_label)


def _of_stage(stage: str, layer: Flat) -> Flat:
    shared = {name: value for name, value in layer.items() if _has(stage, name)}
    own = {
        name.removeprefix(f"{stage}."): value for name, value in layer.items() if name.startswith(f"{stage}.")
    }
    return shared | own


def _has(stage: str, name: str) -> bool:
    return name != "base" and name.removeprefix("sweep.") in fields_of(JOBS[stage].settings)


def _require_used(layer: Flat, stages: list[str]) -> None:
    for name, value in layer.items():
        if any(_has(stage, name.removeprefix(f"{stage}.")) for stage in stages):
            continue
        if not any(_has(stage, name) for stage in JOBS):
            typed(Settings, {name: value})
        raise UserError(f"{name} does not apply to a chain of {', '.join(stages)}: leave it out.")


def _connect(request: Request, layers: Mapping[str, tuple[Flat, Flat]]) -> None:
    given = {stage: config | overrides for stage, (config, overrides) in layers.items()}
    if "reward" in layers and "sft" in layers:
        layers["reward"][0].setdefault("files.demonstrations", given["sft"].get("data.source"))
    if "reward" in layers and "ppo" in layers:
        if "files.reward" in given["ppo"]:
            raise UserError(
                "PPO is rewarded by the reward stage. For files.reward, set --config.stages=sft,ppo."
            )
        layers["ppo"][0]["files.reward"] = str(request.workdir / "reward")
