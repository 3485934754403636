"""`--launch`: starts a sweep on a cluster, re-attaches to it, shows its status or stops it."""

import logging
import pathlib
import sys
import tempfile
from typing import Literal

from lmscale.errors import UserError
from lmscale.files import fingerprint
from lmscale.launch import cleanup, reports
from lmscale.launch.backend import Backend, Resource
from lmscale.launch.job import LaunchJob
from lmscale.launch.settings import LaunchSettings
from lmscale.launch.slurm import Slurm
from lmscale.launch.supervisor import Record, Supervisor
from lmscale.launch.tpu import Tpu

log = logging.getLogger(__name__)


def launch(kind: Literal["tpu", "slurm"], job: LaunchJob, settings: LaunchSettings) -> int:
    """Returns the exit code. `status` and `stop` need only the job's workdir and platform."""
    with tempfile.TemporaryDirectory(prefix="lmscale-launch-") as scratch:
        backend = Tpu(job, settings, pathlib.Path(scratch)) if kind == "tpu" else Slurm(job, settings)
        if settings.dry_run:
            print("".join(f"# {line}\n" for line in _proposal(backend).splitlines()) + backend.rehearsal())
            return 0
        backend.connect()
        if settings.status:
            return _show_status(backend)
        return _stop(backend) if settings.stop else _start(backend)


def _start(backend: Backend) -> int:
    job, settings = backend.job, backend.settings
    shares = job.shares(settings.slices) if backend.slices > 1 else None
    command = fingerprint(
        [job.target.name, settings.capacity, job.config_file.name, job.config_argument, job.arguments, shares]
    )
    record, resources = Record.load(backend), backend.resources()
    for resource in resources.values():
        if resource.attempt is None:
            raise UserError(f"{resource.id} has this workdir's name but is not ours: use another --workdir")
    live = _attempts(
        {index: each for index, each in resources.items() if each.phase in ("queued", "running")}
    )
    if live and record.command != command:
        raise UserError(f"another command is running in {job.workdir}: see --status, or end it with --stop")

    if live:
        log.info("Re-attaching. The job keeps the code and config that it was launched with.")
    elif record.reported or (record.command, record.digest) != (command, backend.digest()):
        record = Record(command, backend.digest())
    # What ended for good while nobody was attached is reported, not paid for again.
    record.attempts = {i: each for i, each in record.attempts.items() if _is_over(backend, each)} | live
    record.reported = False
    new = [index for index in range(backend.slices) if index not in record.attempts]
    if new and not _agreed(backend, new):
        log.info("Nothing was created.")
        return 1
    if new and _attempts(backend.resources()).items() - _attempts(resources).items():
        raise UserError(f"another command has just launched in {job.workdir}: repeat yours to attach to it")

    dead = {index: each for index, each in _attempts(resources).items() if index not in live}
    with cleanup.Interrupts() as interrupts:
        if dead and (not cleanup.delete(backend, dead, interrupts) or interrupts.count):
            return 1
    if new and not live:
        backend.ship(record.digest)
    log.info(
        "Ctrl-C saves and stops the job. If this terminal closes it goes on; the same command re-attaches."
    )
    code = Supervisor(backend, record).run(new)
    if code in (reports.FINISHED, reports.SOME_RUN_FAILED):
        log.info("The results are in %s.", job.workdir)
    return code


def _stop(backend: Backend) -> int:
    attempts = Record.load(backend).attempts | _attempts(backend.resources())
    with cleanup.Interrupts() as interrupts:
        if attempts and not cleanup.stop(backend, attempts, interrupts):
            return 1
    print(f"Nothing of {backend.job.workdir} is left on the cluster. Launch again to resume.")
    return 0


def _show_status(backend: Backend) -> int:
    resources = backend.resources()
    attempts = Record.load(backend).attempts | _attempts(resources)
    if not attempts:
        print(f"Nothing has been launched in {backend.job.workdir}.")
    for index, attempt in sorted(attempts.items()):
        folder = backend.fetch(attempt)
        state = resources[index].state if index in resources else "gone from the cluster"
        if codes := reports.exit_codes(folder):
            state += f", exit code {reports.outcome(codes, len(codes))}"
        print(f"slice {index} ({backend.name(index)}): {state}\n  logs: {backend.folder}/{attempt}")
        for line in reports.LogReader().new_lines(folder)[-10:]:
            print(f"  | {line}")
    return 0


def _attempts(resources: dict[int, Resource]) -> dict[int, str]:
    return {index: resource.attempt for index, resource in resources.items() if resource.attempt}


def _is_over(backend: Backend, attempt: str) -> bool:
    code = reports.outcome(reports.exit_codes(backend.fetch(attempt)), backend.workers)
    return code in (reports.FINISHED, reports.SOME_RUN_FAILED)


def _proposal(backend: Backend, new: list[int] | None = None) -> str:
    lines = [backend.summary()]
    for index, runs in enumerate(backend.job.shares(backend.slices)):
        note = "" if new is None or index in new else " (already launched)"
        lines.append(f"  slice {index}, {backend.name(index)}{note}: {', '.join(runs) or 'the whole job'}")
    return "\n".join(lines)


def _agreed(backend: Backend, new: list[int]) -> bool:
    print(_proposal(backend, new), flush=True)
    if backend.settings.yes:
        return True
    print("Start? [y/N] ", end="", flush=True)
    answer = sys.stdin.readline()
    if not answer:
        raise UserError("nobody is there to agree to the cost: add --yes")
    return answer.strip().lower() in ("y", "yes")
