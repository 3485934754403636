"""A stage of alignment as a job: its runs' courses, what they read, and what their scores depend on."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from etils import epath

from lmscale import files
from lmscale.alignment.functions import file_of, find_function, names_function
from lmscale.alignment.splits import identity_of
from lmscale.evaluation.suite import load_suite
from lmscale.jobs.alignment.courses import Stage
from lmscale.jobs.alignment.ppo_settings import PromptSettings
from lmscale.jobs.alignment.settings import AlignmentSettings, PolicySettings, stage_defaults
from lmscale.jobs.inputs import corpus_inputs, eval_inputs, existing, local
from lmscale.jobs.running.course import TrainingJob
from lmscale.parallel import hosts
from lmscale.parallel.mesh import Machine
from lmscale.training.plan import Plan


def stage_job(
    stage: Callable[[Any, Machine], Stage], name: str, settings: type[AlignmentSettings]
) -> TrainingJob:
    def courses(runs: Mapping[str, Any], machine: Machine, workdir: epath.Path) -> dict[str, Stage]:
        hosts.doing("reading the records", may_take_long=True)
        made = {run: stage(own, machine) for run, own in runs.items()}
        for course in made.values():
            course.prepare(workdir)
        return made

    def plan(own: Any, machine: Machine) -> Plan:
        return stage(own, machine).plan

    defaults = functools.partial(stage_defaults, name)
    return TrainingJob(name, settings, plan, courses, _local_inputs, defaults, _scored_with)


def _local_inputs(settings: Any) -> list[str]:
    named = [name for name in (settings.base, *vars(settings.files).values()) if name]
    inputs = local([settings.data.source, settings.data.validation_source])
    inputs += local(map(file_of, filter(names_function, named))) + existing(named)
    if isinstance(settings, PolicySettings):
        inputs += eval_inputs(settings.eval)
    if isinstance(settings.data, PromptSettings):
        inputs += corpus_inputs(settings.data.pretraining)
    return inputs


def _scored_with(runs: Sequence[Any]) -> list[str]:
    def parts(settings: Any) -> list[Any]:
        data = settings.data
        held_out = [data.validation_items, identity_of(data.validation_source)]
        if not data.validation_source and data.source != "builtin":
            held_out.append(identity_of(data.source))  # The course's fingerprint has only its training share.
        if not isinstance(settings, PolicySettings):
            return [held_out, identity_of(settings.files.demonstrations)]
        task = settings.task and find_function(settings.task).fingerprint
        return [held_out, task, load_suite(settings.eval).fingerprint]

    return [files.fingerprint(parts(settings)) for settings in runs]
