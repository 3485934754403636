"""Loss against compute, and against any numeric setting that was swept."""

from collections.abc import Iterator

from lmscale.report import notation, style
from lmscale.report.style import Plot
from lmscale.report.sweep import Sweep, families, final_loss

LOSS = "Loss (nats per token)"
COMPUTE = "Training compute (FLOPs)"


def loss_plots(sweep: Sweep) -> Iterator[Plot]:
    yield from _against_compute(sweep)


def _against_compute(sweep: Sweep) -> Iterator[Plot]:
    groups = families([r for r in sweep.runs if sweep.metrics.get(r.name)])
    if not groups:
        return
    figure, axes = style.panels(list(groups), share_y=True)
    colours = style.SizeColours(sweep.sizes)
    for ax, runs in zip(axes, groups.values(), strict=False):
        for run in runs:
            rows = [row for row in sweep.metrics[run.name] if row.get("loss") and row.get("flops")]
            ax.plot([row["flops"] for row in rows], [row["loss"] for row in rows], color=colours(run.size))
            if run.flops and final_loss(run):
                ax.plot(run.flops, final_loss(run), "o", color=colours(run.size))
        style.log_axis(ax, "x", notation.scientific)
        style.log_axis(ax, "y", notation.number)
    style.label(axes, COMPUTE, LOSS)
    legend = colours.explain(figure, set(sweep.sizes))
    yield style.finish(
        figure,
        legend,
        "loss_vs_compute",
        "Loss against compute",
        "Lines: training loss. Dots: final validation loss.",
    )
