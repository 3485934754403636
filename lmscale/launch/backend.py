"""What the launcher needs from a cluster.

Work is cut into slices: TPU slices or Slurm jobs. Each try at a slice is an attempt, with a folder of its
own that both sides can reach. The workers write WORKER.log and WORKER.exit there, and obey a file `stop`.
"""

import abc
import dataclasses
import pathlib
import re
import shlex
import subprocess
from collections.abc import Mapping, Sequence
from typing import Literal

from lmscale.errors import UserError
from lmscale.files import fingerprint
from lmscale.launch.job import LaunchJob
from lmscale.launch.settings import LaunchSettings

FOLDER = ".launch"  # in the workdir

Phase = Literal["queued", "running", "preempted", "failed", "deleting"]


class ToolError(UserError):
    """gcloud or Slurm refused, or could not be reached."""


@dataclasses.dataclass(frozen=True)
class Resource:
    """A queued resource or a job, as the cluster lists it."""

    id: str
    attempt: str | None  # None: it has one of our names but not our mark, so it is not ours
    phase: Phase
    state: str  # in the cluster's own words
    winding_down: bool = False  # the cluster is taking it apart, and would refuse to be asked again


class Backend(abc.ABC):
    restarts_itself: bool  # whether pre-emptions and crashes are retried on the cluster's side
    workers: int  # how many exit codes an attempt leaves
    folder: str  # holds the attempts' folders

    def __init__(self, job: LaunchJob, settings: LaunchSettings) -> None:
        self.job = job
        self.settings = settings
        self.slices = len(job.shares(settings.slices))
        # Names follow from the workdir, so the same command finds them again from any machine.
        self._prefix = f"lmscale-{fingerprint(job.workdir)}-"

    def name(self, index: int) -> str:
        return f"{self._prefix}{index}"

    def index(self, name: str) -> int | None:
        match = re.fullmatch(rf"{self._prefix}(\d+)", name)
        return int(match[1]) if match else None

    @abc.abstractmethod
    def connect(self) -> None:
        """Settles where the resources are. Nothing before it runs a tool."""

    @abc.abstractmethod
    def summary(self) -> str:
        """What the user is asked to agree to."""

    @abc.abstractmethod
    def rehearsal(self) -> str:
        """The commands and scripts of a launch, for `--dry_run`."""

    @abc.abstractmethod
    def digest(self) -> str:
        """Names the files that `ship` would send."""

    @abc.abstractmethod
    def ship(self, digest: str) -> None: ...

    @abc.abstractmethod
    def create(self, index: int, attempt: str, digest: str) -> None: ...

    @abc.abstractmethod
    def resources(self) -> dict[int, Resource]:
        """What exists under this workdir's names, by slice."""

    @abc.abstractmethod
    def delete_command(self, resource_id: str) -> list[str]: ...

    @abc.abstractmethod
    def removal_advice(self, index: int) -> str:
        """The command for the user to type, when ours has failed."""

    @abc.abstractmethod
    def fetch(self, attempt: str) -> pathlib.Path:
        """The attempt's folder, or a fresh local copy of it."""

    @abc.abstractmethod
    def read(self, name: str) -> str | None: ...

    @abc.abstractmethod
    def write(self, name: str, text: str) -> None: ...

    def run(self, command: Sequence[str], cwd: pathlib.Path | None = None) -> str:
        return run_tool(command, cwd)

    def request_stop(self, attempt: str, resource: Resource | None) -> None:
        self.write(f"{attempt}/stop", "stop\n")


def run_tool(
    command: Sequence[str],
    cwd: pathlib.Path | None = None,
    timeout: float | None = 300,
    environment: Mapping[str, str] | None = None,
) -> str:
    """Runs out of Ctrl-C's reach: a request cut off half-way may or may not have created something."""
    try:
        done = subprocess.run(
            command,
            cwd=cwd,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=timeout,
            start_new_session=True,
        )
    except FileNotFoundError as error:
        raise ToolError(f"{command[0]} is not on PATH: install it, or look first with --dry_run") from error
    except subprocess.TimeoutExpired as error:
        raise ToolError(f"{command[0]} gave no answer in {timeout} seconds") from error
    if done.returncode:
        raise ToolError(f"{command[0]} failed: {' '.join(done.stderr.split())}")
    return done.stdout


def here_document(file_name: str, text: str) -> str:
    """A command that writes `text` to a file, so that a script that is only shown cannot run if pasted."""
    end = f"END_{fingerprint(text)}"
    return f"cat >{file_name} <<'{end}'\n{text}{end}"


def shell_script(file_name: str, **variables: object) -> str:
    """One of this package's scripts, below its quoted inputs. A list becomes an array."""
    lines = ["#!/bin/bash"]
    for name, value in variables.items():
        quoted = f"({shlex.join(value)})" if isinstance(value, list) else shlex.quote(str(value))
        lines.append(f"{name}={quoted}")
    return "\n".join([*lines, "", pathlib.Path(__file__).with_name(file_name).read_text()])
