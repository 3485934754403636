"""When a run counts as diverged."""

import math
from collections.abc import Sequence

import numpy as np

from lmscale.training.logbook import Line

MOST_SKIPPED = 10  # updates in a row whose gradient is not finite
MOST_RISE = 1.0  # nats above the run's own best
SMOOTHING = 5  # logged losses, of which the median is taken, so that one hard batch is no verdict


class Diverged(Exception):
    """The message completes "The run diverged: ..."."""


def require_recovered(lines: Sequence[Line], name: str = "loss") -> None:
    """A spike that a run recovers from is no divergence; one that it ends on is."""
    losses = [math.inf if line[name] is None else line[name] for line in lines if name in line]
    if not losses:  # metrics.jsonl was lost
        return
    window = max(1, min(SMOOTHING, len(losses) // 2))
    smoothed = np.median(np.lib.stride_tricks.sliding_window_view(losses, window), axis=1)
    best = min(losses[0], smoothed.min())
    if not smoothed[-1] <= best + MOST_RISE:
        raise Diverged(f"its training loss ended at {smoothed[-1]:.2f} after reaching {best:.2f}")
