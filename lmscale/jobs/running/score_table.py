"""The headline scores of some runs, as a table for the terminal."""

import math
import shutil
from collections.abc import Callable, Iterable, Sequence

from lmscale.results import RunSummary, Score

GAP = "  "


def print_scores(summaries: Sequence[RunSummary]) -> None:
    """A row for each headline score, a column for each run. Runs that do not fit go into further tables."""
    runs = {run.name: {_key(s): s for s in run.scores if _is_headline(s)} for run in summaries}
    rows = {key: score for scores in runs.values() for key, score in scores.items()}
    labels = [
        _column("task", [_task(score, rows.values()) for score in rows.values()], str.ljust),
        _column("shots", ["" if score.shots is None else str(score.shots) for score in rows.values()]),
        _column("metric", [score.metric for score in rows.values()], str.ljust),
        _column(
            "baseline", [_shared_baseline([own[key] for own in runs.values() if key in own]) for key in rows]
        ),
    ]
    room = shutil.get_terminal_size((110, 24)).columns
    tables: list[list[list[str]]] = []
    for name, scores in runs.items():
        if scores:
            column = _column(name, [_cell(scores.get(key)) for key in rows])
            if not tables or len(GAP.join(each[0] for each in [*tables[-1], column])) > room:
                tables.append(list(labels))
            tables[-1].append(column)
    for columns in tables:
        print("", *(GAP.join(cells).rstrip() for cells in zip(*columns, strict=True)), sep="\n")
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


def _column(title: str, cells: list[str], align: Callable[[str, int], str] = str.rjust) -> list[str]:
    width = max(map(len, [title, *cells]))
    return [align(cell, width) for cell in [title, *cells]]


def _cell(score: Score | None) -> str:
    if score is None:
        return "-"
    has_error = score.stderr is not None and math.isfinite(score.stderr)
    return _number(score.value) + (f" ± {_number(score.stderr)}" if has_error else "")


def _number(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:.4f}" if abs(value) < 10 else f"{value:.2f}" if abs(value) < 1e6 else f"{value:.2e}"
