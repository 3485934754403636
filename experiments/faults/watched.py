"""An lmscale command that is sent SIGKILL at a chosen moment.

A thread tells the phase from the stacks, so nothing in lmscale is patched.
"""

import gc
import os
import pathlib
import signal
import sys
import threading
import time
import traceback
from typing import NamedTuple

from lmscale import cli

PACKAGE = cli.__file__.removesuffix("cli.py")
# A thread is in the first of these that its stack shows. Saving goes on beside the others.
PHASES = {
    "saving": ("saver.py:_start", "saver.py:_finish", "saver.py:_retire_old"),
    "tokenizing": ("data/build.py:build",),
    "reporting": ("report/build.py:build_report",),
    "evaluating": ("evaluation/suite.py:evaluate", "training_run.py:_validate", "course.py:score"),
    "training": ("training/loop.py:run",),
}


class Moment(NamedTuple):
    phase: str
    lines: int  # of metrics, that the workdir must hold first
    seconds: float  # of CPU time in the phase, from then on


def lines_in(workdir: pathlib.Path) -> int:
    return sum(path.read_bytes().count(b"\n") for path in workdir.glob("*/metrics.jsonl"))


def run(workdir: pathlib.Path, flags: list[str], moment: Moment | None) -> None:
    """For a process of its own. WORKDIR.log gets its output, and last where it was killed."""
    os.environ["LMSCALE_CACHE"] = f"{workdir}-cache"
    with open(f"{workdir}.log", "a") as log:
        os.dup2(log.fileno(), 1), os.dup2(log.fileno(), 2)
    if moment:
        threading.Thread(target=_watch, args=(workdir, *moment), daemon=True).start()
    sys.exit(cli.execute([*flags, f"--workdir={workdir}"]))


def _watch(workdir: pathlib.Path, phase: str, lines: int, seconds: float) -> None:
    before, reached = time.process_time(), False
    while True:
        time.sleep(0.01)
        gc.disable()  # In Python 3.11, a collection lets a thread drop the very frame that is being read.
        place, now = _places().get(phase), time.process_time()
        gc.enable()
        if place and (reached := reached or lines_in(workdir) >= lines):
            seconds -= now - before
            if seconds < 0:
                os.write(1, f"\n{place}\n".encode())
                os.kill(os.getpid(), signal.SIGKILL)
        before = now


def _places() -> dict[str, str]:
    """For each phase that some thread is in, the innermost function of lmscale that it is running."""
    places = {}
    for top in sys._current_frames().values():
        stack = [
            f"{code.co_filename.removeprefix(PACKAGE)}:{code.co_name}"
            for code in (frame.f_code for frame, _ in traceback.walk_stack(top))
            if code.co_filename.startswith(PACKAGE)
        ]
        text = " ".join(stack)
        if phase := next((name for name, marks in PHASES.items() if any(x in text for x in marks)), None):
            places[phase] = stack[0]
    return places
