"""Ctrl-C and SIGTERM, turned into a request to stop at a point where the state can be saved."""

import contextlib
import signal
import threading
from collections.abc import Iterator

import jax
from jax.sharding import Mesh

from lmscale.errors import Stopped
from lmscale.parallel import hosts


class Signals:
    """A lone process stops at once, except where it has said to wait. Many hosts stop only by agreement."""

    def __init__(self) -> None:
        self.received = 0
        self._waiting = False

    @contextlib.contextmanager
    def installed(self) -> Iterator["Signals"]:
        numbers = (
            (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        )
        previous = {number: signal.signal(number, self._handle) for number in numbers}
        try:
            yield self
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    @contextlib.contextmanager
    def waiting(self, waiting: bool = True) -> Iterator[None]:
        before, self._waiting = self._waiting, waiting
        try:
            yield
        finally:
            self._waiting = before

    def check(self, mesh: Mesh) -> None:
        """Stops if any host was asked to. All hosts must call it at the same point."""
        if number := int(hosts.highest(self.received, mesh)):
            raise Stopped(number)

    def _handle(self, number: int, _: object) -> None:
        # Wrappers such as make and timeout pass a signal on, so a second one is no reason to drop the save.
        first, self.received = not self.received, self.received or number
        if first and not self._waiting and jax.process_count() == 1:
            raise Stopped(number)
