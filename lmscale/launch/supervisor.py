"""Watching the slices until each has ended: logs, and a new slice after pre-emption or a crash."""

import dataclasses
import json
import logging
import math
import pathlib
import time
import uuid

from lmscale.launch import cleanup, reports
from lmscale.launch.backend import Backend, Resource, ToolError

log = logging.getLogger(__name__)

# How long each of these may last before we act on it.
MISSING_SECONDS: float = 60  # not listed, and no exit code: listings and network file systems lag
STRAGGLER_SECONDS: float = 600  # some workers have ended and others have not
MUTE_SECONDS: float = 900  # running, but no log has arrived
OFFLINE_SECONDS: float = 3600  # the cluster cannot be reached
CREATE_SECONDS: float = 600  # a replacement is refused, as when the old slice's quota is not yet free

_RECORD = "launch.json"


@dataclasses.dataclass
class Record:
    """What a later command needs to pick up this launch. It is kept beside the attempts' folders."""

    command: str = ""  # a fingerprint
    digest: str = ""  # of the shipped files
    attempts: dict[int, str] = dataclasses.field(default_factory=dict)
    reported: bool = False  # the user has been told how it ended

    @classmethod
    def load(cls, backend: Backend) -> "Record":
        record = cls(**json.loads(backend.read(_RECORD) or "{}"))
        record.attempts = {int(index): attempt for index, attempt in record.attempts.items()}
        return record

    def save(self, backend: Backend) -> None:
        backend.write(_RECORD, json.dumps(dataclasses.asdict(self)))


@dataclasses.dataclass
class _Watch:
    """What we have seen of one attempt."""

    attempt: str
    state: str = ""
    logs: reports.LogReader = dataclasses.field(default_factory=reports.LogReader)
    since: dict[str, float] = dataclasses.field(default_factory=dict)

    def lasted(self, condition: str, holds: bool, seconds: float) -> bool:
        if not holds:
            self.since.pop(condition, None)
        return holds and time.monotonic() - self.since.setdefault(condition, time.monotonic()) >= seconds


class Supervisor:
    def __init__(self, backend: Backend, record: Record) -> None:
        self._backend = backend
        self._record = record
        self._interrupts = cleanup.Interrupts()
        self._watches: dict[int, _Watch] = {}  # the slices that have not ended
        self._codes: dict[int, int] = {}  # the slices that have
        self._restarts: list[tuple[int, int]] = []  # (slice, the code that it ended with)

    def run(self, new: list[int]) -> int:
        """Creates the `new` slices, follows them and the record's others, and returns the exit code."""
        with self._interrupts:
            try:
                for index in new:
                    if not self._interrupts.count:
                        self._backend.create(index, self._new_attempt(index), self._record.digest)
                self._watches = {index: _Watch(attempt) for index, attempt in self._record.attempts.items()}
                if not self._interrupts.count and not self._follow():
                    log.error(
                        "The cluster is out of reach. The job goes on: repeat the command to re-attach."
                    )
                    cleanup.report_left(self._backend, self._watches)
                    self._watches = {}
                    return reports.CRASHED
            finally:
                attempts = {index: watch.attempt for index, watch in self._watches.items()}
                if attempts and cleanup.stop(self._backend, attempts, self._interrupts):
                    log.info("What this command created is gone. Repeat it to resume.")
        if self._interrupts.count:
            return self._interrupts.exit_code
        self._record.reported = True
        self._record.save(self._backend)
        return next((code for _, code in sorted(self._codes.items()) if code), reports.FINISHED)

    def _new_attempt(self, index: int) -> str:
        """Comes before the request, since one that seems to fail may have got through."""
        attempt = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-slice{index}-{uuid.uuid4().hex[:6]}"
        # A bucket has no empty folders, and gcloud cannot copy one that is missing.
        self._backend.write(f"{attempt}/name", self._backend.name(index))
        self._record.attempts[index] = attempt
        self._record.save(self._backend)
        self._watches[index] = _Watch(attempt)
        return attempt

    def _follow(self) -> bool:
        """Returns False on losing touch, which is no reason to end a job that looks after itself."""
        offline_since = math.inf
        for _ in self._interrupts.polls(math.inf):
            try:
                resources = self._backend.resources()
                for index in list(self._watches):
                    if not self._interrupts.count:
                        self._check(index, resources.get(index))
                offline_since = math.inf
            except ToolError as error:
                if offline_since == math.inf:
                    offline_since = time.monotonic()
                    log.warning("Lost touch with the cluster; trying again: %s", error)
                if time.monotonic() - offline_since > OFFLINE_SECONDS:
                    return False
            if not self._watches:
                break
        return True

    def _check(self, index: int, resource: Resource | None) -> None:
        if resource and resource.attempt is None:
            log.error("%s lacks this launcher's mark, so it is left alone.", resource.id)
            cleanup.report_left(self._backend, [index])
            return self._end(index, reports.CRASHED)
        if resource and resource.attempt and resource.attempt != self._watches[index].attempt:
            self._watches[index] = _Watch(resource.attempt)  # a second terminal has re-created it
            self._record.attempts[index] = resource.attempt
        watch = self._watches[index]
        if resource and resource.state != watch.state:
            watch.state = resource.state
            log.info("slice %d: %s", index, resource.state)
        folder = self._backend.fetch(watch.attempt)
        for line in watch.logs.new_lines(folder):
            log.info("slice %d | %s", index, line)
        if self._has_ended(watch, resource, folder):
            self._conclude(index, watch, folder)

    def _has_ended(self, watch: _Watch, resource: Resource | None, folder: pathlib.Path) -> bool:
        ended = len(reports.exit_codes(folder))
        missing = watch.lasted("missing", resource is None, MISSING_SECONDS)
        if resource is None:
            return missing or ended > 0 or (folder / "stop").exists()
        if self._backend.restarts_itself:
            return False
        return (
            resource.phase not in ("queued", "running")
            or ended >= self._backend.workers
            or watch.lasted("stragglers", ended > 0, STRAGGLER_SECONDS)
            or watch.lasted("mute", resource.phase == "running" and not watch.logs.worker, MUTE_SECONDS)
        )

    def _conclude(self, index: int, watch: _Watch, folder: pathlib.Path) -> None:
        codes = reports.exit_codes(folder)
        resource = self._backend.resources().get(index)  # afresh, to learn why the workers were stopped
        phase = resource.phase if resource else "deleting"
        code = reports.outcome(codes, self._backend.workers)
        if code == reports.CRASHED and (phase == "preempted" or (folder / "stop").exists()):
            code = reports.TERMINATED
        resume = code in (reports.CRASHED, reports.TERMINATED) and not (folder / "stop").exists()
        for worker in [worker for worker in codes if codes[worker]][:1]:
            for line in watch.logs.unread(folder, worker)[-30:]:
                log.info("slice %d, %s | %s", index, worker, line)

        if resume and phase == "deleting" and (code == reports.TERMINATED or not codes):
            log.error("slice %d was stopped or removed, not by this command.", index)
            resume = False
        if code == reports.CRASHED and phase in ("running", "deleting") and not watch.logs.worker:
            log.error("slice %d sent no log. Can its machines write to %s?", index, self._backend.folder)
            resume = False
        if not cleanup.delete(self._backend, {index: watch.attempt}, self._interrupts):
            return None if self._interrupts.count else self._end(index, code or reports.CRASHED)
        if not (resume and self._may_restart(index, code) and self._restart(index)):
            self._end(index, code)

    def _may_restart(self, index: int, code: int) -> bool:
        if self._backend.restarts_itself or self._interrupts.count:
            return False
        settings = self._backend.settings
        what, flag = ("failed", "max_crashes")
        if code == reports.TERMINATED:
            what, flag = ("was pre-empted", "max_preemptions")
        self._restarts.append((index, code))
        count, budget = self._restarts.count((index, code)), getattr(settings, flag)
        if count > budget:
            log.error("slice %d %s, and --%s=%d is used up.", index, what, flag, budget)
        else:
            log.warning("slice %d %s: resuming on a new one (%d of %d).", index, what, count, budget)
        return count <= budget

    def _restart(self, index: int) -> bool:
        ended, attempt = self._watches[index].attempt, ""
        for _ in self._interrupts.polls(CREATE_SECONDS):
            try:
                attempt = attempt or self._new_attempt(index)
                if any(self._backend.read(f"{each}/stop") for each in (ended, attempt)):
                    break  # --stop came while there was no slice for it to find
                if index not in self._backend.resources():
                    self._backend.create(index, attempt, self._record.digest)
                return True
            except ToolError as error:
                log.warning("slice %d could not be created: %s", index, error)
        cleanup.delete(self._backend, {index: self._watches[index].attempt}, self._interrupts)
        return False

    def _end(self, index: int, code: int) -> None:
        logs = f"{self._backend.folder}/{self._watches.pop(index).attempt}"
        self._codes[index] = code
        if code == reports.FINISHED:
            log.info("slice %d has finished.", index)
        else:
            log.error("slice %d ended with code %d (logs: %s). The same command resumes.", index, code, logs)
