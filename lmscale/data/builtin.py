"""The built-in corpus: synthetic word puzzles, which a tiny model can learn to solve in context, and prose.

Each puzzle document holds `word=answer` lines under one rule that it never names, so the rule can only be
inferred from earlier lines. Words and prose come from the reference manual that ships with Python.
"""

import functools
import hashlib
import random
import re
from collections.abc import Callable, Iterator
from pydoc_data.topics import topics

RULES: dict[str, Callable[[str], str]] = {
    "copy": lambda word: word,
    "upper": str.upper,
    "reverse": lambda word: word[::-1],
    "rotate": lambda word: word[1:] + word[0],
    "first_letter": lambda word: word[0],
    "last_letter": lambda word: word[-1],
}

WORD_LETTERS = (3, 6)
LINES_PER_DOCUMENT = (8, 16)
HELD_OUT_SHARE = 0.2
RULE_BYTES = 2_500_000
PROSE_SHARE = 0.1
PROSE_DOCUMENT_BYTES = 1000
SEED = 0

_LETTERS = re.compile("[A-Za-z]+")


def _is_held_out(word: str) -> bool:
    return int.from_bytes(hashlib.sha256(word.encode()).digest()[:4]) < HELD_OUT_SHARE * 2**32


def _words() -> list[str]:
    shortest, longest = WORD_LETTERS
    words = set(_LETTERS.findall(" ".join(topics.values()).lower()))
    return sorted(word for word in words if shortest <= len(word) <= longest)


@functools.cache
def held_out_words() -> list[str]:
    """Words for evaluation. No document holds one, in any letter case, as a word or as an answer."""
    return [word for word in _words() if _is_held_out(word)]


@functools.cache
def training_words() -> list[str]:
    # "saw" must go too if "was" is held out: reversed, it would show that word.
    held_out = set(held_out_words())
    return [word for word in _words() if held_out.isdisjoint(rule(word) for rule in RULES.values())]


def rule_documents() -> Iterator[str]:
    rng, words, rules = random.Random(SEED), training_words(), list(RULES.values())
    size = 0
    while size < RULE_BYTES:
        rule = rng.choice(rules)
        text = "".join(
            f"{word}={rule(word)}\n" for word in rng.sample(words, rng.randint(*LINES_PER_DOCUMENT))
        )
        size += len(text)
        yield text


def prose_documents() -> Iterator[str]:
    """Runs of paragraphs without the held-out words. A paragraph that the manual repeats comes once."""
    held_out = set(held_out_words())
    paragraphs = dict.fromkeys(
        " ".join(part.split()) for name in sorted(topics) for part in topics[name].split("\n\n")
    )
    budget = RULE_BYTES * PROSE_SHARE / (1 - PROSE_SHARE)
    text = ""
    for paragraph in paragraphs:
        words = [word for word in paragraph.split() if held_out.isdisjoint(_LETTERS.findall(word.lower()))]
        text += " ".join(words) + "\n" if words else ""
        if len(text) >= PROSE_DOCUMENT_BYTES:
            budget -= len(text.encode())
            if budget < 0:
                return
            yield text
            text = ""


@functools.cache
def documents() -> list[str]:
    """The same on every call, for one version of Python."""
    texts = [*rule_documents(), *prose_documents()]
    random.Random(SEED).shuffle(texts)
    return texts
