"""Slurm, from a login node. The nodes share its files and its Python environment."""

import dataclasses
import os
import pathlib
import re
import shlex
import sys
from collections.abc import Sequence

from lmscale import runtime
from lmscale.errors import UserError
from lmscale.files import cache_dir, fingerprint, is_remote, write_atomically
from lmscale.launch import bundle
from lmscale.launch.backend import FOLDER, Backend, Resource, here_document, run_tool, shell_script
from lmscale.launch.job import LaunchJob
from lmscale.launch.settings import LaunchSettings

_MARK = "lmscale-attempt="
_NOTICE_SECONDS = 180  # before the time limit, to save
_NODE_FOLDERS = ("/tmp", "/var/tmp", "/dev/shm")
_LIST = ["squeue", "--me", "--all", "--noheader", "--format=%i|%j|%k|%T|%r"]
# A user's defaults that would hide a job from squeue or scancel, or have sbatch wait, repeat it or split its log.
_UPSETTING = re.compile(r"SQUEUE_.*|SCANCEL_.*|SBATCH_(WAIT|ARRAY_INX|ERROR)")
# Inside an allocation, these describe that job. The new one would inherit them, and srun would obey them.
_OF_THE_ALLOCATION = re.compile(r"SLURM_(?!CONF|CLUSTERS|JWT).*|SRUN_.*")


class Slurm(Backend):
    restarts_itself = True
    workers = 1  # the batch script speaks for its tasks

    def __init__(self, job: LaunchJob, settings: LaunchSettings) -> None:
        if job.target.chip.platform != "gpu":
            raise UserError(f"--launch=slurm needs a GPU target such as h100-8, not {job.target.name}")
        self._gpus_per_node = min(job.target.devices, settings.gpus_per_node)
        self._nodes, spare = divmod(job.target.devices, self._gpus_per_node)
        if spare:
            raise UserError(f"{job.target.name} does not fill nodes of --gpus_per_node={self._gpus_per_node}")
        if is_remote(job.workdir):
            job = dataclasses.replace(job, workdir=job.workdir.rstrip("/"))
            self._folder = pathlib.Path(cache_dir(), "launch", fingerprint(job.workdir)).resolve()
        else:
            job = dataclasses.replace(job, workdir=os.path.realpath(os.path.expanduser(job.workdir)))
            self._folder = pathlib.Path(job.workdir, FOLDER)
        super().__init__(job, settings)
        self.folder = str(self._folder)
        # PYTHONPATH cannot hold the one, nor sbatch --output the other.
        if ":" in self.folder or "\\" in self.folder:
            raise UserError(f"{self._folder.parent} has a colon or a backslash: use another --workdir")

    def connect(self) -> None:
        """The login node belongs to one cluster."""

    def summary(self) -> str:
        self._check_shared()
        return (
            f"{self.slices} x {self.job.target.name} ({self._nodes} x {self._gpus_per_node} GPUs each), "
            f"partition {self.settings.partition or '(default)'}, "
            f"account {self.settings.account or '(default)'}, {self.settings.time} at a time until done.\n"
            f"Copies {', '.join(bundle.code_names(self.job.config_file))} to {self.folder}."
        )

    def rehearsal(self) -> str:
        lines = []
        for index in range(self.slices):
            lines += [
                f"\n# slice {index}",
                here_document("job.sh", self._script(index, "ATTEMPT", self.digest())),
                shlex.join(self._submit_command(index, "ATTEMPT")),
            ]
        return "\n".join([*lines, "# until the jobs end:", shlex.join(_LIST)])

    def digest(self) -> str:
        return bundle.digest(bundle.code_files(self.job.config_file))

    def ship(self, digest: str) -> None:
        """A copy, so that editing the code does not change a job that is queued or requeued."""
        for name, path in bundle.code_files(self.job.config_file).items():
            write_atomically(self._code(digest) / name, path.read_bytes())

    def create(self, index: int, attempt: str, digest: str) -> None:
        self.write(f"{attempt}/job.sh", self._script(index, attempt, digest))
        self.run(self._submit_command(index, attempt), cwd=self._folder / attempt)

    def resources(self) -> dict[int, Resource]:
        found = {}
        for fields in (line.strip().split("|") for line in self.run(_LIST).splitlines()):
            if len(fields) == 5 and (index := self.index(fields[1])) is not None:
                number, _, comment, state, reason = fields
                found[index] = Resource(
                    number,
                    comment.removeprefix(_MARK) if comment.startswith(_MARK) else None,
                    "running" if state == "RUNNING" else "queued",  # a COMPLETING job may be on its way back
                    f"job {number} {state}" + ("" if reason == "None" else f" ({reason})"),
                )
        return found

    def run(self, command: Sequence[str], cwd: pathlib.Path | None = None) -> str:
        dropped = [_UPSETTING, *[_OF_THE_ALLOCATION] * ("SLURM_JOB_ID" in os.environ)]
        given = runtime.untuned_environment()  # what suits this login node need not suit a GPU node
        kept = {name: x for name, x in given.items() if not any(each.fullmatch(name) for each in dropped)}
        return run_tool(command, cwd, environment=kept)

    def request_stop(self, attempt: str, resource: Resource | None) -> None:
        super().request_stop(attempt, resource)
        if resource and resource.phase == "running":
            self.run(["scancel", "--signal=TERM", resource.id])  # a plain scancel allows some 30 s to save

    def delete_command(self, resource_id: str) -> list[str]:
        return ["scancel", resource_id]

    def removal_advice(self, index: int) -> str:
        return f"scancel --me --name={self.name(index)}"

    def fetch(self, attempt: str) -> pathlib.Path:
        return self._folder / attempt

    def read(self, name: str) -> str | None:
        path = self._folder / name
        return path.read_text(encoding="utf-8") if path.exists() else None

    def write(self, name: str, text: str) -> None:
        write_atomically(self._folder / name, text)

    def _check_shared(self) -> None:
        for path in (self.folder, *self.job.local_inputs):
            private = any(
                pathlib.Path(path).expanduser().resolve().is_relative_to(folder) for folder in _NODE_FOLDERS
            )
            if private and not self.settings.shared_tmp:
                raise UserError(
                    f"{path.removesuffix('/' + FOLDER)} is on one node's own disk, where other nodes cannot "
                    "see it and it may be wiped: use a shared file system, or --shared_tmp if this is one"
                )

    def _code(self, digest: str) -> pathlib.Path:
        return self._folder / f"code-{digest}"

    def _script(self, index: int, attempt: str, digest: str) -> str:
        config = self._code(digest) / bundle.config_path(self.job.config_file)
        return shell_script(
            "slurm_job.sh",
            WORKING_FOLDER=os.getcwd(),
            MAILBOX=self._folder / attempt,
            CODE=self._code(digest),
            PYTHON=sys.executable,
            ENVIRONMENT=list(self.settings.env),
            FLAGS=self.job.flags(str(config), "slurm", self.slices)[index],
            CPUS_PER_GPU=self.settings.cpus_per_gpu,
            MAX_PREEMPTIONS=self.settings.max_preemptions,
            MAX_CRASHES=self.settings.max_crashes,
        )

    def _submit_command(self, index: int, attempt: str) -> list[str]:
        settings = self.settings
        log_pattern = str(self._folder / attempt / "job.log").replace("%", "%%")
        chosen = {"partition": settings.partition, "account": settings.account}
        return [
            "sbatch",
            f"--nodes={self._nodes}",
            f"--ntasks-per-node={self._gpus_per_node}",
            f"--gres=gpu:{self._gpus_per_node}",  # not per task: each task picks its own among the node's
            f"--cpus-per-task={settings.cpus_per_gpu}",
            f"--time={settings.time}",
            f"--signal=TERM@{_NOTICE_SECONDS}",
            "--requeue",
            "--dependency=singleton",
            *(f"--{name}={value}" for name, value in chosen.items() if value),
            *settings.sbatch_flags,  # they override the above, but not what following and clean-up rely on
            f"--job-name={self.name(index)}",
            f"--comment={_MARK}{attempt}",
            f"--output={log_pattern}",
            "--open-mode=append",
            "job.sh",
        ]
