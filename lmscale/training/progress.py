"""A progress bar on a terminal; a line now and then in a log."""

import datetime
import logging
import math
import sys
import time

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, TextColumn
from rich.progress import Progress as Bars

from lmscale.training.logbook import Line

logger = logging.getLogger(__name__)
LOG_SECONDS = 30


class Progress:
    def __init__(self, name: str, steps: int, tokens: int, show: bool = True) -> None:
        self._name, self._steps, self._tokens, self._show = name, steps, tokens, show
        self._bars = Bars(
            TextColumn("{task.description}", markup=False),
            BarColumn(20),
            MofNCompleteColumn(),
            TextColumn("{task.fields[status]}"),
            console=Console(stderr=True),
            refresh_per_second=2,
            transient=True,
            redirect_stdout=False,
        )
        self._task = self._bars.add_task(name, total=steps, status="compiling")
        self._on_terminal = show and sys.stderr.isatty()
        self._logged_at = -float("inf")

    def __enter__(self) -> "Progress":
        if self._on_terminal:
            self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._on_terminal:
            self._bars.stop()

    def update(self, line: Line) -> None:
        parts = [f"loss {line['loss']:.3f}"]
        parts += [f"epoch {math.ceil(line['epochs'])}"] if (line["epochs"] or 0) > 1 else []
        if speed := line.get("tokens_per_second"):
            parts.append(f"{speed:,.0f} tokens/s")
            parts += [f"MFU {line['mfu']:.1%}"] if "mfu" in line else []
            parts.append(f"{datetime.timedelta(seconds=round((self._tokens - line['tokens']) / speed))} left")
        self._bars.update(self._task, completed=line["step"], status="  ".join(parts))
        if (
            self._show
            and not self._on_terminal
            and speed
            and time.monotonic() - self._logged_at > LOG_SECONDS
        ):
            logger.info("%s: step %d/%d  %s", self._name, line["step"], self._steps, "  ".join(parts))
            self._logged_at = time.monotonic()
