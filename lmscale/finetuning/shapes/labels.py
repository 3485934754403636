"""Names of classes and tags, which match whatever their letter case."""

from collections.abc import Callable, Iterable, Sequence

from lmscale.data.delimited import fold
from lmscale.errors import UserError

MOST_LABELS = 2000


def distinct(labels: Iterable[str]) -> tuple[str, ...]:
    """Sorted, with whole numbers by their value."""
    spelt = {fold(label): label for label in sorted(set(labels))}
    if len(spelt) > MOST_LABELS:
        raise UserError(
            f"There are {len(spelt):,} different labels; the limit is {MOST_LABELS:,}. "
            "Check columns.label, or set task=number or task=text."
        )
    return tuple(spelt[name] for name in sorted(spelt, key=lambda name: (name.isdecimal() * len(name), name)))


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
