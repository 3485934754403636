"""Builds results.csv, the plots, fit.json and report.html from a workdir's files alone."""

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING

from etils import epath

from lmscale import files, results
from lmscale.report import fit_file, table
from lmscale.report.fits import Fits, fit_sweep
from lmscale.report.settings import ReportSettings
from lmscale.report.sweep import Sweep, read_sweep

if TYPE_CHECKING:
    from lmscale.report.style import Plot

__all__ = ["ReportSettings", "build_report", "write_report"]

log = logging.getLogger(__name__)


def build_report(workdir: epath.PathLike) -> None:
    sweep = read_sweep(epath.Path(workdir))
    if not sweep.table:  # first, so that the scores are saved whatever becomes of the rest
        finished = [run for run in results.read_summaries(sweep.workdir) if run.status == "finished"]
        files.write_atomically(sweep.workdir / "results.csv", table.results_csv(finished))
    write_report(sweep, fit_sweep(sweep.pretraining))


def write_report(sweep: Sweep, fits: Fits) -> None:
    from lmscale.report import (
        law_plots,
        loss_plots,
        optimum_plots,
        page,
        progress_plots,
        run_plots,
        score_plots,
        style,
        transfer_plots,
    )

    for name in fits.unknown_holdouts:
        log.warning("report.holdout names %s, which is no run or size in %s.", name, sweep.workdir)
    if fits.fitted:
        results.write_versioned(sweep.workdir / "fit.json", fit_file.content(fits))
    else:
        (sweep.workdir / "fit.json").unlink(missing_ok=True)

    with style.house_style():
        measured, family = [], sweep.pretraining
        if not sweep.table:
            measured += [*score_plots.score_plots(family), *loss_plots.against_compute(family)]
            measured += [*loss_plots.against_settings(family), *progress_plots.scores_during_training(family)]
            others = [run for run in sweep.finished if not run.from_scratch]
            measured = [*transfer_plots.scores_against_pretraining(sweep), *measured]
            measured += run_plots.scores_by_run(others) if sweep.experiment.job != "lineage" else ()
            measured += run_plots.requested_curves(sweep)
        fitted = [*optimum_plots.optimum_plots(family, fits), *law_plots.law_plots(family, fits)]
    _write_plots(sweep.workdir / "plots", [*measured, *fitted])
    files.write_atomically(sweep.workdir / "report.html", page.render(sweep, fits, measured, fitted))


def _write_plots(folder: epath.Path, plots: Sequence["Plot"]) -> None:
    """Also removes plots that an earlier report drew and this one does not; the user's own files stay."""
    contents = {f"{plot.name}.png": plot.png for plot in plots} | {f"{p.name}.pdf": p.pdf for p in plots}
    index = folder / ".drawn.json"
    earlier = files.read_json(index, "Delete it.") if index.exists() else []
    for path in list(folder.iterdir()) if earlier else ():
        if path.name in earlier and path.name not in contents:
            path.unlink(missing_ok=True)
    for name, content in contents.items():
        files.write_atomically(folder / name, content)
    if contents or earlier:
        files.write_json(index, sorted(contents))
