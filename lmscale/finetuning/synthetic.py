"""Two tasks that need no files, made of the built-in corpus's puzzles. Their dev sets have unseen words."""

import random
from collections.abc import Callable, Iterator, Sequence

from lmscale.data import builtin
from lmscale.evaluation.task import Row

SIZES = {"train": 4096, "dev": 512}


def _lines(rng: random.Random, words: Sequence[str], rule: str) -> str:
    return "".join(f"{word}={builtin.RULES[rule](word)}\n" for word in rng.sample(words, 2))


def which_rule(rng: random.Random, words: Sequence[str]) -> Row:
    rule = rng.choice(list(builtin.RULES))
    return {"text": _lines(rng, words, rule), "label": rule}


def same_rule(rng: random.Random, words: Sequence[str]) -> Row:
    same = rng.random() < 0.5
    rule, other = rng.sample(list(builtin.RULES), 2)
    texts = _lines(rng, words, rule), _lines(rng, words, rule if same else other)
    return {"text": texts[0], "text_pair": texts[1], "label": "same" if same else "different"}


def rows(make: Callable[[random.Random, Sequence[str]], Row], split: str) -> Iterator[tuple[str, Row]]:
    rng, words = (
        random.Random(split),
        builtin.training_words() if split == "train" else builtin.held_out_words(),
    )
    return ((f"generated row {number + 1}", make(rng, words)) for number in range(SIZES[split]))
