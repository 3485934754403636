"""A launcher that polls quickly. It takes lmscale's own flags, or a file of `launch`'s arguments."""

import logging
import os
import pathlib
import pickle
import signal
import sys

from lmscale.errors import UserError
from lmscale.launch import cleanup, launcher, supervisor, tpu

if sys.argv[1].startswith("--"):
    from lmscale import cli

    cleanup.POLL_SECONDS = tpu.WORKER_POLL_SECONDS = 3
    cli.main()

kind, job, settings, timings = pickle.loads(pathlib.Path(sys.argv[1]).read_bytes())
cleanup.POLL_SECONDS = tpu.WORKER_POLL_SECONDS = 0.3
for name, seconds in timings.items():
    setattr(next(module for module in (cleanup, supervisor, tpu) if hasattr(module, name)), name, seconds)
sys.executable = f"{os.environ['STANDINS']}/job"
signal.signal(signal.SIGHUP, signal.SIG_DFL)  # as in a terminal, even if the tests run under nohup
logging.basicConfig(level=logging.INFO, format="%(message)s")
try:
    sys.exit(launcher.launch(kind, job, settings))
except UserError as error:
    print(f"error: {error}")
    sys.exit(2)
