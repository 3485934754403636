"""Names of classes and tags, which match whatever their letter case."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from lmscale.data.cells import fold
from lmscale.errors import UserError

MOST_LABELS = 2000
CHUNK_TAG = re.compile("O|[BIESLU]-.+")


def distinct(labels: Iterable[str]) -> tuple[str, ...]:
    """Sorted, with whole numbers by their value."""
    counts = Counter(labels)

    def merit(label: str) -> tuple[int, bool, str]:
        """Entities are scored by their tags' spelling, so one stray b-per must not set that of all."""
        as_tag = counts[label] if CHUNK_TAG.fullmatch(label) else 0
        return as_tag, unicodedata.is_normalized("NFKC", label), label

    def place(label: str) -> tuple[int, str]:
        return label.isdecimal() * len(label), " ".join(label.split()).casefold()

    spelt = {fold(label): label for label in sorted(counts, key=merit)}
    if len(spelt) > MOST_LABELS:
        raise UserError(
            f"There are {len(spelt):,} different labels; the limit is {MOST_LABELS:,}. "
            "Check columns.label, or set task=number or task=text."
        )
    return tuple(sorted(spelt.values(), key=place))


def speller(labels: Sequence[str], numbered: Sequence[str]) -> Callable[[str, str], str]:
    """Takes a file's label and its place. Numbers stand for the `numbered` only if no label is itself one."""
    known = {fold(label): label for label in labels}
    if not any(name.isdecimal() for name in known):
        known |= {str(index): known[fold(name)] for index, name in enumerate(numbered) if fold(name) in known}

    def spell(label: str, place: str) -> str:
        if fold(label) not in known:
            raise UserError(
                f"{place}: the label {label[:40]!r} is none of {', '.join(labels)[:200]}. "
                "Correct it, or name all labels, in the order of the head's outputs, with --config.labels."
            )
        return known[fold(label)]

    return spell
