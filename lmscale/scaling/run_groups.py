"""Which runs of a table differ in a setting, and so must not share a law."""

from collections.abc import Mapping, Sequence

from lmscale.data.cells import fold
from lmscale.data.numbers import parse_number
from lmscale.errors import UserError

DATA_COLUMNS = ("data", "dataset", "dataset_name", "corpus", "tokenizer")


def setting_value(column: str, text: str) -> str | float:
    """The same for 0.001, 1e-3 and 0,001."""
    if fold(column) in DATA_COLUMNS:  # names, so 2023.1 is not 2023.10
        return fold(text)
    try:
        return parse_number(text, "")
    except UserError:
        return fold(text)


def spelt_alike(column: str, texts: Sequence[str]) -> list[str]:
    """Each value as it is first spelt."""
    firsts: dict[str | float, str] = {}
    spelt = {
        text: firsts.setdefault(setting_value(column, text), fold(text)) for text in dict.fromkeys(texts)
    }
    return [spelt[text] for text in texts]


def separating(
    columns: Mapping[str, Sequence[str]], sizes: Sequence[tuple[float, float]], chosen: Sequence[str]
) -> tuple[list[str], list[str]]:
    """The `chosen` columns and those of swept settings, and what to tell the user about the others.

    A column is a swept setting if its values recur and it differs between runs of one size and length.
    """
    found, unused = [], []
    runs = list(zip(sizes, *(columns[key] for key in chosen), strict=True))
    for key, values in columns.items():
        if key in chosen or "seed" in fold(key) or len(set(values)) == 1:
            continue
        tells_apart = len(set(zip(runs, values, strict=True))) > len(set(runs))
        recurs = 2 * len(set(values)) <= len(values)
        if fold(key) in DATA_COLUMNS or (recurs and tells_apart):
            found.append(key)
        elif recurs or tells_apart:
            unused.append(key)
    notes = []
    if found:
        notes.append(
            f"Runs that differ in {', '.join(found)} are fitted separately. "
            "To pool them, list the column in --config.columns.ignore."
        )
    if unused:
        notes.append(
            f"Runs are pooled although they differ in {', '.join(unused)}. "
            "To fit them separately, list the column in --config.columns.group."
        )
    return [*chosen, *found], notes
