"""GPT-3's arithmetic and word scrambling. Generated here; the harness protocol reads the released items."""

import collections
import functools
import operator
import random
import re
from collections.abc import Callable, Iterator
from pydoc_data.topics import topics

from lmscale.evaluation.matching import VERBATIM
from lmscale.evaluation.methods import Continue, Generate
from lmscale.evaluation.task import Form, Item, Row, Task, open_answer
from lmscale.evaluation.tasks.sources import Generated, Hub, Local, Published

SUMS = 2000
WORDS = 10_000

_OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
_SPOKEN = {"+": "plus", "-": "minus", "*": "times"}

Sum = Callable[[random.Random], tuple[str, int]]
Scramble = Callable[[str, random.Random], str]


def _item(row: Row) -> Item:
    words = re.sub("[QA]:", "", row["context"]) + row["completion"]
    return open_answer(row["context"], [row["completion"].strip()], text=words)


def _two_numbers(digits: int, sign: str, rng: random.Random) -> tuple[str, int]:
    a, b = rng.randrange(10**digits), rng.randrange(10**digits)
    return f"{a} {_SPOKEN[sign]} {b}", _OPERATIONS[sign](a, b)


def _three_digits(rng: random.Random) -> tuple[str, int]:
    (a, b, c), (first, second) = rng.choices(range(10), k=3), rng.choices("+-*", k=2)
    return f"({a} {first} {b}) {second} {c}", _OPERATIONS[second](_OPERATIONS[first](a, b), c)


def _released_sum(row: Row) -> Item:
    question = row["context"].strip().replace("\n\nA:", "\nAnswer:").replace("Q:", "Question:")
    return open_answer(question, [row["completion"]], gap="", text=_item(row).text)


def _arithmetic(short: str, file: str, draw: Sum) -> Task:
    def rows() -> Iterator[Row]:
        rng = random.Random(short)
        for question, answer in (draw(rng) for _ in range(SUMS)):
            yield {"context": f"\n\nQ: What is {question}?\n\nA:", "completion": f" {answer}"}

    released = Published(
        Hub("EleutherAI/arithmetic", f"data/{file}.jsonl", None), Local("gpt3_arithmetic", f"{file}.jsonl")
    )
    return Task(
        f"arithmetic_{short}",
        Generated(rows),
        Form(_item, Generate((VERBATIM,), max_tokens=10), separator=""),
        Form(_released_sum, Continue(), data=released),
        generated=True,
    )


ARITHMETIC = [
    *(
        _arithmetic(
            f"{digits}d{name[0]}", f"{word}_digit_{name}", functools.partial(_two_numbers, digits, sign)
        )
        for digits, word in enumerate(("two", "three", "four", "five"), 2)
        for name, sign in (("addition", "+"), ("subtraction", "-"))
    ),
    _arithmetic("2dm", "two_digit_multiplication", functools.partial(_two_numbers, 2, "*")),
    _arithmetic("1dc", "single_digit_three_ops", _three_digits),
]


@functools.cache
def _common_words() -> list[str]:
    """From Python's manual, the only English that every installation has."""
    counts = collections.Counter(re.findall(r"\b[a-z]{5,14}\b", " ".join(topics.values())))
    return sorted(word for word, _ in counts.most_common(WORDS))


def _cycled(word: str, rng: random.Random) -> str:
    cut = rng.randrange(1, len(word))
    return word[cut:] + word[:cut]


def _shuffled_inside(kept: int, word: str, rng: random.Random) -> str:
    inside = word[kept:-kept]
    while word[kept:-kept] == inside and len(set(inside)) > 1:
        inside = "".join(rng.sample(inside, len(inside)))
    return word[:kept] + inside + word[-kept:]


def _with_symbols(word: str, rng: random.Random) -> str:
    return "".join(letter + rng.choice(" .!/") for letter in word[:-1]) + word[-1]


def _released_word(row: Row) -> Item:
    # The harness compares the output with the completion as it is, leading space included.
    return open_answer(row["context"], [row["completion"]])


def _scrambling(name: str, file: str, scramble: Scramble) -> Task:
    def rows() -> Iterator[Row]:
        rng, words = random.Random(name), _common_words()
        for word in rng.sample(words, len(words)):
            if (scrambled := scramble(word, rng)) != word:
                yield {"context": f"\n{scrambled} =", "completion": f" {word}"}

    released = Published(
        Hub("EleutherAI/unscramble", "validation", None, file),
        Local("gpt3_word_scrambling", f"{file}.jsonl"),
        declared_test=True,
    )
    description = "Please unscramble the letters into a word, and write that word:\n"
    return Task(
        name,
        Generated(rows),
        Form(_item, Generate((VERBATIM,), max_tokens=18), description, separator=""),
        Form(_released_word, Generate.greedy((VERBATIM,), extract=str), data=released),
        generated=True,
    )


SCRAMBLING = [
    _scrambling("cycle_letters", "cycle_letters_in_word", _cycled),
    _scrambling("anagrams1", "mid_word_1_anagrams", functools.partial(_shuffled_inside, 1)),
    _scrambling("anagrams2", "mid_word_2_anagrams", functools.partial(_shuffled_inside, 2)),
    _scrambling("random_insertion", "random_insertion_in_word", _with_symbols),
    _scrambling("reversed_words", "reversed_words", lambda word, rng: word[::-1]),
]

TASKS = [*ARITHMETIC, *SCRAMBLING]
