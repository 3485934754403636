"""Every built-in task, by name."""

import difflib

from lmscale.errors import UserError
from lmscale.evaluation.settings import EvalSettings
from lmscale.evaluation.task import Task
from lmscale.evaluation.tasks import rules

TASKS = {task.name: task for module in (rules,) for task in module.TASKS}
GROUPS = {"rules": [task.name for task in rules.TASKS]}


def resolve(settings: EvalSettings) -> list[Task]:
    """The tasks that the settings name, each once, in order."""
    names = dict.fromkeys(member for name in settings.tasks for member in GROUPS.get(name, [name]))
    for name in names:
        if name not in TASKS:
            close = difflib.get_close_matches(name.lower(), [*TASKS, *GROUPS], n=3)
            raise UserError(f"eval.tasks: there is no task {name!r}. Did you mean {' or '.join(close)}?")
    return [TASKS[name] for name in names]
