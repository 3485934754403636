"""Writes docs/settings.md from the settings classes: python -m docs.make_settings"""

import dataclasses
import itertools
import pathlib
from collections.abc import Iterable

from lmscale.flags import GROUPS
from lmscale.jobs import evaluate, export, fit, generate
from lmscale.jobs.run_settings import RunSettings
from lmscale.jobs.settings import Field, describe, fields_of

INTRODUCTION = """\
# Settings and flags

`python -m docs.make_settings` writes this page from the code. `--help` lists the flags, and `--config=NAME --settings`
a config's settings. Set one with `--config.NAME=VALUE`. A count may be written `3e9`, a list takes commas, and `None`
unsets. The defaults below apply where neither the recipe nor the config says otherwise; a run's `config.json` has the
values that it used.
"""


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
        training.items(), lambda item: item[0].split(".")[0] if "." in item[0] else ""
    )
    parts = [table(title, fields_of(group).items(), "--") for title, group in GROUPS.items()]
    parts += [table(f"`{name}`" if name else "Training", fields) for name, fields in sections]
    for job in (evaluate, generate, export, fit):
        own = [item for item in fields_of(job.Settings).items() if item[0] not in training]
        parts.append(table(f"`configs/{job.__name__.split('.')[-1]}.py`", own))
    return INTRODUCTION + "".join(parts)


if __name__ == "__main__":
    pathlib.Path(__file__).with_name("settings.md").write_text(page())
