"""When Orbax fails, it prints hundreds of tracebacks beside the error that it raises. This keeps the one cause."""

import functools
import logging
import sys
import warnings
from typing import Any


def cause_of(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:200]


@functools.cache
def silence_orbax() -> None:
    """For good, since after one read or write has failed, the others end at any later time."""
    usual = sys.unraisablehook

    def hook(unraisable: Any) -> None:
        if str(unraisable.exc_value) != "Event loop is closed":
            usual(unraisable)

    sys.unraisablehook = hook
    logging.getLogger("absl").addFilter(lambda record: "/orbax/" not in record.pathname)
    warnings.filterwarnings("ignore", r"coroutine 'PyTreeHandler\.\w+' was never awaited")
