"""The first prompts of each task, with every size's answer."""

import itertools
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lmscale.data import tables
from lmscale.errors import UserError
from lmscale.report.scores import Task
from lmscale.report.sweep import Sweep, ladders, showcase
from lmscale.results import RunSummary, Score

MAX_RUNS = 8
MAX_CHARS = 3000
# Byte-level models write control characters, which a browser would hide.
VISIBLE = {code: 0x2400 + code for code in range(32) if chr(code) not in "\n\t"}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Answer:
    run: RunSummary
    text: str
    score: float | None  # by the task's headline metric
    logprob: float | None  # of the answer given or, if none is known, of the right one


@dataclass(frozen=True)
class Example:
    prompt: str
    ending: str
    choices: tuple[str, ...]
    right: tuple[str, ...]
    answers: list[Answer] = field(default_factory=list, compare=False)


def examples(sweep: Sweep) -> dict[Task, dict[int | None, list[Example]]]:
    """By task and shots. Runs that saw the same prompt share an example."""
    scored = [run for run in sweep.finished if any(score.records for score in run.scores)]
    if not scored or not sweep.settings.examples:
        return {}
    groups = ladders(scored)
    runs = list({run.size: run for run in groups[showcase(groups)]}.values())
    step = -(-len(runs) // MAX_RUNS)
    found: dict[Task, dict[int | None, dict[Example, Example]]] = {}
    for run in runs[::-step][::-1]:
        recorded = [score for score in run.scores if score.primary and score.records and score.protocol]
        for score in sorted(recorded, key=lambda score: -(score.shots or 0)):
            task = Task.of(score)
            for record in _first_records(sweep, run, score):
                example, same = _example(record), found.setdefault(task, {}).setdefault(score.shots, {})
                same.setdefault(example, example).answers.append(_answer(run, score, record))
    return {task: {shots: list(same) for shots, same in own.items()} for task, own in found.items()}


def _first_records(sweep: Sweep, run: RunSummary, score: Score) -> Sequence[Mapping[str, Any]]:
    rows = tables.read_rows(sweep.workdir / run.name / str(score.records))
    try:
        return [row.fields for row in itertools.islice(rows, sweep.settings.examples)]
    except UserError as error:  # records are large, so a copy of the folder may lack them
        log.debug("No examples from %s: %s", run.name, error)
        return []


def _example(record: Mapping[str, Any]) -> Example:
    choices = tuple(shown(choice["text"]) for choice in record.get("choices", ()))
    right = tuple(shown(answer) for answer in record["answers"])
    prompt = record["prompt"]
    prompt = prompt if len(prompt) <= MAX_CHARS else "[…]" + prompt[-MAX_CHARS:]
    offered = choices if len(choices) > 1 and choices != right else ()
    return Example(prompt.translate(VISIBLE), shown(record.get("ending", "")), offered, right)


def _answer(run: RunSummary, score: Score, record: Mapping[str, Any]) -> Answer:
    choices = record.get("choices", ())
    given = [choice for choice in choices if choice["text"] == record["prediction"]] or choices
    logprob = given[0]["logprob"] if given else None
    return Answer(run, shown(record["prediction"]), record["metrics"].get(score.metric), logprob)


def shown(text: str) -> str:
    return (text if len(text) <= MAX_CHARS else text[:MAX_CHARS] + "[…]").translate(VISIBLE)
