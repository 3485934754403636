"""Loss against compute, and against each setting that was swept."""

import math
import re
import statistics
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

from matplotlib.axes import Axes

from lmscale.report import curves, notation, style
from lmscale.report.style import Plot
from lmscale.report.sweep import Sweep, families, final_loss, group_by, is_number, split
from lmscale.results import RunSummary

BEST: dict[str, Any] = {"marker": "o", "markersize": 10, "mfc": "none", "mew": 1.2, "linestyle": ""}
DIVERGED: dict[str, Any] = {"marker": "x", "markersize": 6, "mew": 1.5, "linestyle": ""}


def against_compute(sweep: Sweep) -> Iterator[Plot]:
    """GPT-3's Figure 3.1."""
    found = {run.name: curve for run in sweep.runs if (curve := curves.training_curve(sweep, run))}
    ended = {run.name: (run.flops, loss) for run in sweep.finished if run.flops and (loss := final_loss(run))}
    shown = [run for run in sweep.runs if run.name in found or run.name in ended]
    if not shown:
        return
    groups = families(shown)
    figure, axes = style.panels(list(groups), share_y=len({run.objective for run in shown}) == 1)
    colours = style.SizeColours(sweep.sizes)
    for ax, runs in zip(axes, groups.values(), strict=False):
        for run in runs:
            if run.name in found:
                dot = "." if len(found[run.name][0]) == 1 else ""
                ax.plot(*found[run.name], color=colours(run.size), linewidth=1.2, alpha=0.85, marker=dot)
            if run.name in ended:
                ax.plot(*ended[run.name], "o", color=colours(run.size), mec="white", ms=7, zorder=3)
    for ax in axes:
        style.log_axis(ax, "x", notation.scientific)
        style.log_axis(ax, "y", notation.number)
    style.label(axes, style.COMPUTE, "Loss (nats per token)")
    legend = colours.explain(figure, {run.size for run in shown})
    caption = "Lines: training loss, averaged over neighbouring steps. Dots: final validation loss."
    yield style.finish(figure, legend, "loss_vs_compute", "Loss against compute", caption)


def against_settings(sweep: Sweep) -> Iterator[Plot]:
    runs = [
        run
        for run in sweep.runs
        if run.status == "diverged" or (run.status == "finished" and final_loss(run))
    ]
    # Loss against train.flops is the plot against compute.
    for setting in sorted(
        {name for run in runs for name in run.variant} - {"seed", "train.flops", "objective.name"}
    ):
        groups = split([run for run in runs if setting in run.variant], pooling=[setting])
        lines = [line for group in groups.values() for line in group_by(group, lambda r: r.size).values()]
        compares = any(len({repr(run.variant[setting]) for run in line}) > 1 for line in lines)
        if compares and any(run.status == "finished" for line in lines for run in line):
            yield _against_setting(sweep, setting, groups)


def _against_setting(sweep: Sweep, setting: str, groups: dict[str, list[RunSummary]]) -> Plot:
    runs = [run for group in groups.values() for run in group]
    values = [run.variant[setting] for run in runs]
    is_numeric = all(map(is_number, values))
    levels = sorted(set(values)) if is_numeric else sorted(set(map(str, values)))

    # Another corpus brings another tokenizer, and losses per token cannot be compared across those.
    per_byte = setting.startswith(("data.", "corpus"))
    metric = "val_bits_per_byte" if per_byte else "val_loss"

    def place(run: RunSummary) -> float:
        return run.variant[setting] if is_numeric else levels.index(str(run.variant[setting]))

    figure, axes = style.panels(list(groups), share_y=True)
    colours = style.SizeColours(sweep.sizes)
    for ax, group in zip(axes, groups.values(), strict=False):
        for row, (size, line) in enumerate(group_by(group, lambda run: run.size).items()):
            _draw_line(ax, dict(sorted(group_by(line, place).items())), metric, colours(size), row)
    for ax in axes:
        style.log_axis(ax, "y", notation.number)
        _setting_axis(ax, levels, is_numeric)
    style.label(axes, setting, "Validation loss (bits per byte)" if per_byte else style.LOSS)
    legend = colours.explain(figure, {run.size for run in runs})
    legend.append(style.key("lowest loss", color=style.INK, **BEST))
    caption = "Final validation loss, a line per size."
    caption += " Each run is validated on the text that its own settings give." if per_byte else ""
    if any(run.status == "diverged" for run in runs):
        legend.append(style.key("diverged", color=style.INK, **DIVERGED))
        caption += " Diverged runs are marked along the top; they have no loss."
    if len({run.seed for run in runs}) > 1:
        caption += " Bars: one standard error over seeds. A value at which any seed diverged has no point."
    name = "loss_vs_" + re.sub(r"\W", "_", setting)
    return style.finish(figure, legend, name, f"Loss against {setting}", caption)


def _draw_line(ax: Axes, seeds_at: dict[float, list[RunSummary]], metric: str, colour: Any, row: int) -> None:
    means, errors = {}, []
    for x, seeds in seeds_at.items():
        if any(run.status == "diverged" for run in seeds):  # the survivors alone would flatter this value
            top = ax.get_xaxis_transform()
            ax.plot(x, 1 - 0.03 * (row % 8), color=colour, transform=top, clip_on=False, **DIVERGED)
            continue
        if not (losses := [loss for run in seeds if (loss := final_loss(run, metric))]):
            continue
        means[x] = statistics.fmean(losses)
        errors.append(statistics.stdev(losses) / math.sqrt(len(losses)) if len(losses) > 1 else 0)
    if means:
        ax.errorbar(list(means), list(means.values()), errors, color=colour, marker="o", elinewidth=0.9)
        ax.plot(*min(means.items(), key=lambda pair: pair[1]), color=colour, **BEST)


def _setting_axis(ax: Axes, levels: Sequence[Any], is_numeric: bool) -> None:
    if not is_numeric:
        ax.set_xticks(range(len(levels)), [textwrap.fill(level[-40:], 14) for level in levels])
        ax.set_xlim(-0.4, len(levels) - 0.6)
        return
    write = notation.count if levels[0] >= 1000 else lambda value: notation.number(float(f"{value:.3g}"))
    if levels[0] > 0 and levels[-1] >= 4 * levels[0]:
        ax.set_xscale("log")
        ax.minorticks_off()
    room = 8 if len(ax.figure.axes) == 1 else 5
    ticks = levels[:: math.ceil(len(levels) / room)]
    ax.set_xticks(ticks, [write(tick) for tick in ticks])
    low, high = ax.xaxis.get_transform().transform([levels[0], levels[-1]])
    margin = 0.06 * (high - low)
    ax.set_xlim(*ax.xaxis.get_transform().inverted().transform([low - margin, high + margin]))
