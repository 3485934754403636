"""IsoFLOP curves and the best size for a budget, as in Chinchilla's Figures 1 and 3."""

from collections.abc import Iterator, Sequence
from typing import Any

import matplotlib
import numpy as np

from lmscale.report import notation, style
from lmscale.report.fits import Family, Fits
from lmscale.report.law_plots import BAND, draw_band, loss_label, span
from lmscale.report.style import Plot
from lmscale.report.sweep import Sweep
from lmscale.scaling.analysis import APPROACHES

MINIMUM: dict[str, Any] = {"marker": "D", "markersize": 6, "mfc": "white", "mew": 1.4, "linestyle": ""}
MAX_BUDGETS = 12
LOOKS = {
    "chinchilla": (style.PALETTE[4], "-", ""),
    "isoflop": (style.PALETTE[0], "--", "D"),
    "envelope": (style.PALETTE[1], ":", "s"),
}


def optimum_plots(sweep: Sweep, fits: Fits) -> Iterator[Plot]:
    counted = f"Parameters: {fits.parameter_count}."
    if families := [family for family in fits.families if family.analysis.isoflops]:
        yield _isoflop_curves(sweep, families, counted)
    if families := [family for family in fits.families if family.allocations]:
        yield _best_size(families, counted)


def _isoflop_curves(sweep: Sweep, families: Sequence[Family], counted: str) -> Plot:
    def level(flops: float) -> float:
        return float(f"{flops:.2g}")

    levels = sorted({level(budget.flops) for family in families for budget in family.analysis.isoflops})
    colours = dict(
        zip(levels, matplotlib.colormaps["plasma"](np.linspace(0, 0.85, len(levels))), strict=True)
    )
    figure, axes = style.panels([family.name for family in families], share_y=True)
    for ax, family in zip(axes, families, strict=False):
        for budget in family.analysis.isoflops:
            colour, sizes = colours[level(budget.flops)], [point.params for point in budget.points]
            x = np.geomspace(min(sizes), max(sizes), 50)
            ax.plot(x, budget.parabola(np.log(x)), "-" if budget.params else ":", color=colour, linewidth=1.2)
            ax.plot(sizes, [point.value for point in budget.points], "o", color=colour, markersize=4)
            if budget.params:
                ax.plot(budget.params, budget.parabola(np.log(budget.params)), color=colour, **MINIMUM)
        style.log_axis(ax, "x", notation.count)
    style.label(axes, "Parameters", loss_label(sweep))
    listed = levels[:: -(-len(levels) // MAX_BUDGETS)]
    legend = [style.key(f"{notation.scientific(c)} FLOPs", color=colours[c], marker="o") for c in listed]
    legend.append(style.key("best size", color=style.INK, **MINIMUM))
    if any(budget.params is None for family in families for budget in family.analysis.isoflops):
        legend.append(style.key("unbracketed", color=style.INK, linestyle=":"))
    caption = f"Runs of equal compute, and a parabola in log size through each budget. {counted}"
    return style.finish(figure, legend, "isoflop", "IsoFLOP curves", caption)


def _best_size(families: Sequence[Family], counted: str) -> Plot:
    figure, axes = style.panels([family.name for family in families], share_y=True)
    for ax, family in zip(axes, families, strict=False):
        analysis = family.analysis
        flops = span(analysis.points, "flops", 100)
        runs = [p.flops for p in analysis.points], [p.params for p in analysis.points]
        ax.plot(*runs, ".", color="#c4c4c4", markersize=4, zorder=0.9)
        for approach in filter(analysis.laws.__contains__, APPROACHES):
            colour, line, marker = LOOKS[approach]
            draw_band(ax, flops, analysis.best_size(approach, flops), colour, linestyle=line, linewidth=1.4)
            if marker:
                optima = analysis.laws[approach].points
                ax.plot([p.flops for p in optima], [p.params for p in optima], marker, color=colour, ms=4)
    for ax in axes:
        style.log_axis(ax, "x", notation.scientific)
        style.log_axis(ax, "y", notation.count)
    style.label(axes, style.COMPUTE, "Parameters")
    legend = [
        style.key(APPROACHES[approach], color=colour, linestyle=line, marker=marker)
        for approach, (colour, line, marker) in LOOKS.items()
        if any(approach in family.analysis.laws for family in families)
    ]
    legend.append(style.key("runs", color="#c4c4c4", marker=".", linestyle=""))
    caption = f"The size that reaches the lowest loss for a budget, by each approach. {counted} {BAND}"
    return style.finish(figure, legend, "best_size", "The best size for a budget", caption)
