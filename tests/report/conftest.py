"""Made-up workdirs whose losses follow a known law."""

import dataclasses
import gzip
import json
import math

import numpy as np
import pytest
from etils import epath

from lmscale import results
from lmscale.report.build import ReportSettings
from lmscale.results import Experiment, RunSummary, Score


class Workdir:
    def __init__(self, path):
        self.path = epath.Path(path)
        self.random = np.random.default_rng(0)
        self.describe()

    @staticmethod
    def law(params, tokens):
        return 1.7 + 400 / params**0.34 + 410 / tokens**0.28

    def describe(self, command="python run.py --config=configs/quickstart.py", runs=(), notes=(), **settings):
        report = dataclasses.asdict(ReportSettings(**{"bootstrap": 100, **settings}))
        results.write_experiment(self.path, Experiment("pretrain", command, runs, notes, report))

    def add(self, name, params, tokens=2_000_000_000, scores=(), loss=None, noise=0.0, logged=0, **fields):
        """A finished run, unless `fields` say otherwise. Without tokens, an imported checkpoint."""
        if tokens and fields.get("status") != "running":
            loss = loss or self.law(params, tokens) * math.exp(noise * self.random.normal())
            scores = (Score("validation", None, "val_loss", loss), *scores)
        trained = {"tokens": tokens, "flops": 6.0 * params * tokens, "seed": 0} if tokens else {}
        fields = {"size": name, "status": "finished", "params_no_embedding": params // 2, **trained, **fields}
        summary = RunSummary(name, params=params, precision="float32", scores=tuple(scores), **fields)
        results.write_summary(self.path / name, summary)
        if logged:
            seen = [(step, tokens * step // logged) for step in range(1, logged + 1)]
            rows = [
                {
                    "step": step,
                    "tokens": d,
                    "flops": 6.0 * params * d,
                    "loss": self.law(params, d) * math.exp(3 * noise * self.random.normal()),
                }
                for step, d in seen
            ]
            self.log(name, rows)
        return summary

    def log(self, run, rows, half_written=""):
        lines = "".join(json.dumps(row) + "\n" for row in rows)
        (self.path / run / "metrics.jsonl").write_text(lines + half_written)

    def records(self, run, name, rows):
        (self.path / run).mkdir(parents=True, exist_ok=True)
        (self.path / run / name).write_bytes(
            gzip.compress("".join(json.dumps(r) + "\n" for r in rows).encode())
        )
        return name


@pytest.fixture
def workdir(tmp_path):
    return Workdir(tmp_path)
