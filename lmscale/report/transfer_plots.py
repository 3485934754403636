"""Scores after fine-tuning against the compute of pre-training, with a line for each objective."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from lmscale import results
from lmscale.report import notation, scores, style
from lmscale.report.scores import Mark
from lmscale.report.style import Plot
from lmscale.report.sweep import Sweep, describe_variant, group_by
from lmscale.results import BUDGETS, RunSummary

UNTRAINED: dict[str, Any] = {"color": style.INK, "linewidth": 1.2}


class Transfer(NamedTuple):
    base: RunSummary | None  # None if it started from random weights
    mark: Mark


def scores_against_pretraining(sweep: Sweep) -> Iterator[Plot]:
    found = list(_transfers(sweep))
    names = list(dict.fromkeys(_line_name(base) for base, _ in found if base))
    if not names:
        return
    panels = group_by(found, lambda transfer: transfer.mark.task)
    panels = {task: own for task, own in panels.items() if any(base for base, _ in own)}
    figure, axes = style.panels([task.name for task in panels])
    looks: dict[str, dict[str, Any]] = {
        name: {"color": style.PALETTE[index % 7], "marker": style.MARKERS[(index + index // 7) % 7]}
        for index, name in enumerate(names)
    }
    for ax, (task, own) in zip(axes, panels.items(), strict=False):
        unit = 100 if task.is_fraction else 1
        points = [
            (_line_name(base), _budget(base), unit * mark.value, unit * (mark.stderr or 0))
            for base, mark in own
            if base
        ]
        for name, line in group_by(sorted(points), lambda point: point[0]).items():
            _, flops, values, errors = zip(*line, strict=True)
            aside = 1.03 ** (names.index(name) - (len(names) - 1) / 2)
            ax.errorbar([aside * x for x in flops], values, errors, elinewidth=0.9, **looks[name])
        for mark in (mark for base, mark in own if not base):
            value, error = unit * mark.value, unit * (mark.stderr or 0)
            ax.axhline(value, **UNTRAINED)
            ax.axhspan(value - error, value + error, color=style.INK, alpha=0.08, linewidth=0)
        if (baseline := own[0].mark.baseline) is not None:
            style.draw_chance(ax, unit * baseline)
        ax.set_xscale("log")
        ax.set_xlim(min(point[1] for point in points) / 1.6, max(point[1] for point in points) * 1.6)
        style.log_axis(ax, "x", notation.scientific)
        ax.set_ylabel(task.metric + " (%)" * task.is_fraction)
    style.label(axes, "Pre-training compute (FLOPs)")
    legend = [style.key(name, **look) for name, look in looks.items()]
    legend += [style.key("not pre-trained", **UNTRAINED)] * any(not base for base, _ in found)
    legend += [style.key("trivial baseline", **style.CHANCE)] * any(m.baseline is not None for _, m in found)
    caption = "Each task's headline metric after the same fine-tuning. Bars and band: one standard error over items."
    caption += " Points of one budget are moved a little apart."
    yield style.finish(figure, legend, "score_vs_pretraining", "Score against pre-training compute", caption)


def _transfers(sweep: Sweep) -> Iterator[Transfer]:
    """Of the fine-tuned runs whose base lies beside them."""
    bases = {run.name: run for run in sweep.pretraining.finished if run.flops}
    for run in sweep.finished:
        if run.job == "finetune" and (marks := scores.marks_of(run)):
            settings = results.read_versioned(sweep.workdir / run.name / "config.json")["settings"]
            if base := bases.get(settings["base"].rstrip("/").rpartition("/")[2]):
                yield Transfer(None if settings["from_scratch"] else base, marks[0])


def _budget(base: RunSummary) -> float:
    return base.variant.get("train.flops") or base.flops or 0


def _line_name(base: RunSummary) -> str:
    return ", ".join(filter(None, [base.size, describe_variant(base, (*BUDGETS, "objective.name"))]))
