"""metrics.jsonl and its copy for TensorBoard."""

import functools
import json
import math
import struct
import sys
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
        self._write, self._remote, self._written_at = write, files.is_remote(folder), 0.0
        self._metrics = _Growing(folder / "metrics.jsonl")
        self._events = _Growing(folder / f"tensorboard/events.out.tfevents.{int(time.time())}.lmscale")
        if write:
            for stale in folder.glob("tensorboard/events.*"):
                stale.unlink()
            self._metrics.pieces += map(_text, self.lines)
            self._events.pieces += [_event(file_version="brain.Event:2"), *map(_chart, self.lines)]
            self._write_out()

    def add(self, line: Line) -> None:
        """A second line for the latest step is merged into it."""
        line = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in line.items()}
        merged = bool(self.lines) and self.lines[-1]["step"] == line["step"]
        self.lines.append(self.lines.pop() | line if merged else line)
        if self._write:
            if merged:
                self._metrics.drop_last()
            self._metrics.pieces.append(_text(self.lines[-1]))
            self._events.pieces.append(_chart(line))
            if not self._remote or time.monotonic() - self._written_at > REMOTE_SECONDS:
                self._write_out()

    def flush(self) -> None:
        """Call it before a checkpoint, which must not outlast the lines that lead up to it."""
        if self._write:
            self._write_out()
            files.sync(self._metrics.path)

    close = flush

    def _write_out(self) -> None:
        self._metrics.write()
        self._events.write()
        self._written_at = time.monotonic()


class _Growing:
    """A file that is appended to where that is possible, and otherwise replaced."""

    def __init__(self, path: epath.Path) -> None:
        self.path = path
        self.pieces: list[bytes] = []
        self._written: int | None = None  # how many pieces the file is known to consist of

    def drop_last(self) -> None:
        self.pieces.pop()
        self._written = None

    def write(self) -> None:
        if self._written == len(self.pieces):
            return
        written, self._written = self._written, None  # A write that fails may leave half a piece.
        if written is None or files.is_remote(self.path):
            files.write_atomically(self.path, b"".join(self.pieces))
        else:
            with files.naming(self.path), open(self.path, "ab") as file:
                file.writelines(self.pieces[written:])
        self._written = len(self.pieces)


def _text(line: Line) -> bytes:
    return json.dumps(line).encode() + b"\n"


def _chart(line: Line) -> bytes:
    scores = {f"{s['task']}/{s['shots'] or 0}-shot/{s['metric']}": s["value"] for s in line.get("scores", ())}
    values = [
        {"tag": name, "simple_value": float(value)}
        for name, value in (line | scores).items()
        if name != "step" and isinstance(value, int | float)
    ]
    return _event(step=line["step"], summary={"value": values})


def _event(**fields: Any) -> bytes:
    """One record. tensorboardX's own writer is a thread, and once a write fails its queue blocks for ever."""
    library = _tensorboardx()
    data = library.proto.event_pb2.Event(wall_time=time.time(), **fields).SerializeToString()
    parts = (struct.pack("<Q", len(data)), data)
    return b"".join(part + struct.pack("<I", library.record_writer.masked_crc32c(part)) for part in parts)


@functools.cache
def _tensorboardx() -> Any:
    """It imports PyTorch wherever that is installed, for a type hint: three seconds and 200 MB."""
    if hide := "torch" not in sys.modules:
        sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        import tensorboardX
    finally:
        if hide:
            del sys.modules["torch"]
    return tensorboardX
