"""A command in a process of its own, which gets a real signal at an exact place. So a few steps are enough."""

import gc
import os
import signal
import subprocess
import sys
import time
import types

HURRY = 0  # instead of a signal: from here on, the watchdog's hour passes in a few seconds


def start(words, place="", number=HURRY, devices=8):
    """`place` is what `hosts.doing` is told, or "saving" for the middle of a checkpoint."""
    environment = os.environ | {
        "XLA_FLAGS": os.environ["XLA_FLAGS"].replace("count=8", f"count={devices}"),
        "JAX_COMPILATION_CACHE_DIR": os.path.join(os.environ["LMSCALE_CACHE"], "compiled"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    return subprocess.Popen(
        [sys.executable, "-m", "tests.interrupted", place, str(int(number)), *words],
        cwd=os.path.dirname(os.path.dirname(__file__)),
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def main(place, number):
    gc.disable()
    from lmscale import cli, runtime
    from lmscale.parallel import hosts
    from lmscale.report import build
    from lmscale.training.saver import Saver

    def doing(what, usual=hosts.doing, **options):
        usual(what, **options)
        if what == place and number == HURRY:
            since = time.monotonic()
            hosts.time = types.SimpleNamespace(
                sleep=time.sleep, monotonic=lambda: since + 1000 * (time.monotonic() - since)
            )
        elif what == place:
            signal.raise_signal(number)

    hosts.doing = doing
    if place == "saving":
        Saver._finish = lambda *_: doing(place)
    # It must compute as the tests' own process does, and nobody looks at its plots.
    runtime.restart_with_allocator = runtime.tune_process = build.write_report = lambda *_: None
    cli.main()


if __name__ == "__main__":
    main(sys.argv.pop(1), int(sys.argv.pop(1)))
