"""Writes docs/settings.md from the settings classes: python -m docs.make_settings"""

import dataclasses
import itertools
import pathlib
from collections.abc import Iterable

from lmscale.flags import GROUPS
from lmscale.jobs.configuring.config_file import JOBS, job_module
from lmscale.jobs.configuring.fields import Field, describe, fields_of
from lmscale.jobs.configuring.run_settings import RunSettings

INTRODUCTION = """\
# Settings and flags

`python -m docs.make_settings` writes this page from the code. `--help` lists the flags, and `--config=NAME --settings`
a config's settings. Set one with `--config.NAME=VALUE`. A count may be written `3e9`, a list takes commas, and `None`
unsets. The defaults below apply where neither the recipe nor the config says otherwise; a run's `config.json` has the
values that it used. The jobs further down share `seed`, `train`, `optimizer`, `mesh` and `report` if they train.
"""
# Each job lists what it adds to pre-training's settings, and to those of the jobs named here.
BUILDS_ON = {"distill": ("finetune",), "rlhf": ("sft", "reward", "ppo", "dpo")}
OTHER_JOBS = {name: BUILDS_ON.get(name, ()) for name in JOBS if name != "pretrain"}


def table(title: str, fields: Iterable[tuple[str, Field]], prefix: str = "") -> str:
    rows = [f"\n## {title}\n", "| Name | Takes | Default | Meaning |", "|---|---|---|---|"]
    for name, field in fields:
        default = ",".join(map(str, field.default)) if isinstance(field.default, tuple) else field.default
        shown = "" if default in (None, "", dataclasses.MISSING) else f"`{default}`"
        rows.append(f"| `{prefix}{name}` | {describe(field.kind)} | {shown} | {field.meaning} |")
    return "\n".join(rows) + "\n"


def page() -> str:
    training = fields_of(RunSettings)
    sections = itertools.groupby(
        sorted(training.items(), key=lambda item: "." in item[0]),
        lambda item: item[0].split(".")[0] if "." in item[0] else "",
    )
    parts = [table(title, fields_of(group).items(), "--") for title, group in GROUPS.items()]
    parts += [table(f"`{name}`" if name else "Training", fields) for name, fields in sections]
    for name, builds_on in OTHER_JOBS.items():
        fields = fields_of(job_module(name).Settings)
        known = set(training.items()).union(
            *(fields_of(job_module(other).Settings).items() for other in builds_on)
        )
        own = [
            item for item in fields.items() if item not in known and item[0].split(".")[0] not in builds_on
        ]
        also = "".join(f", `{other}`" for other in builds_on).removeprefix(", ")
        parts.append(table(f"The job `{name}`" + f", besides those of {also}" * bool(also), own))
    return INTRODUCTION + "".join(parts)


if __name__ == "__main__":
    pathlib.Path(__file__).with_name("settings.md").write_text(page())
