"""The prompt of a user's task: text with {fields}, the last of which is the answer."""

import json
import re
import string
from dataclasses import dataclass
from typing import Any

from lmscale.data.cells import is_missing, text_of
from lmscale.errors import UserError
from lmscale.evaluation.task import Row

EXAMPLE = r"Q: {question}\nA: {answer}"
ALL_ANSWERS = "*"


@dataclass(frozen=True)
class Template:
    description: str
    pieces: tuple[tuple[str, str], ...]  # (text, the field that follows it)
    last_text: str  # between the question's last field and the gap
    gap: str
    answer: str
    choices: tuple[str, ...]  # fields, or ALL_ANSWERS alone

    @property
    def fields(self) -> list[str]:
        names = [*(name for _, name in self.pieces), *self.choices, self.answer]
        return [name for name in dict.fromkeys(names) if name != ALL_ANSWERS]

    def question(self, row: Row) -> str:
        return "".join(text + cell(row[name], name) for text, name in self.pieces) + self.last_text

    def own_words(self, row: Row) -> str:
        return " ".join(cell(row[name], name) for _, name in self.pieces).strip()


def parse_template(text: str, source: str) -> Template:
    """A line of `---` ends the description, and `{answer:a,b}` names the fields that hold the choices."""

    def refuse(problem: str) -> UserError:
        return UserError(f"{source} {problem}. Write it like '{EXAMPLE}' (see docs/tasks.md).")

    description, rule, body = re.sub(r"\n---[ \t]+\n", "\n---\n", text).rpartition("\n---\n")
    try:
        parsed = list(string.Formatter().parse(body.rstrip()))
    except ValueError as error:
        raise refuse("has an unmatched brace; a literal one is doubled") from error
    pieces, literal = [], ""
    for before, name, choices, conversion in parsed:
        if conversion:
            raise refuse(f"has !{conversion} in a field, which means nothing here")
        literal += before
        if name is not None:
            pieces.append((literal, name.strip(), choices or ""))
            literal = ""
    if len(pieces) < 2 or literal or not all(name for _, name, _ in pieces):
        raise refuse("needs a {field} for the question, and must end with the answer's {field}")
    *asked, (lead, answer, choices) = pieces
    if any(spec for _, _, spec in asked):
        raise refuse("may have a colon only in its last field; a literal brace is doubled")
    if answer.casefold() in (name.casefold() for _, name, _ in asked):
        raise refuse(f"shows the answer, {{{answer}}}, in the question")
    return Template(
        description + "\n\n" if rule else "",
        tuple((before, name) for before, name, _ in asked),
        lead.rstrip(" "),
        lead[len(lead.rstrip(" ")) :],
        answer,
        tuple(name.strip() for name in choices.split(",") if name.strip()),
    )


def cell(value: Any, name: str) -> str:
    """A field as text, without the spaces around it."""
    if isinstance(value, list | dict | bytes):
        raise TypeError(f"{name!r} holds a {type(value).__name__} where a text or a number is needed")
    if is_missing(value):
        return ""
    return (json.dumps(value) if isinstance(value, bool) else text_of(value)).strip()


def cells(value: Any, name: str) -> list[str]:
    """A field that may be a list."""
    return [cell(member, name) for member in (value if isinstance(value, list) else [value])]
