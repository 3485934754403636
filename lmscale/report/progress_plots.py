"""Task scores during training."""

import dataclasses
from collections.abc import Iterator

from lmscale.report import notation, scores, style
from lmscale.report.style import Plot
from lmscale.report.sweep import Sweep, families, group_by, showcase
from lmscale.results import RunSummary, Score


def scores_during_training(sweep: Sweep) -> Iterator[Plot]:
    histories = {run.name: history for run in sweep.runs if (history := _history(sweep, run))}
    if not histories:
        return
    groups = families([run for run in sweep.runs if run.name in histories])
    name = showcase(groups)
    tasks, shots = scores.common_ground([stage for run in groups[name] for stage in histories[run.name]])
    if not tasks:
        return
    counts = sorted(shots, key=lambda count: count or 0)
    figure, axes = style.panels([notation.shots(count) for count in counts], share_y=True)
    colours = style.SizeColours(sweep.sizes)
    chance = None
    for run in groups[name]:
        stages = histories[run.name]
        means = [(s.tokens, mark) for s in stages for mark in scores.mean_over_tasks(s, tasks, shots)]
        lines = group_by(means, lambda pair: pair[1].shots)
        for ax, count in zip(axes, counts, strict=False):
            tokens, marks = zip(*lines[count], strict=True)
            values, errors = [100 * m.value for m in marks], [100 * (m.stderr or 0) for m in marks]
            ax.errorbar(tokens, values, errors, color=colours(run.size), marker="o", ms=3, elinewidth=0.8)
            chance = scores.chance(marks)
    for ax in axes:
        style.log_axis(ax, "x", notation.count)
        if chance is not None:
            style.draw_chance(ax, 100 * chance)
    style.label(axes, "Training tokens", scores.mean_label(tasks))
    legend = colours.explain(figure, {run.size for run in groups[name]})
    legend += [] if chance is None else [style.key("chance", **style.CHANCE)]
    caption = f"A line per run{f' with {name}' if name else ''}. Bars: one standard error over test items."
    yield style.finish(figure, legend, "accuracy_during_training", "Accuracy during training", caption)


def _history(sweep: Sweep, run: RunSummary) -> list[RunSummary]:
    """The run as it was at each evaluation, the final one included. Empty if there was no other."""
    stages = {
        row["tokens"]: dataclasses.replace(
            run, tokens=row["tokens"], scores=tuple(Score(**score) for score in row["scores"])
        )
        for row in sweep.history(run).scored
        if row.get("tokens")
    }
    if run.status == "finished":
        stages[run.tokens] = run
    history = [stage for stage in stages.values() if scores.marks_of(stage)]
    return [] if history == [run] else history
