"""results.csv: every final score of every finished run, unrounded."""

import csv
import io
from collections.abc import Sequence

from lmscale.results import RunSummary

COLUMNS = (
    *("run", "params", "tokens", "flops", "task", "shots", "metric", "value", "stderr", "baseline", "seed"),
    *("protocol", "size", "params_no_embedding", "precision", "items", "shots_used", "primary", "synthetic"),
    *("truncated", "max_tokens", "epochs", "job", "objective"),
)


def results_csv(runs: Sequence[RunSummary]) -> str:
    swept = sorted({name for run in runs for name in run.variant} - set(COLUMNS))
    output = io.StringIO()
    writer = csv.writer(output)
    writer.writerow(map(_cell, [*COLUMNS, *swept]))
    for run in runs:
        for score in run.scores:
            row = {**run.variant, **vars(run), **vars(score), "run": run.name}
            writer.writerow([_cell(row[c]) for c in COLUMNS] + [_cell(run.variant.get(c)) for c in swept])
    return output.getvalue()


def _cell(value: object) -> object:
    """A leading apostrophe keeps a spreadsheet from running text as a formula."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value
