"""Finding and running a config file."""

import difflib
import importlib
import inspect
import pathlib
import runpy
import traceback
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from lmscale.errors import UserError

_PACKAGE = pathlib.Path(__file__).resolve().parents[2]
# A wheel holds the configs inside the package; a checkout has them beside it.
PACKAGED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
# Each job's module, under lmscale.jobs.
JOBS = {
    "pretrain": "pretrain",
    "evaluate": "evaluate.job",
    "generate": "generate",
    "export": "export",
    "fit": "fit",
    "finetune": "finetune.job",
    "distill": "distill.job",
    "translate": "translate",
    "word_vectors": "word_vectors",
    "kagnet": "kagnet.job",
    "lineage": "lineage",
    **{stage: f"alignment.{stage}" for stage in ("sft", "reward", "ppo", "dpo", "rlhf")},
}
# Those that only a stored run names.
_STAGES = {"distill_general": "distill.general", "distill_task": "distill.task"}


@dataclass(frozen=True)
class ConfigFile:
    path: pathlib.Path
    argument: str | None  # the text after the colon
    job: str
    name: str  # of the default workdir
    values: dict[str, Any]


def job_module(name: str) -> ModuleType:
    """Imported late, so that --help and mistakes in flags need not wait for JAX."""
    return importlib.import_module(f"lmscale.jobs.{(JOBS | _STAGES).get(name, name)}")


def packaged_names() -> list[str]:
    return sorted(path.stem for path in PACKAGED.glob("[a-z]*.py"))


def load_config(text: str) -> ConfigFile:
    """`text` is FILE or FILE:ARGUMENT."""
    name, colon, argument = text.partition(":")
    path = _find(name)
    try:
        get_config = runpy.run_path(str(path)).get("get_config")
        if not callable(get_config):
            raise UserError(f"{path} is not a config: it has no get_config function.")
        if colon and not inspect.signature(get_config).parameters:
            raise UserError(f"{path} takes nothing after a colon, but got {argument!r}.")
        config = get_config(argument) if colon else get_config()
        values = config.to_dict() if hasattr(config, "to_dict") else dict(config)
    except UserError:
        raise
    except Exception as error:  # The file is the user's own program.
        lines = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)
        ]
        place = f"{path}, line {lines[-1]}" if lines else path
        raise UserError(f"{place}: {type(error).__name__}: {error}") from error
    job = values.pop("job", "pretrain")
    if job not in JOBS:
        raise UserError(f"{path} asks for the job {job!r}; there are {', '.join(JOBS)}.")
    return ConfigFile(path, argument if colon else None, job, values.pop("name", path.stem), values)


def _find(name: str) -> pathlib.Path:
    path = pathlib.Path(name).expanduser()
    if path.is_file():
        return path
    if str(path.parent) in (".", "configs") and path.name.removesuffix(".py") in packaged_names():
        return PACKAGED / f"{path.stem}.py"
    close = difflib.get_close_matches(path.stem, packaged_names(), n=1)
    hint = (
        f"Did you mean {close[0]}.py?" if close else f"The packaged ones are {', '.join(packaged_names())}."
    )
    raise UserError(f"There is no config file {name}. {hint}")
