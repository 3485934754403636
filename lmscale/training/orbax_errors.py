"""When Orbax fails, it prints hundreds of tracebacks beside the error that it raises. This keeps the one cause."""

import contextlib
import functools
import logging
import sys
import warnings
from collections.abc import Iterator
from typing import Any


def cause_of(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:200]


@contextlib.contextmanager
def orbax_silenced() -> Iterator[None]:
    def from_elsewhere(record: logging.LogRecord) -> bool:
        return "/orbax/" not in record.pathname

    _ignore_abandoned_work()
    logging.getLogger("absl").addFilter(from_elsewhere)
    try:
        yield
    finally:
        logging.getLogger("absl").removeFilter(from_elsewhere)


@functools.cache
def _ignore_abandoned_work() -> None:
    """After one read or write has failed, the others end at any later time, and find their event loop closed."""
    usual = sys.unraisablehook

    def hook(unraisable: Any) -> None:
        if str(unraisable.exc_value) != "Event loop is closed":
            usual(unraisable)

    sys.unraisablehook = hook
    warnings.filterwarnings("ignore", r"coroutine 'PyTreeHandler\.\w+' was never awaited")
