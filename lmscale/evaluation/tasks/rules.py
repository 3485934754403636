"""The built-in corpus's word rules, on words that it never shows."""

import functools
import random
from collections.abc import Callable

from lmscale.data import builtin
from lmscale.evaluation.methods import Continue
from lmscale.evaluation.task import Form, Item, Row, Task
from lmscale.evaluation.tasks.sources import Generated


def _rows(rule: Callable[[str], str]) -> list[Row]:
    words = builtin.held_out_words()
    # Shuffled, so that the first N words are a fair sample.
    return [{"word": word, "answer": rule(word)} for word in random.Random(0).sample(words, len(words))]


def _item(row: Row) -> Item:
    return Item(f"{row['word']}=", (row["answer"],), gap="", text=row["word"])


TASKS = [
    Task(
        f"rule_{name}",
        Generated(functools.partial(_rows, rule)),
        Form(_item, Continue(suffix="\n"), separator="\n"),
        synthetic=True,
        generated=True,
    )
    for name, rule in builtin.RULES.items()
]
