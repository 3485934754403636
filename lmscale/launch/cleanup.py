"""Giving resources back, or saying exactly what is left."""

import collections
import contextlib
import logging
import signal
import time
from collections.abc import Collection, Iterator

from lmscale.launch import reports
from lmscale.launch.backend import Backend, Resource, ToolError

log = logging.getLogger(__name__)

POLL_SECONDS: float = 10
SAVE_SECONDS: float = 300
DELETE_SECONDS: float = 1200  # Google refuses to delete a slice while it is being provisioned


class Interrupts:
    """Counts Ctrl-C and SIGTERM rather than raising, so that neither can land between two steps."""

    def __init__(self) -> None:
        self.count = 0
        self.exit_code = 0

    def __enter__(self) -> "Interrupts":
        self._handlers = {each: signal.signal(each, self._note) for each in (signal.SIGINT, signal.SIGTERM)}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def _note(self, number: int, _: object) -> None:
        self.count += 1
        self.exit_code = 128 + number

    def polls(self, seconds: float) -> Iterator[None]:
        """Yields now, and then every so often until `seconds` have passed or a new interrupt comes."""
        count, end = self.count, time.monotonic() + seconds
        while True:
            yield
            wake = time.monotonic() + POLL_SECONDS
            while self.count == count and time.monotonic() < wake:
                time.sleep(min(0.1, POLL_SECONDS))
            if self.count != count or time.monotonic() > end:
                return


def stop(backend: Backend, attempts: dict[int, str], interrupts: Interrupts) -> bool:
    """Lets the jobs save, then deletes. A slice that has the request deletes itself even if we cannot."""
    unasked = dict(attempts)
    try:
        for poll, _ in enumerate(interrupts.polls(SAVE_SECONDS)):
            with contextlib.suppress(ToolError):  # one failed request is no reason to cut a save short
                resources = _existing(backend, attempts.values())
                for index, attempt in list(unasked.items()):
                    backend.request_stop(attempt, resources.get(index))
                    del unasked[index]
                if not any(_saving(backend, each) for each in resources.values()):
                    break
            if not poll:
                log.info("Stopping: the runs save first. Ctrl-C deletes without waiting.")
    finally:
        gone = delete(backend, attempts, interrupts)
    return gone


def delete(backend: Backend, attempts: dict[int, str], interrupts: Interrupts) -> bool:
    """Deletes what carries these attempts' marks, and waits until the cluster lists it no more."""
    left, problems = set(attempts), collections.Counter[str]()

    def note(error: ToolError) -> None:
        problems[str(error)] += 1
        if problems[str(error)] == 2:  # one refusal is usual: the slice has just begun to delete itself
            log.warning("Cannot delete yet; trying again (Ctrl-C gives up): %s", error)

    for _ in interrupts.polls(DELETE_SECONDS):
        try:
            resources = _existing(backend, attempts.values())
        except ToolError as error:
            note(error)
            continue
        left = set(resources)
        if not left:
            return True
        for resource in resources.values():
            try:
                if not resource.winding_down:
                    backend.run(backend.delete_command(resource.id))
            except ToolError as error:
                note(error)
    report_left(backend, left)
    return False


def report_left(backend: Backend, indices: Collection[int]) -> None:
    commands = "".join(f"\n  {backend.removal_advice(index)}" for index in sorted(indices))
    log.error("These may still exist and be charged for. Remove them with --stop, or with:%s", commands)


def _existing(backend: Backend, attempts: Collection[str]) -> dict[int, Resource]:
    return {index: each for index, each in backend.resources().items() if each.attempt in attempts}


def _saving(backend: Backend, resource: Resource) -> bool:
    if resource.phase != "running" or resource.attempt is None:
        return False
    if backend.restarts_itself:
        return True  # such a job leaves the queue by itself once it has saved
    folder = backend.fetch(resource.attempt)
    return any(folder.glob("*.log")) and len(reports.exit_codes(folder)) < backend.workers
