"""What a column of answers means, which only the whole file can tell."""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable

from lmscale.data.cells import fold, without_point
from lmscale.errors import UserError

Choices = list[tuple[str, str]]  # each one's field and text
Reading = Callable[[str, Choices], int | None]  # from an answer to the index of the choice that it names

SPREADSHEET_ERROR = re.compile(r"#(N/A|NAME\?|(DIV/0|VALUE|REF|NUM|NULL)!)", re.IGNORECASE)
_NO_LABEL = re.compile(rf"nan|n/a|null|-+|\?+|{SPREADSHEET_ERROR.pattern}", re.IGNORECASE)
_NUMBER = re.compile(r"[+-]?[0-9.,]+(e[+-]?[0-9]+)?")


def label_key(label: str) -> str:
    """Labels that share it are one."""
    return without_point(fold(label))


def check_classes(labels: Iterable[tuple[str, str]], fix: str) -> None:
    """Refuses a gap or a slip that would become a class of its own. Each label comes after its place."""
    counts, firsts = Counter[str](), dict[str, tuple[str, str]]()
    for place, label in labels:
        counts[key := label_key(label)] += 1
        firsts.setdefault(key, (place, label))
    words = [key for key in counts if not _NUMBER.fullmatch(key)]
    for key, (place, label) in firsts.items():
        bare, is_rare = key.strip(" .,;:\"'"), counts[key] * len(counts) < counts.total()
        # The hub's data sets mark an unlabelled row with -1.
        if (is_rare and _NO_LABEL.fullmatch(key) and "+" not in counts) or (
            key == "-1" and 50 * counts[key] < counts.total()
        ):
            fault = "looks like the mark of a row that has none"
        elif bare != key and bare in counts:
            fault = f"is nearly {firsts[bare][1][:40]!r}"
        elif words == [key] and counts[key] == 1 and len(counts) > 2:
            fault = "is the only one that is no number"
        else:
            continue
        raise UserError(f"{place}: the label {label[:40]!r} {fault}. Correct or remove such rows, or {fix}.")


def _index(answer: str, names: Iterable[str]) -> int | None:
    """The name as it is spelt or, failing that, nearly so."""
    names = list(names)
    if answer in names:
        return names.index(answer)
    keys, key = list(map(label_key, names)), label_key(answer)
    return keys.index(key) if key in keys else None


def by_text(answer: str, choices: Choices) -> int | None:
    return _index(answer, (text for _, text in choices))


_READINGS: dict[str, Reading] = {
    "the choice's text": by_text,
    "the choice's field": lambda answer, choices: _index(answer, (field for field, _ in choices)),
    "a letter": lambda answer, choices: _index(answer, (chr(ord("A") + n) for n in range(len(choices)))),
    "a number from 0": lambda answer, choices: _index(answer, map(str, range(len(choices)))),
    "a number from 1": lambda answer, choices: _index(answer, map(str, range(1, len(choices) + 1))),
}


def only_reading(rows: Iterable[tuple[str, tuple[str, Choices]]]) -> Reading:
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
