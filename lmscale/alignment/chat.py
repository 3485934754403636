"""The one template for conversations. It is that of Anthropic's HH transcripts, which so need no conversion."""

import os
import re
import reprlib
from collections.abc import Sequence
from typing import Any

from lmscale.data.cells import fold
from lmscale.errors import UserError

SYSTEM, HUMAN, ASSISTANT = "\n\nSystem:", "\n\nHuman:", "\n\nAssistant:"
_OPENINGS = {
    **dict.fromkeys(("system", "developer"), SYSTEM),
    **dict.fromkeys(("user", "human"), HUMAN),
    **dict.fromkeys(("assistant", "gpt", "model"), ASSISTANT),
}

Message = tuple[str, str]  # its opening, and its text


def parse_messages(value: Any, name: str) -> list[Message]:
    if not (isinstance(value, list) and value and all(isinstance(item, dict) for item in value)):
        raise UserError(f'{name} must be a list of messages, like {{"role": "user", "content": "Hello"}}.')
    messages = []
    for item in value:
        item = {fold(key): inner for key, inner in item.items()}
        role, text = item.get("role", item.get("from")), item.get("content", item.get("value"))
        if not isinstance(role, str) or fold(role) not in _OPENINGS:
            raise UserError(f"a message's role must be system, user or assistant, not {reprlib.repr(role)}.")
        if not isinstance(text, str):
            raise UserError(f"a message's content must be text, not {reprlib.repr(text)}.")
        messages.append((_OPENINGS[fold(role)], text))
    return messages


def render(messages: Sequence[Message]) -> list[str]:
    """What the model is given and what it answers, in turn. It is always given the last word "Assistant:"."""
    turns = [""]
    for opening, text in messages:
        turns[-1] += opening
        if opening == ASSISTANT:
            turns += [spoken(text), ""]
        else:
            turns[-1] += spoken(text)
    return [*turns[:-1], turns[-1] + ASSISTANT] if turns[-1] else turns[:-1]


def spoken(text: str) -> str:
    """A message's text as it follows its opening."""
    return f" {text.strip()}" if text.strip() else ""


def common_prompt(texts: Sequence[str]) -> str:
    """Their common start, up to its last "Assistant:", or else up to its last whole word."""
    common = os.path.commonprefix(list(texts))  # noqa: RUF071
    if ASSISTANT in common:
        return common[: common.rindex(ASSISTANT) + len(ASSISTANT)]
    words = re.match(r".*\s", common, re.DOTALL)
    return words[0] if words else ""
