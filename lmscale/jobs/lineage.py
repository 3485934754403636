"""Pre-trains with several objectives at equal compute, then fine-tunes every run on the same tasks."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Annotated

from etils import epath

from lmscale import results
from lmscale.errors import UserError, require_positive
from lmscale.finetuning.settings import TaskSettings
from lmscale.finetuning.splits import read_splits
from lmscale.finetuning.tasks import find_task
from lmscale.jobs import plan as planning
from lmscale.jobs import pretrain
from lmscale.jobs.configuring.fields import Flat, build, flatten
from lmscale.jobs.configuring.request import Request
from lmscale.jobs.configuring.run_settings import RunSettings, modern_for_size
from lmscale.jobs.configuring.sweep import expand
from lmscale.jobs.finetune import job as finetune
from lmscale.jobs.running.training import conclude, run_stage, run_sweep
from lmscale.jobs.running.workdir import stored_configs
from lmscale.parallel import hosts
from lmscale.report.sweep import group_by


@dataclass(frozen=True)
class ProbeSettings:
    tasks: Annotated[tuple[str, ...], "The published or built-in tasks that every run is fine-tuned on."] = ()
    data_dir: Annotated[str | None, "Where their files are, as `files.data_dir` in fine-tuning."] = None
    limit: Annotated[int | None, "Train on only this many examples of each task."] = None
    dev_limit: Annotated[int | None, "Score only this many."] = None
    epochs: Annotated[float, "Passes over the examples."] = 3.0
    batch_size: Annotated[int, "Examples per update."] = 32
    rate_share: Annotated[
        float, "A run keeps its pre-training's optimizer, at this share of its peak rate."
    ] = 0.2

    def __post_init__(self) -> None:
        require_positive("finetune", self, "limit dev_limit epochs batch_size rate_share")


@dataclass(frozen=True)
class Settings(RunSettings):
    finetune: ProbeSettings = field(default_factory=ProbeSettings)


def show_plan(request: Request, target: str | None) -> int:
    """`--plan`. Fine-tuning starts from the runs and their tokenizer, so it cannot be planned before them."""
    code = planning.show(pretrain.JOB, _pretraining(request), target)
    print("This is the pre-training alone. Each run is then fine-tuned on each of finetune.tasks.")
    return code


def run(request: Request) -> int:
    if any(name.startswith("sweep.finetune.") for name in request.overrides):
        raise UserError("finetune.* cannot be swept here: sweep configs/finetune.py over the finished runs.")
    settings = expand(request, Settings)[0].settings
    if not settings.finetune.tasks:
        raise UserError("finetune.tasks names no task to compare the runs on.")
    tasks = {task: _task_settings(settings.finetune, task) for task in settings.finetune.tasks}
    for task, values in tasks.items():  # now, so that a missing file costs no pre-training
        read_splits(find_task(task), build(TaskSettings, values), trains=True)

    code = run_sweep(pretrain.JOB, _pretraining(request), stage_of="lineage")
    tuned: dict[str, epath.Path] = {}
    if bases := hosts.from_primary(lambda: _pretrained(request.workdir)):
        config = _recipe(settings) | {
            "runs": list(_entries(request.workdir, bases, tasks, settings.finetune.rate_share))
        }
        later_code, tuned = run_stage(finetune.JOB, replace(request, config=config, overrides={}), "lineage")
        code = code or later_code
    conclude(request.workdir, list(tuned.values()))
    return code


def _pretraining(request: Request) -> Request:
    config = {name: value for name, value in request.config.items() if name != "finetune"}
    overrides = {name: value for name, value in request.overrides.items() if not name.startswith("finetune.")}
    return replace(request, config=config, overrides=overrides)


def _task_settings(probe: ProbeSettings, task: str) -> Flat:
    data_dir = probe.data_dir if find_task(task).files else None
    return {"task": task, "files.data_dir": data_dir, "limit": probe.limit, "dev_limit": probe.dev_limit}


def _recipe(settings: Settings) -> Flat:
    probe = settings.finetune
    return flatten({"mesh": asdict(settings.mesh), "report": asdict(settings.report)}) | {
        "epochs": probe.epochs,
        "train.batch_size": probe.batch_size,
    }


def _pretrained(workdir: epath.Path) -> dict[str, list[str]]:
    """The finished runs, by objective."""
    runs = [
        run for run in results.read_summaries(workdir) if run.job == "pretrain" and run.status == "finished"
    ]
    return {
        name: [run.name for run in own] for name, own in group_by(runs, lambda run: run.objective).items()
    }


def _peak_rate(run: Flat) -> float:
    """The recipe lowers it for an objective that masks, which is no reason to fine-tune more slowly."""
    name = "optimizer.learning_rate"
    is_recipes = run["recipe"] == "modern" and run[name] == modern_for_size(run)[name]
    return (modern_for_size(run | {"objective.name": "causal"}) if is_recipes else run)[name]


def _entries(
    workdir: epath.Path, bases: Mapping[str, Sequence[str]], tasks: Mapping[str, Flat], rate_share: float
) -> Iterator[Flat]:
    """In an order in which neighbours share their compiled programs."""
    configs = stored_configs(workdir, "pretrain")

    def start_from(name: str) -> Flat:
        settings = configs[name].settings
        optimizer = settings["optimizer"] | {"learning_rate": _peak_rate(configs[name].flat) * rate_share}
        return {"base": str(workdir / name), "optimizer": optimizer, "seed": settings["seed"]}

    untrained = "masked" if "masked" in bases else next(iter(bases))
    seeds = {configs[name].settings["seed"]: name for name in reversed(bases[untrained])}
    for objective, names in bases.items():
        for task, values in tasks.items():
            for name in names:
                yield values | start_from(name) | {"name": f"{name}-{task}"}
            for seed, name in seeds.items() if objective == untrained else ():
                label = "-".join(["not_pretrained", *[f"seed={seed}"] * (len(seeds) > 1), task])
                yield values | start_from(name) | {"name": label, "from_scratch": True}
