"""A toy task with a known truth: write a word in capitals.

Most demonstrations follow one of the built-in corpus's other rules, so imitation cannot solve it, not even
greedily. The preferences favour the right answer.
"""

import random
from collections.abc import Sequence

from lmscale.alignment.records import Kind, Record
from lmscale.data import builtin

DEMONSTRATED = {"upper": 0.3, "copy": 0.4, "first_letter": 0.15, "last_letter": 0.15}
SHUFFLES = 4  # made-up words for each real one, so that copying is easier than remembering


def task_score(prompts: Sequence[str], answers: Sequence[str]) -> list[float]:
    pairs = zip(prompts, answers, strict=True)
    return [float(answer == prompt.removesuffix("=").upper() + "\n") for prompt, answer in pairs]


def records(kind: Kind, held_out: bool) -> list[Record]:
    rng = random.Random(builtin.SEED)
    words = builtin.held_out_words() if held_out else builtin.training_words()
    if not held_out:
        words = words + ["".join(rng.sample(word, len(word))) for word in words * SHUFFLES]

    def record(word: str) -> Record:
        if kind != "preferences":
            (rule,) = rng.choices(list(DEMONSTRATED), list(DEMONSTRATED.values()))
            return Record.of([f"{word}="], [builtin.RULES[rule](word) + "\n"])
        other_rule = builtin.RULES[rng.choice(list(DEMONSTRATED)[1:])](word)
        near_miss = rng.choice([word[:-1], word + word[-1], word[::-1], rng.choice(words)]).upper()
        answers = [f"{answer}\n" for answer in (word.upper(), near_miss, other_rule)]
        return Record.of([f"{word}="], answers, task_score([word] * len(answers), answers))

    return list(map(record, words))
