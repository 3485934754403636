"""Fitted laws with their bands, beside the runs."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from lmscale.report import notation, style
from lmscale.report.fits import Family, Fits
from lmscale.report.style import Plot
from lmscale.report.sweep import Sweep, group_by
from lmscale.scaling.laws import Law
from lmscale.scaling.points import Point

BAND = "Bands: 95% bootstrap intervals."
REACH = 10  # how far beyond the runs a law is drawn


def law_plots(sweep: Sweep, fits: Fits) -> Iterator[Plot]:
    if families := [family for family in fits.families if _frontiers(family)]:
        yield _frontier(sweep, families)
    if family := fits.leading:
        yield from _kaplan(sweep, family, fits.parameter_count)
        yield from _score_forecasts(family)


def loss_label(sweep: Sweep) -> str:
    return "Loss" if sweep.table else style.LOSS


def span(points: Sequence[Point], field: str, beyond: float = REACH) -> np.ndarray:
    values = [getattr(point, field) for point in points]
    return np.geomspace(min(values) / 1.3, max(values) * beyond, 60)


def draw_band(ax: Axes, x: np.ndarray, draws: np.ndarray, colour: Any, **look: Any) -> None:
    """The band leaves the axes' limits alone, so that a wide one cannot squash the runs."""
    ax.plot(x, draws[0], color=colour, zorder=2, **look)
    low, high = np.nanpercentile(draws[1:].clip(-1e100, 1e100), [2.5, 97.5], axis=0)
    limits = ax.dataLim.frozen()
    ax.fill_between(x, low, high, color=colour, alpha=0.15, linewidth=0, zorder=1)
    ax.dataLim.set(limits)


def _draw_runs(
    ax: Axes, points: Sequence[Point], field: str, colours: style.SizeColours, held: Sequence[Point]
) -> None:
    x, y = [getattr(p, field) for p in points], [p.value for p in points]
    area = 36 if len(points) < 40 else 14
    ax.scatter(x, y, area, [colours(p.size) for p in points], edgecolors="white", linewidths=0.4, zorder=3)
    for point in held:
        ax.plot(getattr(point, field), point.value, color=colours(point.size), **style.HELD_OUT)


def _held_out_key(laws: Iterable[Law | None]) -> list[Any]:
    shown = any(law.forecasts for law in laws if law)
    return [style.key("held out", color="white", **style.HELD_OUT)] if shown else []


FRONTIERS: dict[str, tuple[str, dict[str, Any]]] = {
    "chinchilla": ("best split of compute (Chinchilla)", {"colour": style.PALETTE[4], "linestyle": "-"}),
    "gpt4": ("power law with a floor (GPT-4)", {"colour": style.PALETTE[0], "linestyle": "--"}),
    "kaplan_compute": ("power law (Kaplan)", {"colour": "#555555", "linestyle": ":"}),
}


def _frontiers(family: Family) -> dict[str, Callable[[np.ndarray], np.ndarray]]:
    analysis = family.analysis
    return {
        name: analysis.best_loss if name == "chinchilla" else analysis.laws[name].draws
        for name in FRONTIERS
        if name in analysis.laws
    }


def _frontier(sweep: Sweep, families: Sequence[Family]) -> Plot:
    figure, axes = style.panels([family.name for family in families], share_y=True)
    colours = style.SizeColours(sweep.sizes)
    for ax, family in zip(axes, families, strict=False):
        points, held = family.analysis.points, family.analysis.held_out
        flops = span([*points, *held], "flops", 2 if held else REACH)
        for name, draws in _frontiers(family).items():
            draw_band(ax, flops, draws(flops), linewidth=1.3, **FRONTIERS[name][1])
        _draw_runs(ax, points, "flops", colours, held)
    for ax in axes:
        style.log_axis(ax, "x", notation.scientific)
        style.log_axis(ax, "y", notation.number)
    style.label(axes, style.COMPUTE, loss_label(sweep))
    shown = {p.size for family in families for p in (*family.analysis.points, *family.analysis.held_out)}
    legend = colours.explain(figure, shown) + _held_out_key(
        law for family in families for law in family.analysis.laws.values()
    )
    legend += [
        style.key(text, color=look["colour"], linestyle=look["linestyle"])
        for name, (text, look) in FRONTIERS.items()
        if any(name in family.analysis.laws for family in families)
    ]
    caption = f"Dots: final losses. Power laws are fitted to the best run at each compute. {BAND}"
    return style.finish(figure, legend, "frontier", "The compute frontier", caption)


def _kaplan(sweep: Sweep, family: Family, parameter_count: str) -> Iterator[Plot]:
    """Kaplan's Figure 1. Its panel for compute is the frontier plot."""
    wanted = {"kaplan_params": ("N", "Parameters"), "kaplan_tokens": ("D", "Training tokens")}
    laws = {name: law for name, law in family.analysis.laws.items() if name in wanted}
    if not laws:
        return
    figure, axes = style.panels([_held_equal(law) for law in laws.values()])
    colours, shown = style.SizeColours(sweep.sizes), set()
    for ax, (name, law) in zip(axes, laws.items(), strict=True):
        (symbol, label), (field,) = wanted[name], law.form.variables
        held = [forecast.point for forecast in law.forecasts]
        x = span([*law.points, *held], field, 2)
        draw_band(ax, x, law.draws(x), "#555555", linewidth=1.2)
        _draw_runs(ax, law.points, field, colours, held)
        shown |= {point.size for point in (*law.points, *held)}
        scale, exponent = (estimate.value for estimate in law.coefficients.values())
        formula = f"$L = (${notation.scientific(scale)}$\\,/\\,{symbol})^{{{exponent:.3f}}}$"
        ax.text(0.97, 0.95, formula, transform=ax.transAxes, ha="right", va="top", parse_math=True)
        style.log_axis(ax, "x", notation.count)
        style.log_axis(ax, "y", notation.number)
        ax.set_xlabel(f"{label}, {symbol}")
    axes[0].set_ylabel(loss_label(sweep))
    legend = colours.explain(figure, shown) + _held_out_key(laws.values())
    caption = f"{_for_runs(family)}Parameters: {parameter_count}. {BAND}"
    yield style.finish(figure, legend, "power_laws", "Kaplan's power laws", caption)


def _held_equal(law: Law) -> str:
    first = law.points[0]
    if law.form.variables == ("params",):
        return f"At {notation.count(first.tokens)} tokens"
    return f"At {notation.count(first.params)} parameters"


def _for_runs(family: Family) -> str:
    return f"For the runs with {family.name}. " if family.name else ""


def _score_forecasts(family: Family) -> Iterator[Plot]:
    """The GPT-4 report's Figure 2, for each task at the most demonstrations that have a law."""
    by_task = group_by([score for score in family.scores if score.law], lambda score: score.task)
    shown = [max(own, key=lambda score: score.shots or 0) for own in by_task.values()]
    if not shown:
        return
    figure, axes = style.panels([f"{s.task.title(by_task)}, {notation.shots(s.shots)}" for s in shown], True)
    look: dict[str, Any] = {"color": style.PALETTE[0]}
    for ax, score in zip(axes, shown, strict=False):
        assert score.law
        law, held = score.law, [forecast.point for forecast in score.law.forecasts]
        flops = span([*law.points, *held], "flops", 2 if held else REACH)
        draw_band(ax, flops, 100 * law.draws(flops), style.PALETTE[0], linewidth=1.2)
        ax.plot([p.flops for p in law.points], [100 * p.value for p in law.points], "o", **look)
        ax.plot([p.flops for p in held], [100 * p.value for p in held], **look, **style.HELD_OUT)
        style.draw_chance(ax, 100 * score.chance)
        ax.set_ylim(-2, 102)
        style.log_axis(ax, "x", notation.scientific)
    style.label(axes, style.COMPUTE, "Score (%)")
    legend = [style.key("runs", marker="o", linestyle="", **look), style.key("forecast", **look)]
    legend += [style.key("chance", **style.CHANCE), *_held_out_key(score.law for score in shown)]
    caption = f"{_for_runs(family)}Fitted to the run with the lowest loss at each compute. {BAND}"
    yield style.finish(figure, legend, "score_forecasts", "Forecasts of task scores", caption)
