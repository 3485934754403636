"""Finding a task's splits and reading their items."""

import dataclasses
import functools
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from etils import epath

from lmscale import files
from lmscale.data.answers import check_classes
from lmscale.data.order import shuffled
from lmscale.errors import UserError
from lmscale.evaluation.task import Rows
from lmscale.evaluation.tasks.sources import Local
from lmscale.finetuning.records import Found, Item, Split
from lmscale.finetuning.settings import TaskSettings
from lmscale.finetuning.shapes.classes import Classes
from lmscale.finetuning.shapes.span import Span
from lmscale.finetuning.tasks import Task

TRAIN, DEV, TEST, PREDICT = "train", "dev", "test", "predict"
DEV_SHARE = 0.1


class Splits(NamedTuple):
    items: dict[str, list[Item]]  # by split; MNLI has a second whose name starts with "dev"
    notes: list[str]
    partial: set[str]  # the splits that are not the whole of what was published


def read_splits(task: Task, settings: TaskSettings, trains: bool) -> Splits:
    """A task's own splits stand in for the files that are not named, unless only predictions are wanted."""
    given = {name: getattr(settings.files, name) for name in (TRAIN, DEV, TEST, PREDICT)}
    if given[TRAIN] and not trains:
        raise UserError("With epochs=0 nothing is trained: leave files.train out, or give it as files.dev.")
    found = {name: _local(task, settings, name, _path(name, text)) for name, text in given.items() if text}
    published = [*task.files, *([TRAIN, DEV] if task.generate else [])]
    if settings.files.data_dir and not task.files:
        raise UserError(f"files.data_dir is for published tasks, not {task.name}: give files.train.")
    if settings.files.data_dir or (trains and (not given[TRAIN] or task.hub or task.generate)) or not found:
        for name in published:
            if name.split("_")[0] not in given or not given[name.split("_")[0]]:
                split = _published(task, settings, name) if trains or name != TRAIN else None
                found |= {name: split} if split else {}
    if not found or (trains and TRAIN not in found):
        raise UserError(
            "There are no examples. Name a published task, as in --config.task=mrpc, or give "
            f"--config.files.{'train' if trains else 'dev or files.predict'}."
        )
    columns: list[Found] = []
    items = {
        name: _read(task, dataclasses.replace(found[name], earlier=columns))
        for name in sorted(found, key=lambda name: (name != TRAIN, name))
    }
    if trains and task.shape is Classes and not (task.labels or settings.labels):
        labels = ((item.place, item.answer) for item in items[TRAIN])
        check_classes(labels, "name all labels with --config.labels")
    partial = {name for name in found if found[name].partial}
    notes = [
        f"{found[name].name} is only an excerpt of {task.name}'s {name} set, or a stand-in."
        for name in sorted(partial)
    ]
    if trains and DEV not in items:
        items[TRAIN], items[DEV] = _hold_out(task, items[TRAIN])
        partial |= {DEV} if task.files else set()
        notes.append(f"{len(items[DEV]):,} examples of {found[TRAIN].name} are held out as its dev set.")
    return Splits(items, notes, partial)


def sample(items: Sequence[Item], limit: int | None) -> list[Item]:
    """In the file's order. A larger sample holds a smaller one."""
    chosen = shuffled(np.arange(min(limit or len(items), len(items))), len(items), 0, 0)
    return [items[index] for index in sorted(chosen)]


def _path(name: str, text: str) -> epath.Path:
    path = epath.Path(os.path.expanduser(text))
    if not path.exists() or path.is_dir():
        hint = " A published task's folder is files.data_dir." if path.exists() else ""
        raise UserError(f"files.{name}: there is no file {text}.{hint}")
    return path


def _local(task: Task, settings: TaskSettings, name: str, path: epath.Path) -> Split:
    given = functools.partial(task.read, path) if task.read else None
    return Split(str(path), path, given, settings.columns, labelled=name != PREDICT)


def _published(task: Task, settings: TaskSettings, name: str) -> Split | None:
    data_dir, hub = settings.files.data_dir, task.hub
    if task.generate:
        return Split(task.name, None, functools.partial(task.generate, name), settings.columns)
    if not data_dir and not hub:
        raise UserError(
            f"{task.name} cannot be downloaded: set --config.files.data_dir to a folder with its files."
        )
    if not data_dir and hub:
        split = TRAIN if name == TRAIN else hub.test if name == DEV else name.replace(DEV, "validation")
        return Split(hub.repo, None, functools.partial(_downloaded, hub, split), settings.columns)
    as_it_is: Any = lambda path: path  # noqa: E731
    for folder in (task.folder, task.folder.split("/")[-1], ""):
        if found := Local(folder, "", None, as_it_is, task.stand_ins).find(str(data_dir), task.files[name]):
            path: Any = found[0]
            return dataclasses.replace(_local(task, settings, name, path), partial=found[1])
    if name == TEST:
        return None
    raise UserError(
        f"files.data_dir: {data_dir} lacks {task.folder}/{task.files[name].split(' | ')[0]}, plain or .gz."
        + " To score a model that is already fine-tuned, set --config.epochs=0." * (name == TRAIN)
    )


def _downloaded(hub: Any, split: str) -> Rows:
    try:
        return hub.rows(split)
    except UserError as error:
        raise UserError(
            f"Cannot download the {split} set of {hub.repo}. Check the network, or set --config.files.data_dir "
            "to a folder with the task's files."
        ) from error


def _read(task: Task, split: Split) -> list[Item]:
    items = list(task.shape.read(split))
    if not items:
        raise UserError(f"{split.name} holds no examples.")
    if any(not any(item.texts[side].strip() for item in items) for side in (0, -1)):
        raise UserError(f"A column of text is empty all through {split.name}. Check the file and columns.*.")
    return items


def _hold_out(task: Task, items: Sequence[Item]) -> tuple[list[Item], list[Item]]:
    """By their text, so that copies of an example, and questions on one passage, stay on one side."""
    keys = [files.fingerprint(item.texts[-1:] if task.shape is Span else item.texts) for item in items]
    ordered = sorted(set(keys))
    if len(ordered) < 2:
        raise UserError(f"{items[0].place} is the only example, so none can be held out: add more.")
    dev = set(ordered[: max(1, round(DEV_SHARE * len(ordered)))])
    sides: tuple[list[Item], list[Item]] = [], []
    for item, key in zip(items, keys, strict=True):
        sides[key in dev].append(item)
    return sides
