"""Whether two workdirs hold the same results, bit for bit."""

import pathlib
from typing import Any

import jax
import numpy as np
from etils import epath

from lmscale import results
from lmscale.loading import find_model

FILES = ("results.csv", "fit.json", "plots/*.png", "*/summary.json", "*/evals/*.gz", "*/predictions/*")
TIMED = ("tokens_per_second", "mfu")


def require_same(workdir: pathlib.Path, reference: pathlib.Path) -> None:
    ours, expected = _results(workdir), _results(reference)
    if differing := [name for name in ours | expected if ours.get(name) != expected.get(name)]:
        raise SystemExit(f"These differ: {', '.join(differing)}")
    print(f"Identical: {len(expected)} files, logs of metrics and sets of weights.")


def _results(workdir: pathlib.Path) -> dict[str, Any]:
    paths = [path for pattern in FILES for path in workdir.glob(pattern)]
    found: dict[str, Any] = {str(path.relative_to(workdir)): path.read_bytes() for path in paths}
    for run in (path.parent for path in workdir.glob("*/summary.json")):
        lines, weights = results.read_metrics(epath.Path(run)), find_model(run).read_weights(None)
        found[f"{run.name} metrics"] = [{k: v for k, v in line.items() if k not in TIMED} for line in lines]
        found[f"{run.name} weights"] = [
            np.asarray(leaf).tobytes() for leaf in jax.tree.leaves((weights.params, weights.heads))
        ]
    return found
