"""Flags to config to job. A user's error becomes one line on standard error."""

import logging
import os
import pathlib
import shlex
import signal
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from typing import NoReturn

from etils import epath

from lmscale import flags, runtime
from lmscale.errors import Stopped, UserError
from lmscale.jobs.configuring.config_file import ConfigFile, job_module, load_config, packaged_names
from lmscale.jobs.configuring.fields import fields_of
from lmscale.jobs.configuring.request import Request

logger = logging.getLogger("lmscale")


def main() -> NoReturn:
    """The process's entry point. From other code, call `execute`."""
    runtime.restart_with_allocator()
    runtime.tune_process()
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    logger.addHandler(_StandardError())
    logger.setLevel(logging.INFO)
    logger.propagate = False
    logging.getLogger("httpx2").setLevel(logging.WARNING)
    code = execute(sys.argv[1:])
    sys.stdout.flush()
    sys.exit(code)


def execute(arguments: Sequence[str]) -> int:
    """Runs one command and returns its exit code."""
    try:
        return _dispatch(flags.parse(arguments), shlex.join([*_program(), *arguments])) or 0
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (UserError, OSError) as error:
        if "--debug" in arguments:
            raise
        print("error:", " ".join(str(error).splitlines()), file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1
    except Stopped as stop:
        logger.info("Stopped. Repeat the command to resume.")
        return 128 + stop.signal
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _dispatch(given: flags.Flags, command: str) -> int | None:
    main = given.main
    if main.help:
        print(flags.help_text(packaged_names()), end="")
        return 0
    if main.report + main.plan + bool(main.launch) > 1:
        raise UserError("Give only one of --report, --plan and --launch.")
    if main.target and not (main.plan or main.launch):
        raise UserError("--target needs --plan or --launch.")
    if (main.workdir or "").startswith("gs://") and not (main.plan or main.launch or find_spec("gcsfs")):
        raise UserError("A gs:// workdir needs the gcs extra: pip install '.[gcs]' in lmscale's checkout.")
    if main.workdir and os.path.isfile(os.path.expanduser(main.workdir)):
        raise UserError(f"--workdir={main.workdir} is a file. Give a folder.")
    if main.config is None:
        if main.report and main.workdir:
            return job_module("report").rebuild(_folder(main.workdir), given.overrides)
        raise UserError("Give a config, such as --config=configs/quickstart.py. --help lists them.")
    config = load_config(main.config)
    request = _request(given, config, command)
    if main.settings:
        print(flags.listing(fields_of(job_module(config.job).Settings), "--config."), end="")
        return 0
    if main.report:
        workdir = job_module("evaluate").workdir_of(request) if config.job == "evaluate" else request.workdir
        return job_module("report").rebuild(workdir, given.overrides)
    module = job_module(config.job)
    if main.plan and hasattr(module, "show_plan"):  # a chain of sweeps
        return module.show_plan(request, main.target)
    training, sweep = getattr(module, "JOB", None), request
    for flag in (flag for flag in ("plan", "launch", "only", "profile") if getattr(main, flag)):
        if hasattr(module, "sole_sweep"):  # a chain that may have just one stage
            training, sweep = module.sole_sweep(request, flag)
        elif not training:
            hint = " Give one stage's config, such as sft.py." * (config.job == "rlhf")
            raise UserError(
                f"--{flag} is for a job that trains one sweep, which {config.path.name} is not.{hint}"
            )
    if main.plan:
        return job_module("plan").show(training, sweep, main.target)
    if main.launch:
        return job_module("launch").start(
            training, sweep, config, main.launch, main.target, given.launch, given.cluster
        )
    if given.cluster.declared:
        from lmscale.parallel import hosts

        with hosts.joined(given.cluster):
            if config.job not in ("generate", "export", "fit"):
                hosts.require_shared(request.workdir)
            return job_module(config.job).run(request)
    return job_module(config.job).run(request)


def _request(given: flags.Flags, config: ConfigFile, command: str) -> Request:
    main = given.main
    request = Request(
        config.values, epath.Path(), given.overrides, command, not main.workdir, main.only, main.profile
    )
    name = f"{config.name}-trial" if request.is_trial else config.name
    return request.in_folder(_folder(main.workdir or f"experiments/runs/{name}"))


def _folder(text: str) -> epath.Path:
    return epath.Path(os.path.expanduser(text))


def _program() -> list[str]:
    name = pathlib.Path(sys.argv[0]).name
    return ["python", sys.argv[0]] if name == "run.py" else ["lmscale"]


class _StandardError(logging.Handler):
    """Looks the stream up each time, since a progress bar puts its own in place to keep lines above it."""

    def emit(self, record: logging.LogRecord) -> None:
        print(
            ("warning: " if record.levelno == logging.WARNING else "") + self.format(record), file=sys.stderr
        )
