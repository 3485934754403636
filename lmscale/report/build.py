"""Builds results.csv, the plots, fit.json and report.html from a workdir's files alone."""

import base64
import html

from etils import epath

from lmscale import files
from lmscale.report import table
from lmscale.report.settings import ReportSettings
from lmscale.report.sweep import read_sweep

__all__ = ["ReportSettings", "build_report"]


def build_report(workdir: epath.Path) -> None:
    from lmscale.report import loss_plots, score_plots, style

    sweep = read_sweep(workdir)
    files.write_atomically(workdir / "results.csv", table.results_csv(sweep.finished))
    with style.house_style():
        plots = [*score_plots.score_plots(sweep), *loss_plots.loss_plots(sweep)]
    page = f"<!doctype html><meta charset=utf-8><pre>{html.escape(sweep.experiment.command)}</pre>"
    for plot in plots:
        files.write_atomically(workdir / "plots" / f"{plot.name}.png", plot.png)
        files.write_atomically(workdir / "plots" / f"{plot.name}.pdf", plot.pdf)
        page += f'<img width=640 src="data:image/png;base64,{base64.b64encode(plot.png).decode()}">'
    files.write_atomically(workdir / "report.html", page)
