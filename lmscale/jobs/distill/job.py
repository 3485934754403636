"""Distils a teacher into a smaller student: on a corpus, on a task, or on one after the other in one workdir.

`--config.layers.epochs` is one stage's setting, and `--config.seed` goes to every stage that has it.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from etils import epath

from lmscale import results
from lmscale.errors import UserError
from lmscale.finetuning.settings import TaskSettings
from lmscale.finetuning.tasks import find_task
from lmscale.jobs import plan as planning
from lmscale.jobs import pretrain
from lmscale.jobs.configuring.fields import Flat, fields_of, flatten, typed
from lmscale.jobs.configuring.request import Request
from lmscale.jobs.configuring.sweep import Point, expand
from lmscale.jobs.distill import general as distill_general
from lmscale.jobs.distill import task as distill_task
from lmscale.jobs.finetune import job as finetune
from lmscale.jobs.running.base_model import find_base
from lmscale.jobs.running.course import TrainingJob
from lmscale.jobs.running.training import conclude, run_stage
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
        # The stages check all other values. A name that none of them has is refused here.
        read = {"base", "method", "stage", "task"}.intersection(given) | names.difference(fields_of(Settings))
        own = typed(Settings, {name: given.get(name) for name in sorted(read)})
        teacher, stages = own.get("base", ""), [own.get("stage") or "general"]
        if not own.get("stage") and names.intersection(_ABOUT_THE_TASK):
            head = find_task(own.get("task", Settings.task)).shape.head
            wanted = {
                "general": "data.source" in names,
                "teacher": head not in find_base(teacher).weights.heads,
                "layers": own.get("method") == "tinybert",
            }
            stages = [stage for stage in JOBS if wanted.get(stage, True)]
        chain = cls(request, teacher, stages)
        for name in request.overrides:
            chain._require_used(name)
        return chain

    def _require_used(self, name: str) -> None:
        if not any(self._own_name(stage, name) for stage in self.stages):
            raise UserError(f"{name} does not apply to this run, whose stages are: {', '.join(self.stages)}.")
        fixed = {"stage"} if self.stages == ["general"] else {"stage", "method", "base", *_ABOUT_THE_TASK}
        if "sweep." in name and (_bare(name) in fixed - {"limit"} or name.startswith("teacher.")):
            raise UserError(f"{name} would change the stages or the teacher: run each value in turn.")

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
    for code, found in _take_stages(request):
        folders += found.values()
        if code:
            break
    conclude(request.workdir, folders)
    return code


def _take_stages(request: Request) -> Iterator[tuple[int, dict[str, epath.Path]]]:
    """Each sweep's exit code and folders, as it ends. A run that has diverged is not continued."""
    if "pretraining" in request.config:
        pretraining, request = _without_pretraining(request)
        code, found = run_stage(pretrain.JOB, pretraining, "distill")
        yield code, found
        request = replace(request, config={**request.config, "base": str(*found.values())})
    chain = Chain.of(request)
    if len(chain.stages) > 1:
        chain.check()
    teacher, branches = chain.teacher, [Branch()]
    for stage in chain.stages:
        job, grown = JOBS[stage], []
        for before in [Branch()] if stage == "teacher" else branches:
            own = chain.request_for(stage, teacher, before)
            code, found = run_stage(job, own, "distill")
            yield code, found
            points = [point for point in expand(own, job.settings, job.defaults) if point.name in found]
            grown += [_branch(before, p, found[p.name]) for p in points if _finished(found[p.name])]
        teacher, branches = (str(grown[0].folder), branches) if stage == "teacher" else (teacher, grown)


def _without_pretraining(request: Request) -> tuple[Request, Request]:
    """The tiny variant pre-trains its own teacher, on the student's text. Gives that request, and the rest."""
    config, rest, own = dict(request.config), dict(request.overrides), {}
    for name in request.overrides:
        if name.startswith(("pretraining.", "data.tokenizer", "data.vocab_size", "data.cased")):
            own[name.removeprefix("pretraining.")] = rest.pop(name)
        elif name.startswith(("data.", "mesh.", "report.")):
            own.setdefault(name, rest[name])
    if any(name.startswith("sweep.") for name in own):
        raise UserError("The teacher's pre-training cannot be swept: run each value in turn.")
    pretraining = replace(request, config=config.pop("pretraining"), overrides=own)
    return pretraining, replace(request, config=config, overrides=rest)


def _branch(before: Branch, point: Point, folder: epath.Path) -> Branch:
    values = flatten(dataclasses.asdict(point.settings))
    return Branch(folder, before.swept | {name: values[name] for name in point.swept})


def _finished(folder: epath.Path) -> bool:
    summary = results.read_summary(folder)
    return bool(summary and summary.status == "finished")
