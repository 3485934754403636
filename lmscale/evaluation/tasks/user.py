"""A user's own task: a file of records and a template."""

import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from etils import epath

from lmscale.data import sources as corpora
from lmscale.data.delimited import fold
from lmscale.data.reading import open_text
from lmscale.data.tables import record_format
from lmscale.errors import UserError
from lmscale.evaluation import matching
from lmscale.evaluation.methods import Choose, Generate
from lmscale.evaluation.settings import EvalSettings
from lmscale.evaluation.task import Form, Item, Row, Rows, Task, blaming, multiple_choice, open_answer
from lmscale.evaluation.tasks.sources import records
from lmscale.evaluation.tasks.template import ALL_ANSWERS, EXAMPLE, Template, cell, cells, parse_template

MOST_CLASSES = 200

# From an answer and the choices, by field, to the index of the right one; None if it names none.
Reading = Callable[[str, list[tuple[str, str]]], int | None]


def is_user_task(name: str) -> bool:
    return name.startswith("tfds:") or record_format(name) is not None


@dataclass(frozen=True)
class _Files:
    read_test: Callable[[], Rows]
    read_train: Callable[[], Rows] | None
    draws_spare = False

    def test(self, data_dir: str | None) -> tuple[Rows, str]:
        return self.read_test(), ""

    def train(self, data_dir: str | None) -> tuple[Rows | None, str]:
        return self.read_train() if self.read_train else None, ""

    def all_rows(self) -> Rows:
        return itertools.chain(self.read_test(), self.train(None)[0] or ())


def user_task(name: str, settings: EvalSettings) -> Task:
    if name.startswith("tfds:"):
        stem, template = name.removeprefix("tfds:"), _template(settings, None)
        dataset = corpora.locate(name, settings.data_dir).dataset
        data = _Files(lambda: _tfds_rows(name, dataset), None)
    else:
        path = epath.Path(name).expanduser()
        if not path.exists():
            raise UserError(f"eval.tasks: there is no file {path}.")
        stem, extension = re.split(r"(\.\w+(?:\.gz)?)$", path.name, flags=re.IGNORECASE)[:2]
        template = _template(settings, path.with_name(f"{stem}.template"))
        train = path.with_name(f"{stem}.train{extension}")
        data = _Files(
            lambda: records(path, required=template.fields),
            (lambda: records(train, required=template.fields)) if train.exists() else None,
        )
    form = (_choice_form if template.choices else _open_form)(template, data)
    return Task(re.sub(r"[^\w.-]+", "_", stem), data, form)


def _template(settings: EvalSettings, file: epath.Path | None) -> Template:
    if settings.template is None and file is not None and file.exists():
        with open_text(file) as stream:
            return parse_template(stream.read(), str(file))
    # A shell passes \n on as two characters.
    return parse_template((settings.template or EXAMPLE).replace("\\n", "\n"), "eval.template")


def _tfds_rows(name: str, dataset: Any) -> Iterator[tuple[str, Row]]:
    def plain(value: Any) -> Any:
        value = value.tolist() if hasattr(value, "tolist") else value
        if isinstance(value, list):
            return [plain(member) for member in value]
        return value.decode() if isinstance(value, bytes) else value

    for number, record in enumerate(dataset, 1):
        yield f"{name}, record {number}", {field: plain(value) for field, value in record.items()}


def _question(template: Template, row: Row) -> str:
    if not template.own_words(row):
        raise ValueError("its question is empty")
    return template.question(row)


def _answers(template: Template, row: Row) -> list[str]:
    answers = list(filter(None, cells(row[template.answer], template.answer)))
    if not answers:
        raise ValueError(f"its {template.answer!r} is empty")
    return answers


def _each(data: _Files, read: Callable[[Row], Any]) -> Iterator[tuple[str, Any]]:
    for place, row in data.all_rows():
        with blaming(place):
            value = read(row)
        yield place, value


def _open_form(template: Template, data: _Files) -> Form:
    def item(row: Row) -> Item:
        answers = _answers(template, row)
        text = f"{template.own_words(row)} {answers[0]}"
        return open_answer(_question(template, row), answers, gap=template.gap, text=text)

    longest, stop = 0, "\n"
    for place, answers in _each(data, lambda row: _answers(template, row)):
        for answer in answers:
            if "\n\n" in answer:
                raise UserError(f"{place}: the answer holds an empty line, which ends the model's output.")
            longest, stop = (
                max(longest, len(answer.encode(errors="replace"))),
                "\n\n" if "\n" in answer else stop,
            )
    lenient = matching.best_of("exact_match_normalized", matching.equal(matching.answer_words))
    # No token is shorter than a byte. The spare ones show whether the model stops after the answer.
    method = Generate((matching.VERBATIM, lenient, matching.F1), longest + len(template.gap) + 2, (stop,))
    return Form(item, method, template.description)


def _index(answer: str, names: list[str]) -> int | None:
    """The name as it is spelt or, failing that, in another letter case."""
    folded = [fold(name) for name in names]
    if answer in names:
        return names.index(answer)
    return folded.index(fold(answer)) if fold(answer) in folded else None


_READINGS: dict[str, Reading] = {
    "the choice's text": lambda answer, choices: _index(answer, [text for _, text in choices]),
    "the choice's field": lambda answer, choices: _index(answer, [field for field, _ in choices]),
    "a letter": lambda answer, choices: _index(answer, [chr(ord("A") + n) for n in range(len(choices))]),
    "a number from 0": lambda answer, choices: _index(answer, [str(n) for n in range(len(choices))]),
    "a number from 1": lambda answer, choices: _index(answer, [str(n + 1) for n in range(len(choices))]),
}


def _choice_form(template: Template, data: _Files) -> Form:
    classes = _classes(template, data) if template.choices == (ALL_ANSWERS,) else None

    def options(row: Row) -> tuple[str, list[tuple[str, str]]]:
        choices = classes or [(name, text) for name in template.choices for text in cells(row[name], name)]
        return cell(row[template.answer], template.answer), choices

    reading = _READINGS["the choice's text"] if classes else _only_reading(_each(data, options))

    def item(row: Row) -> Item:
        answer, choices = options(row)
        gold, texts = reading(answer, choices), [text for _, text in choices]
        if gold is None or not texts[gold] or sum(map(bool, texts)) < 2:
            raise ValueError("it needs two or more choices, and an answer that is one of them")
        # An empty cell is a choice that this row does not have; a repeated one would tie with itself.
        right, kept = texts[gold], list(dict.fromkeys(filter(None, texts)))
        words = f"{template.own_words(row)} {right}"
        return multiple_choice(
            _question(template, row), kept, kept.index(right), gap=template.gap, text=words
        )

    return Form(item, Choose(), template.description)


def _classes(template: Template, data: _Files) -> list[tuple[str, str]]:
    classes: dict[str, str] = {}
    for place, (answer, *_) in _each(data, lambda row: _answers(template, row)):
        classes.setdefault(fold(answer), answer)
        if len(classes) > MOST_CLASSES:
            raise UserError(
                f"{place}: {template.answer!r} has over {MOST_CLASSES} different values, too many to choose "
                f"from. Drop the :{ALL_ANSWERS} from the template to have the model write the answer."
            )
    return sorted(classes.items())


def _only_reading(rows: Iterator[tuple[str, tuple[str, list[tuple[str, str]]]]]) -> Reading:
    """The way of naming the right choice that fits every row, unless two fit and disagree."""
    fitting = dict(_READINGS)
    disputes: dict[tuple[str, str], str] = {}
    for place, (answer, choices) in rows:
        picked = {name: reading(answer, choices) for name, reading in fitting.items()}
        if all(index is None for index in picked.values()):
            raise UserError(
                f"{place}: the answer {answer[:80]!r} names none of the choices. Every row's answer must be "
                f"{' or '.join(fitting)}."
            )
        fitting = {name: fitting[name] for name, index in picked.items() if index is not None}
        for one, other in itertools.combinations(fitting, 2):
            if picked[one] != picked[other]:
                disputes.setdefault((one, other), f"{place}: the answer {answer[:80]!r}")
    for pair in itertools.combinations(fitting, 2):
        if pair in disputes:
            raise UserError(
                f"{disputes[pair]} could be {' or '.join(pair)}, and no row tells which. "
                "Write the answers as letters, or as the choices' texts."
            )
    return next(iter(fitting.values()))
