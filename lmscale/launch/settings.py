"""The flags that go with `--launch`."""

import dataclasses
import re
from typing import Annotated, Literal

from lmscale.errors import UserError

MINIMUM_MINUTES = 10  # a Slurm job spends its last three saving, and its first few compiling

# How an item of each list begins, and what to call it.
_ITEMS = {
    "env": (r"[A-Za-z_][A-Za-z0-9_]*=", "NAME=VALUE pairs"),
    "packages": (r"\w(?![^[]*])", "requirements such as jax==0.12.1"),
    "create_flags": (r"--\S+(=|$)", "flags written --NAME=VALUE"),
    "sbatch_flags": (r"--\S+(=|$)", "flags written --NAME=VALUE"),
}


@dataclasses.dataclass(frozen=True)
class LaunchSettings:
    yes: Annotated[bool, "Start without asking first."] = False
    dry_run: Annotated[bool, "Print the commands and scripts, and run nothing."] = False
    status: Annotated[bool, "Show what this workdir holds on the cluster, and its latest log lines."] = False
    stop: Annotated[bool, "Save this workdir's runs, then delete its slices or cancel its jobs."] = False
    slices: Annotated[int, "TPU slices or Slurm jobs, each the size of --target, to spread runs over."] = 1
    max_preemptions: Annotated[int, "Times a slice resumes after pre-emption or Slurm's time limit."] = 100
    max_crashes: Annotated[int, "Times a slice resumes after a crash."] = 2
    env: Annotated[tuple[str, ...], "NAME=VALUE pairs for the job's environment; not for secrets."] = ()

    project: Annotated[str | None, "TPU: the Google Cloud project; by default gcloud's own."] = None
    zone: Annotated[str | None, "TPU: the zone, such as us-west4-a; by default gcloud's own."] = None
    capacity: Annotated[Literal["on-demand", "spot", "reserved"], "TPU: how it is paid for."] = "on-demand"
    runtime_version: Annotated[str | None, "TPU: the VM image; by default Google's for the chip."] = None
    create_flags: Annotated[tuple[str, ...], "TPU: more flags for `gcloud ... queued-resources create`."] = ()
    packages: Annotated[tuple[str, ...], "TPU: more Python packages to install."] = ()
    silent_minutes: Annotated[float, "TPU: a job that logs nothing for this long has hung."] = 120.0
    attended: Annotated[bool, "TPU: run even if the slice may not delete itself; stay attached."] = False

    partition: Annotated[str | None, "Slurm: the partition."] = None
    account: Annotated[str | None, "Slurm: the account to charge."] = None
    time: Annotated[str, "Slurm: the time limit; the job saves and requeues as it nears."] = "4:00:00"
    gpus_per_node: Annotated[int, "Slurm: the most GPUs to take on one node."] = 8
    cpus_per_gpu: Annotated[int, "Slurm: CPU cores for each GPU."] = 8
    sbatch_flags: Annotated[tuple[str, ...], "Slurm: more flags for sbatch, such as --constraint=h100."] = ()
    shared_tmp: Annotated[bool, "Slurm: every node sees the same /tmp, so a workdir may lie there."] = False

    def __post_init__(self) -> None:
        for name in ("slices", "silent_minutes", "gpus_per_node", "cpus_per_gpu"):
            if not getattr(self, name) > 0:
                raise UserError(f"--{name} must be above 0, not {getattr(self, name)}")
        for name in ("max_preemptions", "max_crashes"):
            if getattr(self, name) < 0:
                raise UserError(f"--{name} must be 0 or more, not {getattr(self, name)}")
        if self.status + self.stop + self.dry_run > 1:
            raise UserError("give only one of --status, --stop and --dry_run")
        if self.capacity not in ("on-demand", "spot", "reserved"):
            raise UserError(f"--capacity must be on-demand, spot or reserved, not {self.capacity!r}")
        for name in _ITEMS:
            object.__setattr__(self, name, _whole_items(name, getattr(self, name)))
        if _minutes(self.time) < MINIMUM_MINUTES:
            raise UserError(
                f"--time={self.time} is under {MINIMUM_MINUTES} minutes, too short to make progress: "
                "write HOURS:MM:SS (Slurm reads 4:00 as four minutes)"
            )


def _whole_items(name: str, pieces: tuple[str, ...]) -> tuple[str, ...]:
    """A list is cut at every comma, also at one inside an item such as --exclude=node1,node2."""
    beginning, form = _ITEMS[name]
    items: list[str] = []
    for piece in pieces:
        if re.match(beginning, piece.lstrip()):
            items.append(piece.lstrip())
        elif items and not piece.lstrip().startswith("-"):
            items[-1] += f",{piece}"
        else:
            raise UserError(f"--{name} takes {form}, not {piece!r}")
    return tuple(items)


def _minutes(time: str) -> int:
    """The whole minutes in any of sbatch's six ways to write a time."""
    if match := re.fullmatch(r"(\d+)-(\d+)(?::(\d+))?(?::\d+)?", time):
        return (int(match[1]) * 24 + int(match[2])) * 60 + int(match[3] or 0)
    if match := re.fullmatch(r"(\d+):(\d+):\d+", time):
        return int(match[1]) * 60 + int(match[2])
    if match := re.fullmatch(r"(\d+)(?::\d+)?", time):
        return int(match[1])
    raise UserError(f"--time={time!r} is not a Slurm time: write HOURS:MM:SS or DAYS-HOURS")
