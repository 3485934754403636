"""Loss curves from metrics.jsonl."""

from collections.abc import Sequence

import numpy as np

from lmscale.report.sweep import Sweep, group_by
from lmscale.results import RunSummary
from lmscale.scaling.optimum import Curve

BINS = 60


def training_curve(sweep: Sweep, run: RunSummary) -> Curve | None:
    """Training loss against FLOPs, averaged in bins of equal width on a log axis."""
    pairs = sweep.history(run).points("flops", "loss")
    usable = pairs[(pairs > 0).all(axis=1)]
    if not len(usable):
        return None
    if len(usable) > 10 and usable[1][0] > 5 * usable[0][0]:
        usable = usable[1:]  # a lone first step would fill much of a log axis with a straight line
    flops, losses = usable.T
    bins = np.digitize(flops, np.geomspace(flops.min(), flops.max(), BINS)[1:-1])
    _, index, counts = np.unique(bins, return_inverse=True, return_counts=True)
    return np.bincount(index, flops) / counts, np.bincount(index, losses) / counts


def by_size(sweep: Sweep, runs: Sequence[RunSummary]) -> dict[str, list[Curve]]:
    """Empty unless every run has a curve: training and validation losses must not compete."""
    found = [(run.size, curve) for run in runs if (curve := training_curve(sweep, run))]
    if len(found) < len(runs):
        return {}
    return {size: [curve for _, curve in own] for size, own in group_by(found, lambda pair: pair[0]).items()}
