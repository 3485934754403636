"""The headline scores of some runs, as a table for the terminal."""

import math
import shutil
from collections.abc import Collection, Iterable, Sequence

from lmscale.results import RunSummary, Score

GAP = "  "


def print_scores(summaries: Sequence[RunSummary]) -> None:
    """A row for each headline score, a column for each run. Too many runs get a row each, or further tables."""
    runs = {run.name: {_key(s): s for s in run.scores if _is_headline(s)} for run in summaries}
    rows = {key: score for scores in runs.values() for key, score in scores.items()}
    labels = [
        ["task", *(_task(score, rows.values()) for score in rows.values())],
        ["shots", *("" if score.shots is None else str(score.shots) for score in rows.values())],
        ["metric", *(score.metric for score in rows.values())],
        ["baseline", *(_shared_baseline([own[key] for own in runs.values() if key in own]) for key in rows)],
    ]
    cells = [[name, *(_cell(scores.get(key)) for key in rows)] for name, scores in runs.items() if scores]
    room = shutil.get_terminal_size((110, 24)).columns
    tables: list[list[list[str]]] = []
    for column in cells:
        if not tables or len(_lines([*tables[-1], column])[0]) > room:
            tables.append(list(labels))
        tables[-1].append(column)
    shown = [_lines(columns, left=(0, 2)) for columns in tables]
    if len(tables) > 1 and len(cells) > len(rows):
        heads = [label for label in labels[:3] if any(label[1:])]
        turned = _lines(list(zip(*heads, *cells, labels[3], strict=True)), left=(0,))
        shown = [turned] if len(turned[0]) <= room else shown
    for lines in shown:
        print("", *map(str.rstrip, lines), sep="\n")
    for run in summaries:
        if run.status in ("diverged", "failed"):
            print(f"{run.name} {run.status}: {run.reason}")


def _shared_baseline(scores: Sequence[Score]) -> str:
    shown = {_number(score.baseline) for score in scores}
    return shown.pop() if len(shown) == 1 else "varies"


def _is_headline(score: Score) -> bool:
    return score.primary or score.metric == "val_loss"


def _key(score: Score) -> tuple[str, int | None, str, str]:
    return score.task, score.shots, score.metric, score.protocol


def _task(score: Score, shown: Iterable[Score]) -> str:
    """With its protocol, if the table has several."""
    mixed = len({other.protocol for other in shown} - {""}) > 1
    return f"{score.task} ({score.protocol})" if mixed and score.protocol else score.task


def _lines(columns: Sequence[Sequence[str]], left: Collection[int] = ()) -> list[str]:
    """`left` numbers the columns that are aligned to the left."""
    padded = [
        [(str.ljust if number in left else str.rjust)(cell, max(map(len, column))) for cell in column]
        for number, column in enumerate(columns)
    ]
    return [GAP.join(cells) for cells in zip(*padded, strict=True)]


def _cell(score: Score | None) -> str:
    if score is None:
        return "-"
    has_error = score.stderr is not None and math.isfinite(score.stderr)
    return _number(score.value) + (f" ± {_number(score.stderr)}" if has_error else "")


def _number(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:.4f}" if abs(value) < 10 else f"{value:.2f}" if abs(value) < 1e6 else f"{value:.2e}"
