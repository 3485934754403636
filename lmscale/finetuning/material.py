"""A task made ready for one model: its shape, and each split's items and examples."""

import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from lmscale import files
from lmscale.data.cells import fold
from lmscale.errors import UserError
from lmscale.evaluation.metrics import estimate, value
from lmscale.finetuning.packing import Example
from lmscale.finetuning.records import Item
from lmscale.finetuning.settings import SHAPE_OPTIONS, TaskSettings
from lmscale.finetuning.shapes.base import Shape
from lmscale.finetuning.shapes.classes import Classes, WholeText
from lmscale.finetuning.shapes.span import Span
from lmscale.finetuning.shapes.tags import Tags
from lmscale.finetuning.shapes.text import Generation
from lmscale.finetuning.splits import DEV, PREDICT, TRAIN, read_splits, sample
from lmscale.finetuning.tasks import Task, find_task
from lmscale.finetuning.template import Template
from lmscale.results import Score


@dataclass(frozen=True, eq=False)
class Material:
    task: Task
    shape: Shape
    template: Template
    items: Mapping[str, Sequence[Item]]  # by split
    examples: Mapping[str, Sequence[Example]]
    metric: str  # the headline; empty if nothing is scored
    notes: Sequence[str]
    partial: Collection[str] = ()  # splits that are only excerpts

    @property
    def dev_splits(self) -> list[str]:
        return [name for name in self.items if name.startswith(DEV)]

    @property
    def options(self) -> dict[str, Any]:
        """The settings that its shape has resolved."""
        return {name: getattr(self.shape, name) for name in SHAPE_OPTIONS if hasattr(self.shape, name)}

    @cached_property
    def fingerprint(self) -> str:
        """Of what decides the weights."""
        splits = [self.items.get(name, ()) for name in (TRAIN, *self.dev_splits)]
        return files.fingerprint([[(item.texts, item.answer) for item in items] for items in splits])

    def scores(self, split: str, said: Sequence[Any], protocol: str) -> list[Score]:
        """If it shares examples with the training set, the headline is also given without them."""
        items = self.items[split]
        scores = self._scores(split, items, said, protocol)
        clean = unseen(self.items, split)
        if 0 < len(clean) < len(items):
            of_clean = self._scores(split, [items[i] for i in clean], [said[i] for i in clean], protocol)
            (headline,) = (score for score in of_clean if score.primary)
            scores.append(dataclasses.replace(headline, metric=f"{self.metric}_clean", primary=False))
        return scores

    def _scores(self, split: str, items: Sequence[Item], said: Sequence[Any], protocol: str) -> list[Score]:
        """Named as the task is, with what follows "dev" or with the split's whole name."""
        shape = self.shape
        name = self.task.name + (split.removeprefix(DEV) if split.startswith(DEV) else f"_{split}")
        protocol += "+excerpt" * (split in self.partial)
        groups, scores = shape.groups(items), []
        trivial = shape.measures(items, shape.trivial(items)).values()
        for (metric, measures), easy in zip(shape.measures(items, said).items(), trivial, strict=True):
            measures, easy = (np.asarray(x, float).reshape(len(items), -1) for x in (measures, easy))
            (result,), error = estimate(metric, measures[None], groups)
            scores.append(
                Score(
                    *(name, None, metric.name, result, error, value(metric, easy, groups), protocol),
                    primary=metric.name == self.metric,
                    items=len(items),
                    synthetic=bool(self.task.generate),
                )
            )
        return scores


def unseen(items: Mapping[str, Sequence[Item]], split: str) -> list[int]:
    """The places of the split's examples whose texts are not in the training set."""
    trained = {item.texts for item in items.get(TRAIN, ())}
    return [index for index, item in enumerate(items[split]) if item.texts not in trained]


def load_material(
    settings: TaskSettings, template: Template, head_labels: Callable[[], Sequence[str]] | None = None
) -> Material:
    """With `head_labels` nothing is to be trained, and the labels are those of a head that exists."""
    task = find_task(settings.task)
    items, notes, partial = read_splits(task, settings, trains=head_labels is None)
    if settings.limit and TRAIN not in items:
        raise UserError(
            "limit is for training examples, and epochs=0 reads none: dev_limit limits the dev set."
        )
    labels = _labels(task, settings, items, head_labels)
    shape = task.shape(labels, **_options(task, settings, template, items))
    numbered, examples = task.labels or (labels if settings.labels else ()), {}
    reference = next(iter(items.values()))[0]
    for name, own in items.items():
        if isinstance(shape, WholeText) and len(own[0].texts) != len(reference.texts):
            raise UserError(
                f"{own[0].place} has {len(own[0].texts)} text(s), but {reference.place} has "
                f"{len(reference.texts)}. Give the files the same columns."
            )
        limit = settings.limit if name == TRAIN else settings.dev_limit if name.startswith(DEV) else None
        items[name] = sample(own if name == PREDICT else shape.checked(own, numbered), limit)
        if len(items[name]) < len(own):
            partial.add(name)
            notes.append(f"Of the {len(own):,} examples in the {name} set, a sample of {limit:,} is used.")
        examples[name], cut = shape.encode(items[name], template)
        if cut:
            notes.append(
                f"{cut:,} of the {len(items[name]):,} examples in the {name} set were cut to fit "
                f"train.length={template.length}."
            )
    metric = _metric(task, settings, shape, items)
    for name in (name for name in items if name not in (TRAIN, PREDICT)):
        notes += _cautions(shape, template, items, name, metric)
    return Material(task, shape, template, items, examples, metric, notes, partial)


def _cautions(
    shape: Shape, template: Template, items: Mapping[str, Sequence[Item]], split: str, metric: str
) -> Iterator[str]:
    """What makes a split's scores higher or lower than the model deserves."""
    count = len(items[split])
    if repeated := count - len(unseen(items, split)):
        without = f" {metric}_clean is scored without them." * (repeated < count)
        yield f"{repeated:,} of the {count:,} examples in the {split} set are in the training set too.{without}"
    if overlong := shape.overlong(items[split], template):
        yield (
            f"{overlong:,} of the {count:,} answers in the {split} set are longer than a prediction may be: "
            "raise answer_tokens."
        )


def _labels(
    task: Task,
    settings: TaskSettings,
    items: Mapping[str, Sequence[Item]],
    head_labels: Callable[[], Sequence[str]] | None,
) -> tuple[str, ...]:
    given = tuple(label.strip() for label in settings.labels)
    names = set(map(fold, given))
    if given and task.shape not in (Classes, Tags):
        raise UserError(f"labels names classes or tags, and the task {task.name} has neither.")
    if given and (not 2 <= len(names) == len(given) or "" in names):
        raise UserError(f"labels must be two or more different names, not {','.join(given)}.")
    if given and task.labels and names != set(task.labels):
        raise UserError(f"labels must be {', '.join(task.labels)} in some order, not {', '.join(given)}.")
    if given or task.labels:
        return given or task.labels
    if head_labels:
        return tuple(head_labels())
    held_out = [item for name, own in items.items() if name.startswith(DEV) for item in own]
    return task.shape.labels_in(items[TRAIN], held_out)


def _options(
    task: Task, settings: TaskSettings, template: Template, items: Mapping[str, Sequence[Item]]
) -> dict[str, Any]:
    given = {name: getattr(settings, name) for name in SHAPE_OPTIONS if getattr(settings, name) is not None}
    if foreign := given.keys() - {own.name for own in dataclasses.fields(task.shape)}:
        raise UserError(f"{min(foreign)} does not apply to the task {task.name}: leave it out.")
    if settings.columns.choices and task.shape.head != "choice":
        raise UserError(f"columns.choices does not apply to the task {task.name}: set task=choice.")
    options, model = dict(task.options), template.model
    if task.symmetric:
        options["both_orders"] = model.causal and not model.encoder_layers and not template.as_imported
    if task.shape is Span and any(item.answer == () for item in next(iter(items.values()))):
        options["unanswerable"] = True
    if task.shape is Generation:
        options["answer_tokens"] = min(Generation.answer_tokens, template.length // 2)
        if given.get("answer_tokens", 0) >= model.context:
            raise UserError(f"answer_tokens must be below the model's context of {model.context}.")
    return options | given


def _metric(task: Task, settings: TaskSettings, shape: Shape, items: Mapping[str, Sequence[Item]]) -> str:
    labelled = [own[:2] for name, own in items.items() if name != PREDICT]
    if not labelled:
        return ""
    names = [metric.name for metric in shape.measures(labelled[0], shape.trivial(labelled[0]))]
    if settings.metric and settings.metric not in names:
        raise UserError(f"The task {task.name} has no metric {settings.metric!r}; it has {', '.join(names)}.")
    return settings.metric or task.metric or names[0]
