"""Task scores against size and against the number of demonstrations, as in GPT-3's Figures 1.2 and 1.3."""

from collections.abc import Iterator, Sequence
from typing import Any

from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from lmscale.report import notation, published, scores, style
from lmscale.report.scores import Mark, Task
from lmscale.report.style import Plot
from lmscale.report.sweep import Sweep, group_by, ladders, showcase

Panels = list[tuple[str, list[Mark]]]


def score_plots(sweep: Sweep) -> Iterator[Plot]:
    runs = [run for run in sweep.finished if scores.marks_of(run)]
    if not runs:
        return
    groups = ladders(runs)
    note = " Bars: one standard error over test items"
    note += " and seeds." if len({run.seed for run in runs}) > 1 else "."

    tasks, shots = scores.common_ground(runs)
    if tasks:
        means = [
            (
                name,
                scores.mean_over_seeds(
                    [m for run in group for m in scores.mean_over_tasks(run, tasks, shots)]
                ),
            )
            for name, group in groups.items()
        ]
        by_metric = group_by(tasks, lambda task: task.metric).items()
        listed = "; ".join(f"{metric} on {', '.join(task.name for task in own)}" for metric, own in by_metric)
        caption = (f"Unweighted mean of {listed}." if len(tasks) > 1 else f"{listed}.") + note
        y = scores.mean_label(tasks)
        yield _against_parameters(sweep, means, tasks, "accuracy", "Accuracy", y, caption)
        if len(shots - {None}) > 1:
            yield _against_demonstrations(sweep, means, "accuracy", "Accuracy", y, caption)

    name = showcase(groups)
    group = groups[name]
    by_task = group_by(
        scores.mean_over_seeds([m for run in group for m in scores.marks_of(run)]), lambda m: m.task
    )
    if list(by_task) == tasks and len(tasks) == 1:
        return
    each = [(task.title(by_task), marks) for task, marks in by_task.items()]
    caption = "Each task's headline metric" + (f", for the runs with {name}." if name else ".") + note
    prompted = [
        (title, marks)
        for title, marks in each
        if marks[0].task.is_fraction and len({m.shots for m in marks}) > 1
    ]
    if len(sweep.sizes) == 1 and prompted:
        yield _against_demonstrations(sweep, prompted, "tasks", "Each task", "Score (%)", caption)
        return
    yield _against_parameters(sweep, each, None, "tasks", "Each task", "", caption)


def _against_parameters(
    sweep: Sweep, panels: Panels, averaged: list[Task] | None, name: str, title: str, y: str, caption: str
) -> Plot:
    figure, axes = style.panels([title for title, _ in panels], share_y=averaged is not None)
    looks = style.shot_looks(mark.shots for _, marks in panels for mark in marks)
    overlaid = False
    for ax, (_, marks) in zip(axes, panels, strict=False):
        for shots, line in group_by(marks, lambda mark: mark.shots).items():
            _draw(ax, [mark.params for mark in line], line, **looks[shots])
        if sweep.settings.gpt3_overlay:
            overlaid |= _draw_gpt3(ax, averaged or [marks[0].task])
        _draw_chance(ax, marks)
        style.log_axis(ax, "x", notation.count)
        if not y:
            ax.set_ylabel(marks[0].task.metric + (" (%)" if marks[0].task.is_fraction else ""))
    _limit_percentages(axes, panels)
    style.label(axes, "Parameters, with embeddings", y)
    legend = [style.key(notation.shots(shots), **looks[shots]) for shots in reversed(looks)]
    if overlaid:
        legend += [style.key(f"GPT-3 {setting}", **look) for setting, look in reversed(GPT3_LOOKS.items())]
        caption += f" Grey: {published.CITATION}, under the paper's own prompts and scoring."
    legend += _shared_keys(panels)
    return style.finish(figure, legend, f"{name}_vs_parameters", f"{title} against model size", caption)


def _against_demonstrations(
    sweep: Sweep, panels: Panels, name: str, title: str, y: str, caption: str
) -> Plot:
    figure, axes = style.panels([title for title, _ in panels], share_y=True)
    colours = style.SizeColours(sweep.sizes)
    for ax, (_, marks) in zip(axes, panels, strict=False):
        counts = sorted({mark.shots for mark in marks if mark.shots is not None})
        if counts[-1] > 10:
            ax.set_xscale("symlog", linthresh=1, linscale=0.4)
            ax.xaxis.set_minor_locator(ticker.NullLocator())
        for size, line in group_by((m for m in marks if m.shots is not None), lambda m: m.size).items():
            _draw(ax, [mark.shots or 0 for mark in line], line, color=colours(size), marker="o")
        ax.set_xticks(counts, [str(shots) for shots in counts])
        _draw_chance(ax, marks)
    _limit_percentages(axes, panels)
    style.label(axes, "Demonstrations in the prompt", y)
    legend = colours.explain(figure, {mark.size for _, marks in panels for mark in marks}) + _shared_keys(
        panels
    )
    return style.finish(
        figure, legend, f"{name}_vs_demonstrations", f"{title} against demonstrations", caption
    )


def _draw(ax: Axes, x: Sequence[float], line: Sequence[Mark], **look: Any) -> None:
    unit = 100 if line[0].task.is_fraction else 1
    y = [unit * mark.value for mark in line]
    ax.errorbar(x, y, [unit * (mark.stderr or 0) for mark in line], elinewidth=0.9, **look)
    if hollow := [(a, b) for a, b, mark in zip(x, y, line, strict=True) if mark.truncated]:
        ax.plot(
            *zip(*hollow, strict=True),
            linestyle="",
            markerfacecolor="white",
            markersize=5.5,
            zorder=3,
            **look,
        )


GPT3_LOOKS: dict[str, dict[str, Any]] = {
    setting: {"color": "#a0a0a0", "linewidth": 1, "markersize": 4, "linestyle": line, "marker": marker}
    for setting, line, marker in (("zero-shot", ":", "x"), ("one-shot", "-.", "+"), ("few-shot", "-", "."))
}


def _draw_chance(ax: Axes, marks: Sequence[Mark]) -> None:
    if (level := scores.chance(marks)) is not None:
        style.draw_chance(ax, level * (100 if marks[0].task.is_fraction else 1))


def _draw_gpt3(ax: Axes, tasks: Sequence[Task]) -> bool:
    """The paper's mean over the same tasks, if it has them all."""
    if not all(task.name in published.ACCURACY and task.is_fraction for task in tasks):
        return False
    for index, look in enumerate(GPT3_LOOKS.values()):
        rows = [list(published.ACCURACY[task.name].values())[index] for task in tasks]
        known = [(n, cells) for n, *cells in zip(published.PARAMS, *rows, strict=True) if None not in cells]
        ax.plot([n for n, _ in known], [sum(cells) / len(cells) for _, cells in known], zorder=1, **look)
    return True


def _limit_percentages(axes: Sequence[Axes], panels: Panels) -> None:
    for ax, (_, marks) in zip(axes, panels, strict=False):
        if marks[0].task.is_fraction:
            low, high = ax.get_ylim()
            margin = max(0, 5 - (high - low)) / 2  # so that a flat line looks flat
            ax.set_ylim(max(low - margin, -2), min(high + margin, 102))


def _shared_keys(panels: Panels) -> list[Line2D]:
    marks = [mark for _, marks in panels for mark in marks]
    keys = [style.key("chance", **style.CHANCE)] if scores.chance(marks) is not None else []
    if any(mark.truncated for mark in marks):
        keys.append(
            style.key("cut to fit the context", color=style.INK, marker="o", mfc="white", linestyle="")
        )
    return keys
