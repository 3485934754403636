"""What a task declares: where its rows are, and how each protocol turns a row into a question."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from lmscale.errors import UserError
from lmscale.evaluation.interface import LanguageModel
from lmscale.evaluation.metrics import Measure, Metric

Row = Mapping[str, Any]
Rows = Iterable[tuple[str, Row]]  # each with its place, such as `file, line 3`
Record = dict[str, Any]  # one line of a per-item file


@dataclass(frozen=True, slots=True)
class Item:
    question: str
    answers: tuple[str, ...]  # every accepted answer; an item with none demonstrates nothing
    choices: tuple[str, ...] = ()
    gold: tuple[int, ...] = ()  # which choices are right
    gap: str = " "  # between the question and an answer
    ending: str | None = None  # partial scoring: each choice goes after the question, and this is scored
    names: tuple[str, ...] = ()  # what each choice is reported as, if not as itself
    shown: str | None = None  # the answer in a demonstration, if not the first right one
    group: str = ""  # items of one group never demonstrate each other, and are one sample in an error
    text: str | None = None  # the data set's own words, if the question and answer hold others too

    @property
    def solved(self) -> str:
        """The item as a demonstration."""
        answer = self.shown
        if answer is None:
            answer = self.choices[self.gold[0]] if self.choices else self.answers[0]
        return self.question + (self.gap + answer if self.ending is None else answer + self.ending)

    def stored(self) -> list[Any]:
        return [getattr(self, field.name) for field in dataclasses.fields(self)]

    @classmethod
    def restore(cls, stored: list[Any]) -> "Item":
        fields: list[Any] = [tuple(value) if isinstance(value, list) else value for value in stored]
        return cls(*fields)


def multiple_choice(question: str, choices: Iterable[str], gold: int, **rest: Any) -> Item:
    choices = tuple(choices)
    if not isinstance(gold, int) or not 0 <= gold < len(choices):
        raise ValueError(f"its label {gold!r} is none of its {len(choices)} choices")
    return Item(question, ((rest.get("names") or choices)[gold],), choices, (int(gold),), **rest)


def open_answer(question: str, answers: Sequence[str], **rest: Any) -> Item:
    if isinstance(answers, str) or not answers:
        raise ValueError("its answers are not a list of one or more texts")
    return Item(question, tuple(answers), **rest)


@dataclass(frozen=True)
class Prompt:
    prefix: str  # the description and the demonstrations
    item: Item


class Method(Protocol):
    """One way to put items to a model."""

    @property
    def metrics(self) -> tuple[Metric, ...]:
        """The headline metric first."""

    def reserve(self, model: LanguageModel) -> int:
        """Tokens of the context to keep free for the model's output."""

    def pairs(self, prompt: Prompt) -> list[tuple[str, str]]:
        """The (context, continuation) pairs that must fit the model's context."""

    def run(self, model: LanguageModel, prompts: Sequence[Prompt]) -> list[Record]:
        """For each prompt, what the model said, its `prediction`, and each metric's `measures` of it."""

    def guess(self, item: Item, commonest: str) -> dict[str, Measure]:
        """The expected measures with no model: of a random choice, or else of the task's commonest answer."""


@dataclass(frozen=True)
class Form:
    """A task under one protocol."""

    item: Callable[[Row], Item | list[Item]]
    method: Method
    description: str = ""  # with the line ends that follow it
    separator: str = "\n\n"  # after each demonstration
    few_shot: "Form | None" = None  # replaces this form when there are demonstrations
    data: "Data | None" = None  # replaces the task's


class Data(Protocol):
    """Rows come with a word for the protocol's label, which is empty if they are the rows that it names."""

    def test(self, data_dir: str | None) -> tuple[Rows, str]:
        """The rows to score."""

    def train(self, data_dir: str | None) -> tuple[Rows | None, str]:
        """The rows to demonstrate with; None stands for the other test rows."""

    @property
    def draws_spare(self) -> bool:
        """Whether lm-evaluation-harness draws one demonstration too many, which shifts its random stream."""


@dataclass(frozen=True)
class Task:
    name: str
    data: Data
    gpt3: Form
    harness: Form | None = None  # None: lm-evaluation-harness has no such task
    harness_name: str | None = None  # its name there, if another
    synthetic: bool = False  # solved by the built-in corpus's rules, so no evidence about real text
    generated: bool = False  # made by a program: the contamination check has no shortest n-gram


@contextlib.contextmanager
def blaming(place: str) -> Iterator[None]:
    """Turns the failure to make sense of a row into an error that says where the row is."""
    try:
        yield
    except UserError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, SyntaxError) as error:
        cause = f"{error} is missing or unknown" if isinstance(error, KeyError) else str(error)
        raise UserError(f"{place} is not a row of this task: {cause}.") from error
