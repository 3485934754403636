"""Runs side by side by name: the curves that their job asks for, and scores that do not go by size."""

import re
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

from lmscale.report import notation, scores, style
from lmscale.report.style import Plot
from lmscale.report.sweep import Sweep, group_by, is_finite
from lmscale.results import Curve, RunSummary

MOST_RUNS = 21  # that colours and dashes can tell apart
TRAINING_LOSS = Curve("step", "loss", "Step", "Training loss")


def requested_curves(sweep: Sweep) -> Iterator[Plot]:
    """A panel for each objective, since even metrics of one name are not comparable across them."""
    wanted = [(curve, run) for run in sweep.runs for curve in run.curves]
    wanted += [(TRAINING_LOSS, run) for run in sweep.runs if not run.from_scratch]
    for (x, y), pairs in group_by(wanted, lambda pair: (pair[0].x, pair[0].y)).items():
        curve = pairs[0][0]
        lines = {run.name: points for _, run in pairs if len(points := sweep.history(run).points(x, y))}
        runs = list({run.name: run for _, run in pairs if run.name in lines}.values())[:MOST_RUNS]
        if not any(len(lines[run.name]) > 1 for run in runs):
            continue
        groups = group_by(runs, lambda run: run.objective)
        figure, axes = style.panels(list(groups) if len(groups) > 1 else [""])
        looks = {run.name: _look(index, len(lines[run.name])) for index, run in enumerate(runs)}
        has_baseline = False
        for ax, group in zip(axes, groups.values(), strict=False):
            for run in group:
                ax.plot(*lines[run.name].T, **looks[run.name])
            levels = {next((s.baseline for s in run.scores if s.metric == y), None) for run in group}
            if len(levels) == 1 and is_finite(level := levels.pop()):
                style.draw_chance(ax, level)
                has_baseline = True
            if x in ("flops", "tokens"):
                style.log_axis(ax, "x", notation.scientific if x == "flops" else notation.count)
        style.label(axes, curve.x_label, curve.y_label)
        legend = [style.key(name, **look) for name, look in looks.items()]
        legend += [style.key("baseline", **style.CHANCE)] * has_baseline
        caption = "A line per run, in the order of its steps." + _some_only(len(lines))
        name = re.sub(r"\W", "_", f"{y}_vs_{x}" + "_by_run" * (y == "loss"))
        yield style.finish(figure, legend, name, f"{curve.y_label} against {x}", caption)


def scores_by_run(runs: Sequence[RunSummary]) -> Iterator[Plot]:
    marks = [(run.name, mark) for run in runs[:MOST_RUNS] for mark in scores.marks_of(run)]
    panels = group_by(marks, lambda pair: (pair[1].task, pair[1].shots))
    if not panels:
        return
    titles = [
        task.name if shots is None else f"{task.name}, {notation.shots(shots)}" for task, shots in panels
    ]
    figure, axes = style.panels(titles)
    for ax, ((task, _), own) in zip(axes, panels.items(), strict=False):
        unit = 100 if task.is_fraction else 1
        values, errors = zip(
            *((unit * mark.value, unit * (mark.stderr or 0)) for _, mark in own), strict=True
        )
        ax.errorbar(values, range(len(own)), xerr=errors, color=style.PALETTE[0], marker="o", linestyle="")
        ax.set_yticks(range(len(own)), [textwrap.fill(name, 30) for name, _ in own])
        ax.set_ylim(len(own) - 0.5, -0.5)
        ax.set_xlabel(task.metric + " (%)" * task.is_fraction)
        if is_finite(baseline := own[0][1].baseline):
            ax.axvline(unit * baseline, zorder=1, **style.CHANCE)
    caption = (
        "Each task's headline metric. Bars: one standard error over test items. Dashed: the trivial baseline."
    )
    yield style.finish(figure, [], "scores_by_run", "Scores", caption + _some_only(len(runs)))


def _look(index: int, points: int) -> dict[str, Any]:
    colours = len(style.PALETTE)
    return {
        "color": style.PALETTE[index % colours],
        "linestyle": ("-", "--", ":")[index // colours],
        "linewidth": 1.2,
        "marker": "o" if points <= 30 else "",
        "markersize": 3,
    }


def _some_only(runs: int) -> str:
    return f" Only the first {MOST_RUNS} of {runs} runs are drawn." * (runs > MOST_RUNS)
