"""A Python function that the user names, to score answers: FILE.py:NAME."""

import pathlib
import runpy
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lmscale import files
from lmscale.alignment import builtin
from lmscale.errors import UserError
from lmscale.parallel import hosts


@dataclass(frozen=True)
class ScoringFunction:
    name: str
    function: Callable[[list[str], list[str]], Any]
    fingerprint: str  # of its file

    def __call__(self, prompts: Sequence[str], answers: Sequence[str]) -> np.ndarray:
        """One host calls it, since it need not give the same numbers twice."""
        return np.array(hosts.from_primary(lambda: self._checked(list(prompts), list(answers))))

    def _checked(self, prompts: list[str], answers: list[str]) -> list[float]:
        try:
            returned = self.function(prompts, answers)
            scores = np.array([float(score) for score in returned])
        except Exception as error:  # The function is the user's own program.
            raise UserError(
                f"{self.name} must take a list of prompts and one of answers, and return a number for each. "
                f"It gave {_described(error, self.name)}"
            ) from error
        if len(scores) != len(prompts):
            raise UserError(f"{self.name} returned {len(scores)} numbers for {len(prompts)} answers.")
        if not np.isfinite(scores).all():
            worst = int(np.isfinite(scores).argmin())
            raise UserError(f"{self.name} returned {scores[worst]} for the answer {answers[worst][:200]!r}.")
        return scores.tolist()


def names_function(name: str) -> bool:
    return name == "builtin" or file_of(name).endswith(".py")


def file_of(name: str) -> str:
    return name.rpartition(":")[0] if ".py:" in name else name


def find_function(name: str) -> ScoringFunction:
    """Runs its file. `builtin` is the toy task's true score."""
    if name == "builtin":
        return ScoringFunction(name, builtin.task_score, name)
    path = pathlib.Path(file_of(name)).expanduser()
    if ".py:" not in name or not path.is_file():
        raise UserError(f"{name} is no function in a file that exists. Write FILE.py:NAME.")
    wanted = name.rpartition(":")[2]
    try:
        function = runpy.run_path(str(path)).get(wanted)
    except Exception as error:  # The file is the user's own program.
        raise UserError(f"Cannot run {path}: {_described(error, name)}") from error
    if not callable(function):
        raise UserError(f"{path} has no function {wanted}.")
    return ScoringFunction(name, function, files.fingerprint([path.read_bytes().hex(), wanted]))


def _described(error: Exception, name: str) -> str:
    path = str(pathlib.Path(file_of(name)).expanduser())
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == path]
    return f"{type(error).__name__}{f' at line {lines[-1]}' if lines else ''}: {error}"
