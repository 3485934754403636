"""Cloud TPU, through gcloud's queued resources. There is no SSH: a start-up script does the work."""

import dataclasses
import functools
import json
import logging
import pathlib
import re
import shlex
import sys
import tarfile
from typing import Any

from lmscale.errors import UserError
from lmscale.launch import bundle
from lmscale.launch.backend import (
    FOLDER,
    Backend,
    Phase,
    Resource,
    ToolError,
    here_document,
    run_tool,
    shell_script,
)
from lmscale.launch.job import LaunchJob
from lmscale.launch.settings import LaunchSettings
from lmscale.parallel.hardware import PRICE_ASSUMPTION

log = logging.getLogger(__name__)

WORKER_POLL_SECONDS: float = 20
WORKER_GRACE_SECONDS = 600  # for a job to save, and for the last worker to end after the first

_LABEL = "lmscale-attempt"
_PLACE = "place.json"
_RUNTIMES = {
    "v4": "tpu-ubuntu2204-base",
    "v5e": "v2-alpha-tpuv5-lite",
    "v5p": "v2-alpha-tpuv5",
    "v6e": "v2-alpha-tpuv6e",
}
_CAPACITY_FLAGS = {"on-demand": [], "spot": ["--spot"], "reserved": ["--reserved"]}
_PHASES: dict[str, Phase] = {  # every other state comes before ACTIVE
    "ACTIVE": "running",
    "SUSPENDING": "preempted",
    "SUSPENDED": "preempted",
    "FAILED": "failed",
    "DELETING": "deleting",
}


class Tpu(Backend):
    restarts_itself = False

    def __init__(self, job: LaunchJob, settings: LaunchSettings, scratch: pathlib.Path) -> None:
        if job.target.chip.platform != "tpu":
            raise UserError(f"--launch=tpu needs a TPU target such as v5e-16, not {job.target.name}")
        if not re.match(r"gs://[^/]", job.workdir):
            raise UserError(f"--workdir={job.workdir} would be lost with the VM: use gs://BUCKET/FOLDER")
        if re.search(r"[][*?#\r\n]", job.workdir):
            raise UserError(f"--workdir={job.workdir!r}: gcloud takes * ? [ ] # and line breaks for patterns")
        super().__init__(dataclasses.replace(job, workdir=job.workdir.rstrip("/")), settings)
        self.folder = f"{self.job.workdir}/{FOLDER}"
        self.workers = job.target.hosts
        self._scratch = scratch
        self._project, self._zone = settings.project or "PROJECT", settings.zone or "ZONE"

    def connect(self) -> None:
        earlier = json.loads(self.read(_PLACE) or "null")
        if earlier:
            # Slices that exist win over the flags: otherwise two would write to one workdir.
            self._project, self._zone = earlier
            try:
                if self.resources():
                    log.info("This workdir's slices are in project %s, zone %s.", *earlier)
                    return
            except ToolError as error:
                raise ToolError(
                    f"{error}. If nothing runs there any more, delete {self.folder}/{_PLACE}"
                ) from error
        project, zone = earlier or (None, None)
        self._project = self.settings.project or project or _configured("project", "core/project")
        self._zone = self.settings.zone or zone or _configured("zone", "compute/zone")

    def summary(self) -> str:
        target, files = self.job.target, self._files
        names = [*bundle.code_names(self.job.config_file), *self.job.local_inputs]
        megabytes = sum(path.stat().st_size for path in files.values()) / 1e6
        return (
            f"{self.slices} x {target.name}, {self.settings.capacity}, "
            f"in project {self._project}, zone {self._zone}.\n"
            f"About ${self.slices * target.dollars_per_hour:,.2f} an hour at {PRICE_ASSUMPTION}"
            f"{'' if self.settings.capacity == 'on-demand' else '; your rate should be lower'}.\n"
            f"Copies {', '.join(names)} ({len(files)} files, {megabytes:.1f} MB) to {self.folder}."
        )

    def rehearsal(self) -> str:
        lines = [shlex.join(_copy_command("bundle.tar.gz", self._bundle_url(self.digest())))]
        for index in range(self.slices):
            scripts = self._scripts(index, "ATTEMPT", self.digest())
            lines += [
                f"\n# slice {index}",
                *(here_document(name, script) for name, script in scripts.items()),
                shlex.join(self._create_command(index, "ATTEMPT")),
                "# until the job ends:",
                shlex.join(self._queued_resources("list", "--format=json")),
                shlex.join(self._fetch_command("ATTEMPT", "logs")),
                "# at the end, and before creating it again after pre-emption:",
                shlex.join(self.delete_command(self.name(index))),
            ]
        return "\n".join(lines)

    def digest(self) -> str:
        return bundle.digest(self._files)

    def ship(self, digest: str) -> None:
        archive = self._scratch / "bundle.tar.gz"
        with tarfile.open(archive, "w:gz", compresslevel=1, dereference=True) as tar:
            for name, path in self._files.items():
                tar.add(path, name)
        run_tool(_copy_command(str(archive), self._bundle_url(digest)), timeout=None)

    def create(self, index: int, attempt: str, digest: str) -> None:
        self.write(_PLACE, json.dumps([self._project, self._zone]))
        for name, script in self._scripts(index, attempt, digest).items():
            (self._scratch / name).write_text(script, encoding="utf-8")
        try:
            run_tool(self._create_command(index, attempt), cwd=self._scratch)
        except ToolError as error:
            if "quota" not in str(error).lower():
                raise
            raise ToolError(
                f"{error} Ask for more quota, or change --zone, --capacity, --slices or --target; "
                "suspended and failed queued resources also count against it."
            ) from error

    def resources(self) -> dict[int, Resource]:
        listed = json.loads(run_tool(self._queued_resources("list", "--format=json")) or "[]")
        named = {self.index(entry["name"].rpartition("/")[2]): entry for entry in listed}
        return {
            index: _resource(self.name(index), entry) for index, entry in named.items() if index is not None
        }

    def delete_command(self, resource_id: str) -> list[str]:
        return self._queued_resources("delete", resource_id, "--force", "--async")

    def removal_advice(self, index: int) -> str:
        return shlex.join(self._queued_resources("delete", self.name(index), "--force"))

    def fetch(self, attempt: str) -> pathlib.Path:
        copy = self._scratch / attempt
        copy.mkdir(exist_ok=True)
        run_tool(self._fetch_command(attempt, str(copy)))
        return copy

    def read(self, name: str) -> str | None:
        try:
            return run_tool(["gcloud", "storage", "cat", f"{self.folder}/{name}"])
        except ToolError as error:
            if "matched no objects" in str(error) or f"{name} not found" in str(error):
                return None
            raise

    def write(self, name: str, text: str) -> None:
        (self._scratch / "upload").write_text(text, encoding="utf-8")
        run_tool(_copy_command(str(self._scratch / "upload"), f"{self.folder}/{name}"))

    @functools.cached_property
    def _remote(self) -> tuple[LaunchJob, bundle.Files]:
        job, files = bundle.with_inputs(self.job)
        moved = [flag for flag in self.job.arguments if flag not in job.arguments and "sweep." in flag]
        if (
            moved and self.slices > 1
        ):  # runs are dealt out by name, and named after the values that they sweep
            raise UserError(f"With --slices, give {moved[0]} paths below the current folder, or on gs://.")
        return job, files

    @functools.cached_property
    def _files(self) -> bundle.Files:
        folders = {"code": bundle.code_files(self.job.config_file), "inputs": self._remote[1]}
        return {f"{folder}/{name}": path for folder, files in folders.items() for name, path in files.items()}

    def _bundle_url(self, digest: str) -> str:
        return f"{self.folder}/code-{digest}.tar.gz"

    def _scripts(self, index: int, attempt: str, digest: str) -> dict[str, str]:
        config = f"../code/{bundle.config_path(self.job.config_file)}"
        startup = shell_script(
            "tpu_worker.sh",
            NAME=self.name(index),
            PROJECT=self._project,
            ZONE=self._zone,
            HOSTS=self.workers,
            BUNDLE=self._bundle_url(digest),
            MAILBOX=f"{self.folder}/{attempt}",
            PYTHON_VERSION=f"{sys.version_info.major}.{sys.version_info.minor}",
            REQUIREMENTS=bundle.tpu_requirements(self.settings.packages),
            ENVIRONMENT=list(self.settings.env),
            FLAGS=self._remote[0].flags(config, "tpu", self.slices)[index],
            ATTENDED=self.settings.attended,
            POLL_SECONDS=WORKER_POLL_SECONDS,
            GRACE_SECONDS=WORKER_GRACE_SECONDS,
            SILENT_SECONDS=round(self.settings.silent_minutes * 60),
        )
        return {"startup.sh": startup, "shutdown.sh": shell_script("tpu_shutdown.sh")}

    def _queued_resources(self, *words: str) -> list[str]:
        place = [f"--project={self._project}", f"--zone={self._zone}"]
        return ["gcloud", "compute", "tpus", "queued-resources", *words, *place, "--quiet"]

    def _create_command(self, index: int, attempt: str) -> list[str]:
        return self._queued_resources(
            "create",
            self.name(index),
            *self.settings.create_flags,  # first, so that they cannot override what clean-up relies on
            f"--node-id={self.name(index)}",
            f"--accelerator-type={self.job.target.name.replace('v5e', 'v5litepod')}",
            f"--runtime-version={self.settings.runtime_version or _RUNTIMES[self.job.target.chip.name]}",
            *_CAPACITY_FLAGS[self.settings.capacity],
            f"--labels={_LABEL}={attempt}",
            "--metadata-from-file=startup-script=startup.sh,shutdown-script=shutdown.sh",
        )

    def _fetch_command(self, attempt: str, copy: str) -> list[str]:
        return ["gcloud", "storage", "rsync", f"{self.folder}/{attempt}", copy]


def _copy_command(source: str, destination: str) -> list[str]:
    return ["gcloud", "storage", "cp", source, destination]


def _configured(flag: str, key: str) -> str:
    value = run_tool(["gcloud", "config", "get", key]).strip()
    if not value:
        raise UserError(f"--launch=tpu needs --{flag}, since gcloud has no default {key}")
    return value


def _resource(name: str, entry: dict[str, Any]) -> Resource:
    nodes = entry.get("tpu", {}).get("nodeSpec") or [{}]
    status = entry.get("state", {})
    state = status.get("state", "CREATING")
    phase = _PHASES.get(state, "queued")
    if phase == "preempted" and status.get("stateInitiator") == "USER":
        phase = "deleting"
    winding_down = state in ("SUSPENDING", "DELETING")
    if reason := status.get("failedData", {}).get("error", {}).get("message"):
        state += f" ({reason})"
    return Resource(name, nodes[0].get("node", {}).get("labels", {}).get(_LABEL), phase, state, winding_down)
