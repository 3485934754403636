"""Every task, by name."""

import dataclasses
import difflib

from lmscale.errors import UserError
from lmscale.evaluation.settings import EvalSettings
from lmscale.evaluation.task import Task
from lmscale.evaluation.tasks import (
    closed_book,
    commonsense,
    completion,
    puzzles,
    reading,
    rules,
    superglue,
    writing,
)
from lmscale.evaluation.tasks.user import is_user_task, user_task

_MODULES = (completion, commonsense, closed_book, reading, superglue, writing, puzzles, rules)
TASKS: dict[str, Task] = {task.name: task for module in _MODULES for task in module.TASKS}
GROUPS: dict[str, list[Task]] = {
    "arc": commonsense.ARC,
    "anli": superglue.ANLI,
    "superglue": superglue.SUPERGLUE,
    "wmt14": writing.WMT14,
    "arithmetic": puzzles.ARITHMETIC,
    "scrambling": puzzles.SCRAMBLING,
    "rules": rules.TASKS,
}
_BY_NAME = {
    **{name: [task] for task in TASKS.values() for name in (task.harness_name or task.name, task.name)},
    "natural_questions": [closed_book.NATURAL_QUESTIONS],
    "web_questions": [closed_book.WEB_QUESTIONS],
    **GROUPS,
}


def resolve(settings: EvalSettings) -> list[Task]:
    """The tasks that the settings name, each once, in order."""
    names = dict.fromkeys(filter(None, map(str.strip, settings.tasks)))
    if settings.template is not None and not any(map(is_user_task, names)):
        raise UserError("eval.template applies to task files only, and eval.tasks names none.")
    found: dict[str, Task] = {}
    for name in names:
        for task in [_own(name, settings)] if is_user_task(name) else _built_in(name):
            if found.setdefault(task.name, task) is not task:
                raise UserError(f"eval.tasks: two files would both be reported as {task.name}. Rename one.")
    return list(found.values())


def _built_in(name: str) -> list[Task]:
    if name.lower() in _BY_NAME:
        return _BY_NAME[name.lower()]
    close = difflib.get_close_matches(name.lower(), _BY_NAME, n=3)
    hint = f"Did you mean {' or '.join(close)}?" if close else f"The tasks are {', '.join(TASKS)}."
    raise UserError(
        f"eval.tasks: there is no task {name!r}. {hint} A file of your own ends in .jsonl, .json, .csv, .tsv "
        "or .parquet."
    )


def _own(name: str, settings: EvalSettings) -> Task:
    """Never under a name that would pass its scores off as another task's."""
    task = user_task(name, settings)
    taken = task.name.lower() in {*_BY_NAME, "validation"}
    return dataclasses.replace(task, name=f"{task.name}_file") if taken else task
