"""Masked-LM pre-training beside transformers' BertForMaskedLM: python -m experiments.encoder_speed.mlm --source=TEXT"""

import argparse
import dataclasses
import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
from typing import NamedTuple

from etils import epath

from experiments.train_speed.benchmark import table
from lmscale import results


class Case(NamedTuple):
    layers: int
    width: int
    batch: int
    length: int
    untimed_steps: int
    timed_steps: int


CASES = {
    "cpu": {"mini": Case(4, 256, 16, 128, 3, 10), "base": Case(12, 768, 8, 128, 1, 3)},
    "gpu": {"base": Case(12, 768, 256, 128, 20, 100), "base-512": Case(12, 768, 64, 512, 20, 100)},
}


@dataclasses.dataclass(frozen=True)
class Bench:
    """Each side runs in a process of its own, and gives the seconds of a step."""

    case: Case
    source: str
    workdir: epath.Path

    def ours(self) -> float:
        """The real command, with its masking and logging."""
        case = self.case
        settings = {"data.source": self.source, "objective.masking.pairs": "none", "report.bootstrap": 100}
        settings |= {"model.layers": case.layers, "model.width": case.width, "train.length": case.length}
        settings |= {"train.batch_size": case.batch, "train.steps": case.untimed_steps + case.timed_steps}
        settings |= {"train.short_fraction": 0, "train.log_every": min(10, case.untimed_steps)}
        settings |= {"train.validation_tokens": case.length, "train.validate_every": 10**6}
        overrides = [f"--config.{name}={value}" for name, value in settings.items()]
        _python("-m", "lmscale", "--config=bert_family.py:base", f"--workdir={self.workdir}", *overrides)
        lines = [x for x in results.read_metrics(self.workdir / "base") if x["step"] >= case.untimed_steps]
        seconds = sum(
            (b["tokens"] - a["tokens"]) / b["tokens_per_second"] for a, b in itertools.pairwise(lines)
        )
        return seconds / case.timed_steps

    def theirs(self, compiled: bool) -> float:
        arguments = {"case": self.case, "source": self.source, "compiled": compiled}
        return float(
            _python("-m", "experiments.encoder_speed.mlm_baseline", json.dumps(arguments)).split()[-1]
        )


def _python(*arguments: str) -> str:
    environment = {"CUDA_VISIBLE_DEVICES": "0", **os.environ}
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", required=True, help="real text, as data.source takes it")
    parser.add_argument("--device", choices=CASES, default="gpu" if shutil.which("nvidia-smi") else "cpu")
    parser.add_argument("--cases", help="some of the device's cases, such as mini")
    parser.add_argument("--compile", action="store_true", help="give transformers torch.compile")
    options = parser.parse_args()
    if options.device == "cpu":
        os.environ |= {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}
    rows = []
    for name in options.cases.split(",") if options.cases else CASES[options.device]:
        case = CASES[options.device][name]
        with tempfile.TemporaryDirectory() as scratch:
            bench = Bench(case, options.source, epath.Path(scratch))
            ours, theirs = bench.ours(), bench.theirs(options.compile)
        speeds = (f"{case.batch * case.length / seconds:,.0f}" for seconds in (ours, theirs))
        rows.append([name, f"{case.batch} × {case.length}", *speeds, f"**{theirs / ours:.2f}×**"])
        print(rows[-1], file=sys.stderr)
    print(table(["Model", "Batch", "lmscale, tokens/s", "transformers, tokens/s", "Ratio"], rows))


if __name__ == "__main__":
    main()
