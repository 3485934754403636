"""Reading what the workers left in an attempt's folder: their logs and exit codes."""

import pathlib

FINISHED, USER_ERROR, SOME_RUN_FAILED, INTERRUPTED, TERMINATED = 0, 2, 3, 130, 143
CRASHED, HUNG = 1, 124


def exit_codes(folder: pathlib.Path) -> dict[str, int]:
    texts = {path.stem: path.read_text().strip() for path in sorted(folder.glob("*.exit"))}
    return {worker: int(text) for worker, text in texts.items() if text.isdigit()}


def outcome(codes: dict[str, int], workers: int) -> int:
    """One code for a slice. When one worker stops, the rest crash, so a crash explains the least."""
    seen = set(codes.values())
    if USER_ERROR in seen:
        return USER_ERROR
    if seen & {INTERRUPTED, TERMINATED} and HUNG not in seen:  # a hung job is ended with SIGTERM too
        return TERMINATED
    if len(codes) >= workers and seen <= {FINISHED, SOME_RUN_FAILED}:
        return max(seen)
    return CRASHED


class LogReader:
    """Follows one worker's log: the first, unless another has far more to say."""

    def __init__(self) -> None:
        self.worker: str | None = None
        self._offsets: dict[str, int] = {}

    def new_lines(self, folder: pathlib.Path) -> list[str]:
        sizes = {path.stem: path.stat().st_size for path in sorted(folder.glob("*.log"))}
        if not sizes:
            return []
        self.worker = self.worker or next(iter(sizes))
        longest = max(sizes, key=lambda worker: sizes[worker])
        if sizes[longest] > 2 * sizes[self.worker]:
            self.worker = longest
        return self.unread(folder, self.worker)

    def unread(self, folder: pathlib.Path, worker: str) -> list[str]:
        path = folder / f"{worker}.log"
        if not path.exists():
            return []
        with path.open("rb") as file:
            file.seek(self._offsets.setdefault(worker, 0))
            whole_lines = b"".join(file.read().rpartition(b"\n")[:2])
        self._offsets[worker] += len(whole_lines)
        return whole_lines.decode(errors="replace").splitlines()
