"""metrics.jsonl and its copy for TensorBoard."""

import json
import math
import time
from collections.abc import Iterable
from typing import Any

from etils import epath

from lmscale import files

Line = dict[str, Any]
# A bucket cannot be appended to, so there the whole file is written again, this often.
REMOTE_SECONDS = 30


class Logbook:
    """Holds each step once. Every host has the lines; one writes them."""

    def __init__(self, folder: epath.Path, lines: Iterable[Line], write: bool) -> None:
        """`lines` are those up to the checkpoint that training starts from. Any later ones are dropped."""
        self.lines = list(lines)
        self._path, self._write = folder / "metrics.jsonl", write
        self._remote = files.is_remote(folder)
        self._written, self._written_at = -1, 0.0
        if write:
            from tensorboardX import SummaryWriter

            for stale in folder.glob("tensorboard/events.*"):
                stale.unlink()
            self._board = SummaryWriter(
                str(folder / "tensorboard"), max_queue=1000, flush_secs=REMOTE_SECONDS
            )
            for line in self.lines:
                self._chart(line)
            self.flush()

    def add(self, line: Line) -> None:
        """A second line for the latest step is merged into it."""
        line = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in line.items()}
        if self.lines and self.lines[-1]["step"] == line["step"]:
            self.lines[-1] |= line
            self._written = -1
        else:
            self.lines.append(line)
        if self._write:
            self._chart(line)
            if not self._remote or time.monotonic() - self._written_at > REMOTE_SECONDS:
                self.flush()

    def flush(self) -> None:
        if not self._write or self._written == len(self.lines):
            return
        if self._remote or self._written < 0:
            files.write_atomically(self._path, _text(self.lines))
        else:
            with self._path.open("a") as file:
                file.write(_text(self.lines[self._written :]))
        self._written, self._written_at = len(self.lines), time.monotonic()

    def close(self) -> None:
        if self._write:
            self._board.close()
            self.flush()

    def _chart(self, line: Line) -> None:
        scores = {
            f"{s['task']}/{s['shots'] or 0}-shot/{s['metric']}": s["value"] for s in line.get("scores", ())
        }
        for name, value in (line | scores).items():
            if name != "step" and isinstance(value, int | float):
                self._board.add_scalar(name, float(value), line["step"])


def _text(lines: list[Line]) -> str:
    return "".join(json.dumps(line) + "\n" for line in lines)
