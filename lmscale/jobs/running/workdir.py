"""Which folder each run of a sweep lives in, and whether a workdir holds this experiment or another."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

from etils import epath

from lmscale import files, results
from lmscale.errors import UserError
from lmscale.jobs.configuring.config_file import job_module
from lmscale.jobs.configuring.fields import Flat, fields_of, flatten
from lmscale.jobs.running.course import TrainingJob
from lmscale.results import BUDGETS

# These change how a run is computed, watched or scored, but not what it learns. The corpus's fingerprint
# stands for data.*, files.* and the base model, so these may move.
INCIDENTAL = (
    *("mesh.", "eval.", "report.", "isoflop.", "data.", "base", "files."),
    *("train.micro_batch", "train.remat", "train.scan", "train.log_every", "train.validate_every"),
    *("train.checkpoint_every", "train.keep_checkpoints"),
)


@dataclass(frozen=True)
class RunConfig:
    """config.json: a run's resolved settings, and what it learns from."""

    size: str
    settings: Mapping[str, Any]
    corpus: str  # a fingerprint of its data, and of the weights that it starts from
    tokenizer_size: int
    swept: Sequence[str]
    own: Sequence[str]
    job: str = "pretrain"
    labels: Sequence[str] = ()  # what its head's outputs are called
    base: Mapping[str, Any] | None = None  # the origin and checksum of the model that it left frozen

    @property
    def declared(self) -> TrainingJob:
        return job_module(self.job).JOB

    @cached_property
    def flat(self) -> Flat:
        """A setting that is newer than the stored run has its default."""
        return {**_defaults(self.declared.settings), **flatten(self.settings), "corpus": self.corpus}

    @cached_property
    def identity(self) -> Flat:
        choosing = ("train.validate_every",) if self.declared.keeps_best else ()
        return {
            name: x for name, x in self.flat.items() if name in choosing or not name.startswith(INCIDENTAL)
        }

    @property
    def weights_id(self) -> str:
        return files.fingerprint(self.identity)

    def differences(self, other: "RunConfig") -> list[str]:
        mine, theirs = self.flat, other.flat
        return [name for name in {**self.identity, **dict.fromkeys(self.swept)} if mine[name] != theirs[name]]

    def shares_trunk(self, other: "RunConfig") -> bool:
        return set(self.differences(other)) <= set(BUDGETS)


@cache
def _defaults(settings: type) -> Flat:
    return json.loads(json.dumps({name: field.default for name, field in fields_of(settings).items()}))


def read_config(folder: epath.Path) -> RunConfig | None:
    """None unless the folder is a run. Others with a config.json, such as exports, are left alone."""
    path = folder / "config.json"
    try:
        content = files.read_json(path)
    except (FileNotFoundError, UserError) as error:
        # Training on from checkpoints whose settings are unknown could give another experiment's numbers.
        if (folder / "checkpoints").exists() or (folder / "fork").exists():
            raise UserError(
                f"{path} is missing or damaged. Restore it from a copy, or delete the run's folder."
            ) from error
        return None
    is_run = isinstance(content, dict) and {"format", "settings"} <= content.keys()
    return RunConfig(**results.without_version(path, content)) if is_run else None


def stored_configs(workdir: epath.Path, job: str | None = None) -> dict[str, RunConfig]:
    names = ("config.json", "summary.json")
    folders = sorted({path.parent for name in names for path in workdir.glob(f"*/{name}")})
    configs = {folder.name: read_config(folder) for folder in folders}
    return {name: config for name, config in configs.items() if config and job in (None, config.job)}


def assign_folders(workdir: epath.Path, wanted: Mapping[str, RunConfig], job: str) -> dict[str, str]:
    """Each run's folder: one that already holds that very run, or else its name. Refuses another experiment's."""
    experiment, everything = require_job(workdir, job), stored_configs(workdir)
    for name in () if experiment else (*wanted, *(() if everything else ("results.csv", "report.html"))):
        if name not in everything and (workdir / name).exists():
            raise UserError(
                f"{workdir} already has a {name} that lmscale did not write. Give another --workdir."
            )
    own_job = next(iter(wanted.values())).job
    stored = {name: config for name, config in everything.items() if config.job == own_job}
    folders: dict[str, str] = {}
    for name, config in wanted.items():
        twins = [other for other in stored if other not in wanted and other not in folders.values()]
        twins = [
            other
            for other in twins
            if stored[other].size == config.size and not config.differences(stored[other])
        ]
        folders[name] = name if name in stored or not twins else twins[0]
        require_same_experiment(workdir, folders[name], config, stored)
    return folders


def require_job(workdir: epath.Path, job: str) -> results.Experiment | None:
    experiment = results.read_experiment(workdir)
    if experiment and experiment.job != job:
        raise UserError(
            f"{workdir} holds the results of another job, {experiment.job}. Give another --workdir."
        )
    return experiment


def require_same_experiment(
    workdir: epath.Path, name: str, config: RunConfig, stored: Mapping[str, RunConfig]
) -> None:
    for other_name, other in stored.items():
        free = () if other_name == name else _free_to_differ(config, other)
        if differing := [setting for setting in config.differences(other) if setting not in free]:
            raise UserError(
                f"{workdir} holds a different experiment: in its run {other_name}, "
                f"{_describe(differing, other, config)}. Give another --workdir, or delete that one."
            )


def _free_to_differ(one: RunConfig, other: RunConfig) -> Collection[str]:
    free = {*one.own, *other.own}
    free |= set(BUDGETS) if free & set(BUDGETS) else set()
    leading = free & {*one.flat} & {"base", *one.declared.defaults_follow}
    if any(one.flat[name] != other.flat[name] for name in leading):
        return {*one.flat}
    inputs = [name for name in one.flat if name.startswith(("data.", "files."))]
    # An objective may cut the same text into other tokens.
    other_data = any(name in free for name in inputs) or (
        any(name.startswith("objective.") for name in free)
        and all(one.flat[n] == other.flat[n] for n in inputs)
    )
    return free | {"corpus", "model.vocab_size"} if other_data else free


def _describe(names: list[str], there: RunConfig, here: RunConfig) -> str:
    old, new = there.flat, here.flat
    if "corpus" in names:
        names = [
            name for name in new if name.startswith(("data.", "files.", "base")) and old[name] != new[name]
        ] + names
    parts = [f"{name} is {old[name]!r}, not {new[name]!r}" for name in names if name != "corpus"]
    return "; ".join(parts + ["the training text or its tokens differ"] * ("corpus" in names))
