"""Fine-tunes any model on a task, or scores and predicts with one that is fine-tuned already."""

import functools
import hashlib
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from etils import epath

from lmscale import files
from lmscale.data.reading import open_bytes
from lmscale.errors import UserError
from lmscale.finetuning.material import Material, load_material
from lmscale.finetuning.settings import TaskSettings
from lmscale.finetuning.splits import TEST, read_splits
from lmscale.finetuning.starting import head_labels
from lmscale.finetuning.tasks import find_task
from lmscale.finetuning.template import Template
from lmscale.jobs.configuring.request import Request
from lmscale.jobs.finetune.course import Finetuning, plan_for
from lmscale.jobs.finetune.settings import FinetuneSettings, defaults
from lmscale.jobs.inputs import existing
from lmscale.jobs.running.base_model import Base, find_base
from lmscale.jobs.running.course import TrainingJob
from lmscale.jobs.running.training import run_sweep
from lmscale.parallel import hosts
from lmscale.parallel.mesh import Machine

Settings = FinetuneSettings


def material_for(settings: Settings, load: Callable[..., Material] | None = None) -> Material:
    base, model = find_base(settings.base), settings.model
    if base.tokenizer.vocab_size > model.vocab:
        raise UserError(
            f"The tokenizer has {base.tokenizer.vocab_size} pieces, but the model only {model.vocab}."
        )
    length, as_imported = settings.train.length or model.context, base.source.template.as_imported
    template = Template(
        model, base.tokenizer, length, bool(settings.lm_weight), as_imported and not settings.trains
    )
    return (load or _load)(settings.task_settings, template, None if settings.trains else base)


def _load(settings: TaskSettings, template: Template, trained_base: Base | None) -> Material:
    if trained_base is None:
        return load_material(settings, template)
    head = find_task(settings.task).shape.head
    if head and head not in trained_base.weights.heads:
        raise UserError(
            f"{trained_base.source.origin} has no head for the task {settings.task}, so it must be trained first: "
            "give --config.files.train or a published task, and epochs above 0."
        )
    return load_material(settings, template, lambda: head_labels(trained_base.weights, head))


def courses(runs: Mapping[str, Settings], machine: Machine, workdir: epath.Path) -> dict[str, Finetuning]:
    hosts.doing("reading the examples and the base", may_take_long=True)
    load = functools.cache(_load)
    return {name: Finetuning(run, material_for(run, load), machine) for name, run in runs.items()}


def scored_with(runs: Sequence[Settings]) -> list[str]:
    """Another file to test on or to predict for needs no new training."""

    @functools.cache
    def digest(name: str) -> list[str]:
        path = epath.Path(os.path.expanduser(name))
        with open_bytes(path) as file:
            return [path.name, hashlib.sha256(file.read()).hexdigest()]

    @functools.cache
    def published_test(settings: TaskSettings) -> list[Any]:
        if settings.files.test or not settings.files.data_dir or TEST not in find_task(settings.task).files:
            return []
        items = read_splits(find_task(settings.task), settings, trains=bool(settings.files.train)).items
        return [(item.texts, item.answer) for item in items.get(TEST, ())]

    def parts(run: Settings) -> list[Any]:
        named = [name and digest(name) for name in (run.files.test, run.files.predict)]
        return named + published_test(run.task_settings)

    return [files.fingerprint(parts(run)) for run in runs]


def local_inputs(settings: Settings) -> list[str]:
    return existing([settings.base, *vars(settings.files).values()])


JOB = TrainingJob(
    "finetune",
    Settings,
    lambda settings, machine: plan_for(settings, material_for(settings), machine)[0],
    courses,
    local_inputs,
    defaults,
    scored_with,
    defaults_follow=("task", "trained", "from_scratch"),
    keeps_best=True,
)


def run(request: Request) -> int:
    return run_sweep(JOB, request)
