"""A user's own task: a file of records and a template."""

import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from etils import epath

from lmscale.data import sources as corpora
from lmscale.data.answers import SPREADSHEET_ERROR, Choices, by_text, check_classes, label_key, only_reading
from lmscale.data.cells import fold, list_in
from lmscale.data.reading import MissingFieldError, read_record
from lmscale.data.tables import is_typed, placed_rows, record_format
from lmscale.data.tfds_records import tfds_rows
from lmscale.errors import UserError
from lmscale.evaluation import matching
from lmscale.evaluation.methods import Choose, Generate
from lmscale.evaluation.settings import EvalSettings
from lmscale.evaluation.task import Form, Item, Row, Rows, Task, blaming, multiple_choice, open_answer
from lmscale.evaluation.tasks.template import ALL_ANSWERS, EXAMPLE, Template, cell, cells, parse_template

MOST_CLASSES = 200


def is_user_task(name: str) -> bool:
    return name.startswith("tfds:") or record_format(name) is not None


@dataclass(frozen=True)
class _Files:
    read_test: Callable[[], Rows]
    read_train: Callable[[], Rows] | None
    is_typed: bool = True
    draws_spare = False

    def test(self, data_dir: str | None) -> tuple[Rows, str]:
        return _with_hint(self.read_test()), ""

    def train(self, data_dir: str | None) -> tuple[Rows | None, str]:
        return _with_hint(self.read_train()) if self.read_train else None, ""

    def all_rows(self) -> Rows:
        return itertools.chain(self.test(None)[0], self.train(None)[0] or ())


def _with_hint(rows: Rows) -> Rows:
    try:
        yield from rows
    except MissingFieldError as error:
        raise UserError(
            f"{error} Name its own fields in eval.template, as in '{{country}}: {{city}}'."
        ) from error


def user_task(name: str, settings: EvalSettings) -> Task:
    if name.startswith("tfds:"):
        stem, template = name.removeprefix("tfds:"), _template(settings, None)
        source = corpora.locate(name, settings.data_dir)
        data = _Files(lambda: tfds_rows(source, template.fields), None)
    else:
        path = epath.Path(name).expanduser()
        if not path.exists():
            raise UserError(f"eval.tasks: there is no file {path}.")
        stem, extension = _name_parts(path)
        template = _template(settings, path.with_name(f"{stem}.template"))
        train = _demonstrations(path, stem, extension)
        data = _Files(
            lambda: placed_rows(path, template.fields),
            (lambda: placed_rows(train, template.fields)) if train else None,
            is_typed(path),
        )
    form = (_choice_form if template.choices else _open_form)(template, data)
    return Task(re.sub(r"[^\w.-]+", "_", stem), data, form)


def _name_parts(path: epath.Path) -> list[str]:
    return re.split(r"(\.\w+(?:\.gz)?)$", path.name, flags=re.IGNORECASE)[:2]


def _demonstrations(path: epath.Path, stem: str, extension: str) -> epath.Path | None:
    """In the task's own format or, failing that, in any other."""
    if (same := path.with_name(f"{stem}.train{extension}")).exists():
        return same
    others = (other for other in path.parent.iterdir() if record_format(other))
    return min((other for other in others if _name_parts(other)[0] == f"{stem}.train"), key=str, default=None)


def _template(settings: EvalSettings, file: epath.Path | None) -> Template:
    text, source = settings.template or EXAMPLE, "eval.template"
    if settings.template is None and file is not None and file.exists():
        text, source = read_record(file), str(file)
        if "\n" in text.strip():
            return parse_template(text, source)
    # A shell passes \n on as two characters, and a file of one line may be a copy of such a command.
    return parse_template(text.replace("\\n", "\n"), source)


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

    if not data.is_typed:
        _check_spelt_answers(template, data)
    longest, stop = 0, "\n"
    for place, answers in _each(data, lambda row: _answers(template, row)):
        for answer in answers:
            if "\n\n" in answer:
                raise UserError(f"{place}: the answer holds an empty line, which ends the model's output.")
            longest, stop = max(longest, len(answer.encode())), "\n\n" if "\n" in answer else stop
    lenient = matching.best_of("exact_match_normalized", matching.equal(matching.answer_words))
    # No token is shorter than a byte. The spare ones show whether the model stops after the answer.
    method = Generate((matching.VERBATIM, lenient, matching.F1), longest + len(template.gap) + 2, (stop,))
    return Form(item, method, template.description)


def _check_spelt_answers(template: Template, data: _Files) -> None:
    """In CSV and TSV, where a list and a failed formula look like any text."""
    first, all_lists = "", True
    for place, row in data.test(None)[0]:
        if SPREADSHEET_ERROR.fullmatch(answer := row[template.answer].strip()):
            raise UserError(f"{place}: the answer {answer} is a spreadsheet's error. Correct or remove it.")
        members = list_in(answer) or [None]
        first, all_lists = first or place, all_lists and all(isinstance(member, str) for member in members)
    if first and all_lists:
        raise UserError(
            f"From {first} on, {template.answer!r} could be lists of accepted answers, or texts to be written "
            "with their brackets. Save the task as JSONL, which tells them apart."
        )


def _choice_form(template: Template, data: _Files) -> Form:
    classes = _classes(template, data) if template.choices == (ALL_ANSWERS,) else None

    def listed(value: Any) -> Any:
        """A lone field can only be meant as a list, also where a CSV file spells one."""
        return (len(template.choices) == 1 and list_in(value)) or value

    def options(row: Row) -> tuple[str, Choices]:
        choices = classes or [
            (name, text) for name in template.choices for text in cells(listed(row[name]), name)
        ]
        return cell(row[template.answer], template.answer), choices

    reading = by_text if classes else only_reading(_each(data, options))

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


def _classes(template: Template, data: _Files) -> Choices:
    classes: dict[str, str] = {}

    def labels() -> Iterator[tuple[str, str]]:
        for place, (answer, *_) in _each(data, lambda row: _answers(template, row)):
            classes.setdefault(label_key(answer), answer)
            if len(classes) > MOST_CLASSES:
                raise UserError(
                    f"{place}: {template.answer!r} has over {MOST_CLASSES} different values, too many to choose "
                    f"from. Drop the :{ALL_ANSWERS} from the template to have the model write the answer."
                )
            yield place, answer

    check_classes(labels(), "give the choices in a field, as in {answer:options}")
    return sorted((fold(answer), answer) for answer in classes.values())
