"""Prompts, demonstrations and preferences, from the forms in which the field keeps them."""

import hashlib
import math
import re
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from etils import epath

from lmscale.alignment import chat
from lmscale.data.cells import fold, is_missing
from lmscale.data.numbers import parse_numbers
from lmscale.data.reading import read_lines
from lmscale.data.tables import is_typed, read_rows, record_format
from lmscale.errors import UserError

Kind = Literal["prompts", "demonstrations", "preferences"]

MOST_ANSWERS = 64  # to one prompt; their pairs grow with the square
_PROMPTS = ("prompt", "instruction", "question")
_INPUTS = ("input", "context")
_COMPLETIONS = ("completion", "response", "output", "answer")
_CONVERSATIONS = ("messages", "conversations")
_CANDIDATES = ("answers", "responses", "completions")
_FIELDS = (*_PROMPTS, *_INPUTS, *_COMPLETIONS, *_CONVERSATIONS, "chosen", "rejected")
_SPELT_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")
_NEEDED = {
    "prompts": "a prompt, an instruction or messages",
    "demonstrations": "prompt and completion, instruction and output, or messages with an assistant's",
    "preferences": "chosen and rejected, a prompt and a ranking, or a prompt and answers with scores or ranks",
}


class Record(NamedTuple):
    turns: tuple[str, ...]  # the prompt; in a conversation, every second part is an earlier answer
    answers: tuple[str, ...] = ()
    scores: tuple[float, ...] = ()  # one for each answer; higher is better

    @classmethod
    def of(cls, turns: Sequence[str], answers: Sequence[str] = (), scores: Sequence[float] = ()) -> "Record":
        """Spaces that end a prompt go to its answers, since most tokenizers join them to the next word."""
        last = turns[-1].rstrip(" ")
        answers = [turns[-1][len(last) :] + answer for answer in answers]
        return cls((*turns[:-1], last), tuple(answers), tuple(scores or [0.0] * len(answers)))

    @property
    def prompt(self) -> str:
        return "".join(self.turns)

    @property
    def exchanges(self) -> list[tuple[str, str]]:
        """What is given and what is answered, ending with the best answer."""
        best = [self.answers[self.scores.index(max(self.scores))]] if self.answers else []
        return list(zip(self.turns[::2], [*self.turns[1::2], *best], strict=False))

    @property
    def topic(self) -> str:
        """A hash that records share if they open alike, as the turns of one conversation do."""
        # Runs store these hashes, so this must not follow changes to `fold`.
        opening = (
            " ".join(self.prompt.partition(chat.ASSISTANT)[0].split()).casefold().removeprefix("human: ")
        )
        return hashlib.blake2b((opening or "".join(self.answers)).encode(), digest_size=8).hexdigest()


def read_records(path: epath.Path, kind: Kind) -> Iterator[Record]:
    """Records that hold at least what `kind` needs. Plain text has a prompt on each line."""
    if not record_format(path):
        if kind != "prompts":
            raise UserError(f"{path} must be JSONL, JSON, CSV, TSV or Parquet, with {_NEEDED[kind]}.")
        yield from (Record.of([line.rstrip("\n")]) for line in read_lines(path) if line.strip())
        return
    typed = is_typed(path)
    for line, given in read_rows(path, likely=_FIELDS):
        try:
            _check_cells(given, typed)
            for fields in _instances(_folded(given)):
                record = _record(_without_answers(fields) if kind == "prompts" else fields)
                if record is None or not _suffices(record, kind):
                    raise UserError(f"needs {_NEEDED[kind]}, but has the fields {str(list(given))[:200]}.")
                "".join([*record.turns, *record.answers]).encode()
                yield record
        except UserError as error:
            raise UserError(f"{path}, line {line}: {error}") from None
        except UnicodeEncodeError:
            raise UserError(f"{path}, line {line}: holds half a surrogate pair. Remove it.") from None


def _check_cells(given: Mapping[str, Any], typed: bool) -> None:
    """Refuses what would pass for another form."""
    fields = {fold(name): value for name, value in given.items() if fold(name) in _FIELDS}
    if len(fields) < sum(fold(name) in _FIELDS for name in given):
        raise UserError(f"two of the fields {str(list(given))[:200]} differ only in spelling. Rename one.")
    if not typed and (spelt := [name for name, value in fields.items() if _SPELT_MESSAGES.match(value)]):
        raise UserError(
            f"{spelt[0]} spells a list of messages as text. Save the records as JSONL or Parquet."
        )
    asked = [name for name in (*_PROMPTS, *_CONVERSATIONS) if name in fields]
    if asked and all(is_missing(fields[name]) for name in asked) and _first(_folded(fields), _INPUTS):
        raise UserError(f"its {asked[0]} is empty. Fill it in, or remove the record.")


def _suffices(record: Record, kind: Kind) -> bool:
    if kind == "preferences":
        return len(record.answers) > 1
    return kind == "prompts" or bool(record.exchanges)


def _without_answers(fields: dict[str, Any]) -> dict[str, Any]:
    """Whatever form they have is then no obstacle. A pair stays, since it may hold the prompt."""
    unused = (*_COMPLETIONS, *_CANDIDATES, "ranking") if _first(fields, _PROMPTS) else ()
    return {name: value for name, value in fields.items() if name not in unused}


def _folded(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {fold(name): value for name, value in fields.items() if not is_missing(value)}


def _instances(fields: dict[str, Any]) -> list[dict[str, Any]]:
    """Self-Instruct gives an instruction several inputs and outputs."""
    instances = fields.get("instances") or [{}]
    if not (isinstance(instances, list) and all(isinstance(instance, dict) for instance in instances)):
        raise UserError('instances must be a list, like [{"input": "...", "output": "..."}].')
    return [fields | _folded(instance) for instance in instances]


def _record(fields: Mapping[str, Any]) -> Record | None:
    answers, scores = _answers(fields)
    asked = _asked(fields)
    if not answers:
        if isinstance(asked, list):
            turns = chat.render(asked)
            return Record.of(turns) if len(turns) % 2 else Record.of(turns[:-1], turns[-1:])
        return None if asked is None else Record.of([asked])
    if not all(isinstance(answer, str) for answer in answers):
        return _from_conversations(asked, answers, scores)
    if isinstance(asked, list):
        turns = chat.render(asked)
        if len(turns) % 2 == 0:
            raise UserError("the prompt's last message is the assistant's, so there is nothing to answer.")
        return Record.of(
            turns if len(answers) == 1 else ["".join(turns)], [*map(chat.spoken, answers)], scores
        )
    if asked is not None:
        return Record.of([asked], answers, scores)
    if len(answers) == 1:
        return None
    if not (prompt := chat.common_prompt(answers)):
        raise UserError(
            f"has no prompt among the fields {str(list(fields))[:200]}, and its answers do not start alike. "
            'Call that field prompt; if there is none, give "prompt": "".'
        )
    return Record.of([prompt], [answer[len(prompt) :] for answer in answers], scores)


def _from_conversations(
    asked: str | list[chat.Message] | None, answers: list[Any], scores: list[float]
) -> Record:
    """Each answer is a list of messages: the whole conversation, or what follows the prompt."""
    before = [(chat.HUMAN, asked)] if isinstance(asked, str) else asked or []
    rendered = []
    for answer in answers:
        if not isinstance(answer, list | dict):
            raise UserError(f"answers must all be text or all be messages, unlike {reprlib.repr(answer)}.")
        messages = chat.parse_messages([answer] if isinstance(answer, dict) else answer, "an answer")
        if messages[-1][0] != chat.ASSISTANT:
            raise UserError("an answer's last message must be the assistant's.")
        rendered.append(chat.render(before + messages if messages[0][0] == chat.ASSISTANT else messages))
    if len(rendered) == 1:
        return Record.of(rendered[0][:-1], rendered[0][-1:])
    if any(turns[:-1] != rendered[0][:-1] for turns in rendered):
        raise UserError("the conversations that are compared must differ only in their last message.")
    return Record.of(["".join(rendered[0][:-1])], [turns[-1] for turns in rendered], scores)


def _asked(fields: Mapping[str, Any]) -> str | list[chat.Message] | None:
    """Text that is to be continued as it is, or messages."""
    name, extra = _first(fields, (*_CONVERSATIONS, *_PROMPTS)), _first(fields, _INPUTS)
    system = [(chat.SYSTEM, _text(fields, "system"))] if fields.get("system") else []
    if name is None:
        name, extra = extra, None
    if name is None:
        return None
    if name in _CONVERSATIONS or isinstance(fields[name], list):
        return system + chat.parse_messages(fields[name], name)
    if name in ("prompt", "input") and not extra and "system" not in fields:
        return _text(fields, name)
    parts = (_text(fields, part).strip() for part in (name, extra) if part)
    return [*system, (chat.HUMAN, "\n\n".join(parts))]


def _answers(fields: Mapping[str, Any]) -> tuple[list[Any], list[float]]:
    if "chosen" in fields and "rejected" in fields:
        return [fields["chosen"], fields["rejected"]], [1.0, 0.0]
    if name := _first(fields, _CANDIDATES):
        answers, measure = _list(fields, name), _first(fields, ("scores", "ranks"))
        if not measure:
            raise UserError(
                f"{name} needs scores (higher is better) or ranks (lower is better). "
                "If they are in order, best first, call the field ranking."
            )
        numbers = _list(fields, measure)
        if any(isinstance(number, str) for number in numbers):
            numbers = parse_numbers(numbers, [measure] * len(numbers))
        if len(numbers) != len(answers) or not all(
            isinstance(number, int | float) and abs(number) < math.inf for number in numbers
        ):
            raise UserError(f"{measure} must hold a number for each of the {len(answers)} {name}.")
        return answers, [number if measure == "scores" else -number for number in numbers]
    if "ranking" in fields:
        answers = _list(fields, "ranking")
        return answers, [-float(place) for place in range(len(answers))]
    name = _first(fields, _COMPLETIONS)
    if name and str(fields.get("label")).lower() == "false":
        raise UserError("its label marks the completion as a bad one. Leave such records out.")
    if not name:
        return [], []
    return [str(fields[name]) if type(fields[name]) in (int, float) else fields[name]], []


def _first(fields: Mapping[str, Any], names: Sequence[str]) -> str | None:
    return next((name for name in names if name in fields), None)


def _text(fields: Mapping[str, Any], name: str) -> str:
    if not isinstance(fields[name], str):
        raise UserError(f"{name} must be text, not {reprlib.repr(fields[name])}.")
    return str(fields[name])


def _list(fields: Mapping[str, Any], name: str) -> list[Any]:
    if not isinstance(fields[name], list):
        raise UserError(f"{name} must be a list, in JSONL or Parquet, not {reprlib.repr(fields[name])}.")
    if len(fields[name]) > MOST_ANSWERS:
        raise UserError(f"{name} has {len(fields[name]):,} entries; the limit is {MOST_ANSWERS}.")
    return list(fields[name])
