"""Distils a teacher into a smaller student: on a corpus, on a task, or on one after the other in one workdir.

`--config.layers.epochs` is one stage's setting, and `--config.seed` goes to every stage that has it.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from etils import epath

from lmscale import results
from lmscale.errors import UserError
from lmscale.finetuning.settings import TaskSettings
from lmscale.finetuning.tasks import find_task
from lmscale.jobs import distill_general, distill_task, finetune, pretrain
from lmscale.jobs import plan as planning
from lmscale.jobs.base_model import find_base
from lmscale.jobs.course import TrainingJob
from lmscale.jobs.request import Request
from lmscale.jobs.settings import Flat, fields_of, flatten, typed
from lmscale.jobs.sweep import Point, expand
from lmscale.jobs.training import conclude, run_stage
from lmscale.parallel.mesh import this_machine

JOBS = {
    "general": distill_general.JOB,
    "teacher": finetune.JOB,
    "layers": distill_task.JOB,
    "logits": distill_task.JOB,
}
_ABOUT_THE_TASK = tuple(fields_of(TaskSettings))
# What a teacher that has to be fine-tuned shares with its student.
_FOR_THE_TEACHER = (*_ABOUT_THE_TASK, "mesh.", "report.", "train.length", "train.precision")
_FOR_THE_START = ("files.student", "from_scratch")


@dataclass(frozen=True)
class Settings(distill_task.Settings, distill_general.Settings):
    """For --settings and for naming mistakes. Each stage builds its own."""


class Branch(NamedTuple):
    """One run of the stage before, which a run of this one continues."""

    folder: epath.Path | None = None
    swept: Flat = {}  # noqa: RUF012


@dataclass(frozen=True)
class Chain:
    request: Request
    teacher: str
    stages: Sequence[str]

    @classmethod
    def of(cls, request: Request) -> "Chain":
        """The stages follow from what there is to learn from."""
        given = flatten(request.config) | dict(request.overrides)
        names = {_bare(name) for name in given}
        typed(
            Settings, {_bare(name): x for name, x in given.items() if _bare(name) not in fields_of(Settings)}
        )
        own = typed(
            Settings, {name: given[name] for name in ("base", "method", "stage", "task") if name in given}
        )
        teacher, stages = own.get("base", ""), [own.get("stage") or "general"]
        if not own.get("stage") and names.intersection(_ABOUT_THE_TASK):
            untaught = (
                find_task(own.get("task", Settings.task)).shape.head not in find_base(teacher).weights.heads
            )
            wanted = {
                "general": "data.source" in names,
                "teacher": untaught,
                "layers": own.get("method") == "tinybert",
            }
            stages = [stage for stage in JOBS if wanted.get(stage, True)]
        chain = cls(request, teacher, stages)
        for name in request.overrides:
            chain._require_used(name)
        return chain

    def _require_used(self, name: str) -> None:
        swept, bare = "sweep" in name.split("."), _bare(name)
        if not any(self._own_name(stage, name) for stage in self.stages):
            raise UserError(f"{name} does not apply to this run, whose stages are: {', '.join(self.stages)}.")
        about_teacher = name.startswith("teacher.") or (
            bare in ("base", *_ABOUT_THE_TASK) and bare != "limit"
        )
        if swept and (
            bare == "stage" or (self.stages != ["general"] and (about_teacher or bare == "method"))
        ):
            raise UserError(
                f"{bare} cannot be swept, since it decides the stages or the teacher. Run each in turn."
            )

    def _own_name(self, stage: str, name: str) -> str | None:
        """What the stage calls a setting, if it is meant for it."""
        own, bare = name.removeprefix(f"{stage}."), _bare(name)
        if own.removeprefix("sweep.") not in fields_of(JOBS[stage].settings):
            return None
        if stage == "teacher":
            return own if own != name or name.startswith(_FOR_THE_TEACHER) else None
        first = next(stage for stage in self.stages if stage != "teacher")
        return own if stage == first or bare not in _FOR_THE_START else None

    def request_for(self, stage: str, teacher: str, before: Branch) -> Request:
        def own(layer: Flat) -> Flat:
            shared_first = sorted(layer, key=lambda name: name.startswith(f"{stage}."))
            return {
                new: layer[name]
                for name in shared_first
                if name != "base" and (new := self._own_name(stage, name))
            }

        config, overrides = own(flatten(self.request.config)), own(dict(self.request.overrides))
        entry = {"name": stage, "base": teacher} | ({} if stage == "teacher" else {"stage": stage})
        for name, value in before.swept.items():
            layer = next((layer for layer in (overrides, config) if f"sweep.{name}" in layer), None)
            if layer and f"sweep.{name}" in {*flatten(self.request.config), *self.request.overrides}:
                layer[f"sweep.{name}"] = [value]
            elif before.folder:
                entry["name"] = f"{stage}-after-{before.folder.name}"
        if before.folder:
            entry["files.student"] = str(before.folder)
        if "base" in self.request.overrides:  # --launch repeats the overrides
            overrides["base"] = teacher
        return replace(self.request, config={**config, "runs": [entry]}, overrides=overrides)

    def check(self) -> None:
        """A mistake in the last stage's settings or files should not wait for the first to finish."""
        for stage in self.stages:
            job, request = JOBS[stage], self.request_for(stage, self.teacher, Branch())
            points = expand(request, job.settings, job.defaults)
            planning.require_fits({point.name: job.plan(point.settings, this_machine()) for point in points})


def _bare(name: str) -> str:
    stage, _, rest = name.partition(".")
    return (rest if stage in JOBS else name).removeprefix("sweep.")


def sole_sweep(request: Request, flag: str) -> tuple[TrainingJob, Request]:
    """For the flags that are about one sweep."""
    if "pretraining" in request.config:
        raise UserError(f"--{flag} needs a teacher that exists, and tiny trains its own.")
    chain = Chain.of(request)
    if len(chain.stages) > 1:
        raise UserError(
            f"--{flag} is for one stage, and this is a chain of {', '.join(chain.stages)}. Choose one with "
            "--config.stage."
        )
    return JOBS[chain.stages[0]], chain.request_for(chain.stages[0], chain.teacher, Branch())


def run(request: Request) -> int:
    folders: list[epath.Path] = []
    code = _take_stages(request, folders)
    conclude(request.workdir, folders)
    return code


def _take_stages(request: Request, folders: list[epath.Path]) -> int:
    """Stops at the first stage in which a run fails. `folders` gains every run's."""

    def take(job: TrainingJob, own: Request) -> tuple[int, dict[str, epath.Path]]:
        code, found = run_stage(job, own, "distill")
        folders.extend(found.values())
        return code, found

    config = dict(request.config)
    if pretraining := config.pop("pretraining", None):  # of a teacher, for the tiny variant
        shared = {
            name: x for name, x in request.overrides.items() if name.startswith(("data.", "mesh.", "report."))
        }
        own = {
            name.removeprefix("pretraining."): x
            for name, x in request.overrides.items()
            if name.startswith("pretraining.")
        }
        if code := take(pretrain.JOB, replace(request, config=pretraining, overrides=shared | own))[0]:
            return code
        rest = {name: x for name, x in request.overrides.items() if not name.startswith("pretraining.")}
        request = replace(request, config=config | {"base": str(folders[0])}, overrides=rest)
    chain = Chain.of(request)
    if len(chain.stages) > 1:
        chain.check()
    teacher, branches = chain.teacher, [Branch()]
    for stage in chain.stages:
        job, grown = JOBS[stage], []
        for before in [Branch()] if stage == "teacher" else branches:
            own_request = chain.request_for(stage, teacher, before)
            code, found = take(job, own_request)
            if code:
                return code
            points = expand(own_request, job.settings, job.defaults)
            grown += [_branch(before, point, found[point.name]) for point in points if point.name in found]
        grown = [branch for branch in grown if branch.folder and _finished(branch.folder)]
        teacher, branches = (str(grown[0].folder), branches) if stage == "teacher" else (teacher, grown)
    return 0


def _branch(before: Branch, point: Point, folder: epath.Path) -> Branch:
    values = flatten(dataclasses.asdict(point.settings))
    return Branch(folder, before.swept | {name: values[name] for name in point.swept})


def _finished(folder: epath.Path) -> bool:
    summary = results.read_summary(folder)
    return bool(summary and summary.status == "finished")
