"""The command line's flags, as typed settings. Reading them imports no JAX."""

import dataclasses
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

from absl import flags as absl_flags

from lmscale.errors import UserError
from lmscale.jobs.configuring.fields import Field, build, describe, fields_of
from lmscale.launch.settings import LaunchSettings
from lmscale.parallel.cluster import ClusterSettings


@dataclass(frozen=True)
class MainFlags:
    config: Annotated[
        str | None, "A config file or a packaged config's name, with :ARGUMENT if it takes one."
    ] = None
    workdir: Annotated[
        str | None, "The experiment's folder, local or gs://; by default under experiments/runs/."
    ] = None
    settings: Annotated[bool, "List what --config.NAME=VALUE can set for this config."] = False
    plan: Annotated[bool, "Print each run's size, mesh, memory, time and cost, and train nothing."] = False
    target: Annotated[str | None, "Hardware to plan for or launch on, such as v5e-16 or h100-8."] = None
    launch: Annotated[Literal["tpu", "slurm"] | None, "Run on Cloud TPU or a Slurm cluster."] = None
    report: Annotated[bool, "Rebuild the tables, plots and page from the workdir, and train nothing."] = False
    only: Annotated[tuple[str, ...], "Do only these runs of the sweep."] = ()
    profile: Annotated[bool, "Write a trace of a few steps to <run>/profile."] = False
    debug: Annotated[bool, "Show the traceback of every error."] = False
    help: Annotated[bool, "Show this text."] = False


GROUPS = {"Flags": MainFlags, "Many hosts": ClusterSettings, "With --launch": LaunchSettings}


@dataclass(frozen=True)
class Flags:
    main: MainFlags
    cluster: ClusterSettings
    launch: LaunchSettings
    overrides: Mapping[str, str]  # --config.a.b=value, by dotted name


def parse(arguments: Sequence[str]) -> Flags:
    overrides, rest = _take_overrides(["--help" if word == "-h" else word for word in arguments])
    values = absl_flags.FlagValues()
    for group in GROUPS.values():
        for name, field in fields_of(group).items():
            define = absl_flags.DEFINE_boolean if field.kind is bool else absl_flags.DEFINE_string
            define(name, None, field.meaning, flag_values=values)
    try:
        _, *left_over = values(["lmscale", *rest])
    except absl_flags.Error as error:
        raise UserError(f"{error} (Flags are listed by --help; settings start with --config.)") from None
    if left_over:
        raise UserError(
            f"Cannot use {left_over[0]!r}: write --config=FILE, --FLAG=VALUE or --config.NAME=VALUE. "
            "Put quotes round a glob, or a value with spaces."
        )
    given = {name: values[name].value for name in values if values[name].present}
    main, cluster, launch = (
        {k: v for k, v in given.items() if k in fields_of(group)} for group in GROUPS.values()
    )
    if launch and "launch" not in main:
        raise UserError(f"--{next(iter(launch))} needs --launch=tpu or --launch=slurm.")
    return Flags(
        build(MainFlags, main), build(ClusterSettings, cluster), build(LaunchSettings, launch), overrides
    )


def _take_overrides(arguments: list[str]) -> tuple[dict[str, str], list[str]]:
    overrides, rest = {}, []
    while arguments:
        word = arguments.pop(0)
        name, equals, value = word.partition("=")
        name = "--" + name[2:].replace("-", "_") if name.startswith("--") else name
        if not name.startswith("--config."):
            rest.append(name + equals + value)
            continue
        if not equals:
            value = arguments.pop(0) if arguments and not arguments[0].startswith("--") else "True"
        overrides[name.removeprefix("--config.")] = value
    return overrides, rest


def help_text(configs: Sequence[str]) -> str:
    usage = "usage: lmscale --config=NAME[:ARGUMENT] [--config.SETTING=VALUE ...] [FLAGS]\n"
    usage += f"\nConfigs: {', '.join(configs)}\n"
    return usage + "".join(
        f"\n{title}:\n{listing(fields_of(group), '--')}" for title, group in GROUPS.items()
    )


def listing(fields: Mapping[str, Field], prefix: str) -> str:
    def entry(name: str, field: Field) -> str:
        default = "" if field.default in (None, (), dataclasses.MISSING) else f"; default {field.default}"
        kind = "" if field.kind is bool and prefix == "--" else f"  ({describe(field.kind)}{default})"
        meaning = textwrap.fill(field.meaning, 100, initial_indent=" " * 6, subsequent_indent=" " * 6)
        return f"  {prefix}{name}{kind}\n{meaning}\n"

    return "".join(entry(name, field) for name, field in fields.items())
