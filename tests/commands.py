"""Running lmscale as users do, on a model small enough to train in a moment."""

import json
import pathlib

import jax
import numpy as np
from etils import epath

from lmscale import results
from lmscale.training.checkpoints import load_run

ROOT = pathlib.Path(__file__).parent.parent
SMALL = {
    "model.layers": 1,
    "model.width": 16,
    "model.context": 32,
    "train.batch_size": 8,
    "train.steps": 20,
    "train.log_every": 1,
    "train.validation_tokens": 256,
    "eval.tasks": "",
    "report.bootstrap": 100,
}


def arguments(workdir, config="gpt2_family.py:tiny", **changes):
    """A double underscore in a name stands for a dot, and None drops the setting."""
    settings = SMALL | {name.replace("__", "."): value for name, value in changes.items()}
    overrides = [f"--config.{name}={value}" for name, value in settings.items() if value is not None]
    return [f"--config={config}", f"--workdir={workdir}", *overrides]


def finish(process, code=0):
    try:
        output = process.communicate(timeout=400)[0]
    finally:
        process.kill()
    assert process.returncode == code, output
    return output


def metrics(folder, name="loss"):
    lines = results.read_metrics(epath.Path(folder))
    steps = [line["step"] for line in lines]
    assert steps == sorted(set(steps))
    return {line["step"]: line[name] for line in lines if name in line}


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def weights(folder):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(load_run(epath.Path(folder)).params)])
