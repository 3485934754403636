"""What a task declares: where its rows are, and how each protocol turns a row into a question."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from lmscale.errors import UserError
from lmscale.evaluation.interface import LanguageModel
from lmscale.evaluation.metrics import Metric

Row = Mapping[str, Any]
Record = dict[str, Any]  # one line of a per-item file


@dataclass(frozen=True, slots=True)
class Item:
    question: str
    answers: tuple[str, ...]  # every accepted answer; a demonstration shows the first
    choices: tuple[str, ...] = ()
    gold: tuple[int, ...] = ()  # which choices are right
    gap: str = " "  # between the question and an answer
    ending: str | None = None  # partial scoring: each choice goes after the question, and this is scored
    names: tuple[str, ...] = ()  # what each choice is reported as, if not as itself
    shown: str | None = None  # the answer in a demonstration, if not the first of `answers`
    group: str = ""  # items of one group never demonstrate each other
    text: str | None = None  # the data set's own words, if the question and answer are not them

    @property
    def solved(self) -> str:
        """The item as a demonstration."""
        answer = self.choices[self.gold[0]] if self.choices else self.answers[0]
        if self.ending is not None:
            return self.question + answer + self.ending
        return self.question + self.gap + (answer if self.shown is None else self.shown)


def multiple_choice(question: str, choices: Iterable[str], gold: int | Sequence[int], **rest: Any) -> Item:
    choices, gold = tuple(choices), (gold,) if isinstance(gold, int) else tuple(gold)
    if not gold or not all(0 <= index < len(choices) for index in gold):
        raise ValueError("its label is none of its choices")
    names = rest.get("names") or choices
    return Item(question, tuple(names[index] for index in gold), choices, gold, **rest)


@dataclass(frozen=True)
class Prompt:
    prefix: str  # the description and the demonstrations
    item: Item


class Method(Protocol):
    """One way to put items to a model."""

    @property
    def metrics(self) -> tuple[Metric, ...]:
        """The headline metric first."""

    @property
    def reserve(self) -> int:
        """Tokens of the context to keep free for the model's output."""

    def pairs(self, prompt: Prompt) -> list[tuple[str, str]]:
        """The (context, continuation) pairs that must fit the model's context."""

    def run(self, model: LanguageModel, prompts: Sequence[Prompt]) -> list[Record]:
        """For each prompt, what the model said, its `prediction`, and each metric's `measures` of it."""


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
    def test_rows(self, data_dir: str | None) -> Iterable[tuple[str, Row]]:
        """The rows to score, each with its place, such as `file:line`."""

    def train_rows(self, data_dir: str | None) -> Iterable[tuple[str, Row]] | None:
        """The rows to demonstrate with; None if those are the other test rows."""

    @property
    def draws_spare(self) -> bool:
        """Whether lm-evaluation-harness draws one demonstration too many, which shifts its random stream."""


@dataclass(frozen=True)
class Task:
    name: str
    data: Data
    gpt3: Form
    harness: Form | None = None  # None: lm-evaluation-harness has no such task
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
