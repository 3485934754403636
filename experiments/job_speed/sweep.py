"""What each run of a sweep compiles, and the memory that it leaves: python -m experiments.job_speed.sweep FLAGS"""

import collections
import logging
import os
import pathlib
import sys
import tempfile

from lmscale import cli, runtime


class Watcher(logging.Handler):
    """The cache of compiled programs starts empty, so a hit is a program that was asked for twice."""

    def __init__(self) -> None:
        super().__init__()
        self.new: list[str] = []
        self.repeated: list[str] = []
        self.hit = False

    def on_event(self, event: str, **_: object) -> None:
        self.hit |= event.endswith("/cache_hits")

    def on_duration(self, event: str, seconds: float, fun_name: str = "", **_: object) -> None:
        if event.endswith("/backend_compile_duration"):
            (self.repeated if self.hit else self.new).append(fun_name)
            self.hit = False

    def emit(self, record: logging.LogRecord) -> None:
        if "finished in" in record.getMessage():
            pages = int(pathlib.Path("/proc/self/statm").read_text().split()[1])
            resident = f"{pages * os.sysconf('SC_PAGE_SIZE') / 2**20:.0f} MiB"
            new, repeated = (dict(collections.Counter(names)) for names in (self.new, self.repeated))
            print(record.getMessage().split(":")[0], resident, f"new {new}", f"again {repeated}", sep="  ")
            self.new, self.repeated = [], []


def main() -> None:
    runtime.restart_with_allocator()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = f"{scratch}/compiled"
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
        runtime.tune_process()
        import jax

        watcher = Watcher()
        jax.monitoring.register_event_listener(watcher.on_event)
        jax.monitoring.register_event_duration_secs_listener(watcher.on_duration)
        cli.logger.addHandler(watcher)
        cli.logger.setLevel(logging.INFO)
        cli.logger.propagate = False
        sys.exit(cli.execute([*sys.argv[1:], f"--workdir={scratch}/sweep"]))


if __name__ == "__main__":
    main()
