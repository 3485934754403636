"""Fits scaling laws to anyone's table of runs."""

import dataclasses
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated

from etils import epath

from lmscale import files, results
from lmscale.errors import UserError
from lmscale.jobs.configuring.request import Request
from lmscale.report import notation
from lmscale.report.build import ReportSettings, write_report
from lmscale.report.fits import Family, Fits, fit_sweep
from lmscale.report.sweep import sweep_of_table
from lmscale.scaling import run_table
from lmscale.scaling.analysis import APPROACHES, TITLES
from lmscale.scaling.laws import Estimate, Forecast
from lmscale.scaling.run_table import Columns


@dataclass(frozen=True)
class Settings:
    table: Annotated[str, "A CSV, TSV, JSONL or Parquet file with a row for each run."] = ""
    columns: Annotated[Columns, "Which of the table's columns holds what."] = field(default_factory=Columns)
    where: Annotated[tuple[str, ...], "Conditions like dataset=c4 that a row must meet to be read."] = ()
    drop_highest: Annotated[int, "How many of the highest losses to leave out as outliers."] = 0
    report: Annotated[ReportSettings, "The report and its laws."] = field(default_factory=ReportSettings)

    def __post_init__(self) -> None:
        if not self.table:
            raise UserError("Name the table after a colon: --config=configs/fit.py:runs.csv")
        if self.drop_highest < 0:
            raise UserError(f"drop_highest cannot be negative: {self.drop_highest}.")
        if self.report.params != "total":
            raise UserError("A table has its own counts: choose one with columns.params, not report.params.")


def run(request: Request) -> None:
    settings, workdir = request.settings(Settings), request.workdir
    earlier = results.read_experiment(workdir)
    if (earlier and earlier.job != "fit") or results.read_summaries(workdir):
        raise UserError(f"{workdir} holds another experiment. Give another --workdir.")
    path = epath.Path(os.path.expanduser(settings.table))
    table = run_table.read(path, settings.columns, settings.where, settings.drop_highest)
    report = dataclasses.asdict(settings.report)
    experiment = results.Experiment("fit", request.command, notes=tuple(table.notes), report=report)
    sweep = sweep_of_table(workdir, experiment, table)
    fits = fit_sweep(sweep)
    if fits.unknown_holdouts:
        raise UserError(f"report.holdout names {fits.unknown_holdouts[0]!r}, which is no run of {path}.")
    if not fits.fitted:
        reason = (
            fits.families[0].analysis.refusals["kaplan_compute"] if fits.families else "All are held out."
        )
        raise UserError(
            " ".join([f"No law fits the {len(table.rows)} runs of {path}.", reason, *table.notes])
        )

    with files.locked(workdir):
        run_table.save(workdir, table)
        results.write_experiment(workdir, experiment)
        write_report(sweep, fits)
    print(*table.notes, *_summary(fits), f"\nReport: {workdir / 'report.html'}", sep="\n")


def _summary(fits: Fits) -> Iterator[str]:
    yield f"Parameters: {fits.parameter_count}. FLOPs: {fits.flop_count}. Brackets hold 95% intervals."
    if fits.left_out:
        listed = "; ".join(f"{run}, as {reason}" for run, reason in fits.left_out[:3])
        yield f"Left out ({len(fits.left_out)}): {listed}{'; the report has all' * (len(fits.left_out) > 3)}."
    for family in fits.families:
        yield from [f"\n== {family.name} =="] if family.name else []
        yield from _family_summary(family)


def _family_summary(family: Family) -> Iterator[str]:
    def written(estimate: Estimate) -> str:
        value, low, high = (notation.number(x or 0) for x in dataclasses.astuple(estimate))
        return f"{value} ({low} to {high})"

    def error(forecast: Forecast) -> str:
        return f"{forecast.point.name}: {notation.signed_percent(forecast.relative_error or 0)}"

    for name, law in family.analysis.laws.items():
        yield f"\n{TITLES[name]}: {law.form.formula}, {len(law.points)} points"
        yield from (f"  {symbol} = {written(estimate)}" for symbol, estimate in law.coefficients.items())
        yield from (f"  error when held out, {error(f)}" for f in (law.check, *law.forecasts) if f)
    if family.analysis.refusals:
        yield "\nNot fitted"
    yield from (f"  {TITLES[name]}: {reason}" for name, reason in family.analysis.refusals.items())
    if family.allocations:
        yield "\nBest size and tokens"
    for answer in family.allocations:
        params, tokens = notation.count(answer.params.value), notation.count(answer.tokens.value)
        approach = APPROACHES[answer.approach]
        yield f"  {answer.flops:g} FLOPs: {params} parameters, {tokens} tokens ({approach})"
