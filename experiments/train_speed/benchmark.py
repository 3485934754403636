"""lmscale's training job beside a tuned PyTorch GPT-2: python -m experiments.train_speed.benchmark --source=TEXT"""

import argparse
import bisect
import dataclasses
import itertools
import json
import os
import pathlib
import shutil
import subprocess
import sys
import tempfile
from typing import Any

from etils import epath

from experiments.train_speed.cases import CASES, Case
from lmscale import files, results
from lmscale.data.corpus import prepare_corpus

# Of the baseline's steps. The modern recipe is run afresh at such lengths, since its rate must decay to the end.
RACE_SHARES = (0.1, 0.125, 0.15, 0.175, 0.2, 0.225, 0.25, 0.275, 0.3, 0.35, 0.4, 0.5, 0.6, 0.8, 1.0)
Measured = dict[str, float]


@dataclasses.dataclass(frozen=True)
class Bench:
    case: Case
    source: str
    scratch: pathlib.Path

    def python(self, *arguments: str) -> tuple[str, int]:
        """Output and peak memory. Each trainer has its own process, and starts with an empty compilation cache."""
        caches = {
            name: str(self.scratch / name)
            for name in ("JAX_COMPILATION_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")
        }
        environment = {"CUDA_VISIBLE_DEVICES": "0", **os.environ, **caches}
        with subprocess.Popen(
            [sys.executable, *arguments], env=environment, stdout=subprocess.PIPE, text=True
        ) as child:
            output = child.stdout.read()
            _, status, usage = os.wait4(child.pid, 0)
        if status:
            sys.exit(f"Failed: {' '.join(arguments)}")
        return output, usage.ru_maxrss * 1024

    def module(self, name: str, **arguments: Any) -> Measured:
        output, memory = self.python("-m", f"experiments.train_speed.{name}", json.dumps(arguments))
        return {"host_bytes": memory, **json.loads(output.splitlines()[-1])}

    def baseline(self, steps: int, rate: float, validate: bool) -> Measured:
        case = dataclasses.asdict(self.case)
        return self.module(
            "baseline", case=case, source=self.source, steps=steps, rate=rate, validate=validate
        )

    def command(self, recipe: str, steps: int) -> list[str]:
        case = self.case
        settings = {
            "recipe": recipe,
            "data.source": self.source,
            "data.vocab_size": case.pieces,
            "eval.tasks": "",
        }
        settings |= {"model.layers": case.layers, "model.width": case.width, "model.context": case.length}
        settings |= {"model.vocab_size": case.vocab, "train.batch_size": case.batch, "train.steps": steps}
        settings |= {
            "train.validation_tokens": case.validation_tokens,
            "train.log_every": min(10, case.untimed_steps),
        }
        settings |= {"model.heads": case.heads} if recipe == "paper" else {}
        overrides = [f"--config.{name}={value}" for name, value in settings.items()]
        return ["--config=gpt2_family.py:small", f"--workdir={self.scratch / 'run'}", *overrides]

    def job(self, recipe: str, steps: int) -> Measured:
        """The real command. Its time is what it logs, which leaves out validation as the baseline's does."""
        _, memory = self.python("-m", "lmscale", *self.command(recipe, steps))
        lines = results.read_metrics(epath.Path(self.scratch / "run/small"))
        shutil.rmtree(self.scratch / "run")
        lines = [line for line in lines if line["step"] >= self.case.untimed_steps]
        seconds = sum(
            (b["tokens"] - a["tokens"]) / b["tokens_per_second"] for a, b in itertools.pairwise(lines)
        )
        return {
            "step_seconds": seconds / (steps - lines[0]["step"]),
            "val_loss": lines[-1]["val_loss"],
            "host_bytes": memory,
        }


def throughput(name: str, bench: Bench) -> tuple[list[str], Measured]:
    """The table's row, and the baseline's figures."""
    case = bench.case
    steps = case.untimed_steps + case.timed_steps
    rounds = [
        (
            bench.baseline(steps, 1e-4, validate=False),
            bench.module(
                "bare_step", arguments=bench.command("paper", steps), untimed_steps=case.untimed_steps
            ),
            bench.job("paper", steps),
        )
        for _ in range(case.rounds)
    ]
    # Only the first round compiled from nothing.
    theirs, bare, job = (
        side[0] | {"step_seconds": min(one["step_seconds"] for one in side)}
        for side in zip(*rounds, strict=True)
    )
    ours = bare | job

    def cells(side: Measured) -> tuple[str, ...]:
        speed = case.batch * case.length / side["step_seconds"]
        work = speed * bare["flops_per_token"]
        return (
            f"{speed:,.0f}",
            f"{work / bare['peak_flops']:.1%}" if "peak_flops" in bare else f"{work / 1e9:.0f} GFLOP/s",
            f"{side.get('device_bytes', side['host_bytes']) / 2**30:.1f}",
            f"{side['compile_seconds']:.0f}",
        )

    speed, *rest = (" / ".join(pair) for pair in zip(cells(ours), cells(theirs), strict=True))
    ratio, overhead = (
        theirs["step_seconds"] / ours["step_seconds"],
        ours["step_seconds"] / bare["step_seconds"] - 1,
    )
    return [name, speed, f"**{ratio:.2f}×**", *rest, f"{overhead:+.1%}"], theirs


def race(name: str, bench: Bench, losses_file: pathlib.Path, baseline: Measured) -> list[str]:
    """Losses from an earlier run are reused. The time of a step is always this run's: the fastest seen."""
    case = bench.case
    losses = files.read_json(losses_file) if losses_file.exists() else {}
    timed = {}
    for rate in case.rates:
        if str(rate) not in losses:
            timed[rate] = bench.baseline(case.race_steps, rate, validate=True)
            files.write_json(losses_file, losses := losses | {str(rate): timed[rate]["val_loss"]})
    best = min(case.rates, key=lambda rate: losses[str(rate)])
    theirs = min([baseline, *timed.values()], key=lambda measured: measured["step_seconds"])
    goal = losses[str(best)]

    tried: dict[int, Measured] = {}

    def reaches_goal(steps: int) -> bool:
        tried[steps] = bench.job("modern", steps)
        return tried[steps]["val_loss"] <= goal

    lengths = [round(share * case.race_steps) for share in RACE_SHARES]
    steps = lengths[min(bisect.bisect_left(lengths, True, key=reaches_goal), len(lengths) - 1)]
    seconds, their_seconds = steps * tried[steps]["step_seconds"], case.race_steps * theirs["step_seconds"]
    return [
        name,
        ", ".join(f"{rate:g}: {losses[str(rate)]:.3f}" for rate in case.rates),
        f"{tried[steps]['val_loss']:.3f} / {goal:.3f}",
        f"{steps} / {case.race_steps}",
        f"{seconds:.1f} / {their_seconds:.1f}",
        f"**{their_seconds / seconds:.1f}×**" if tried[steps]["val_loss"] <= goal else "not reached",
    ]


def table(header: list[str], rows: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", required=True, help="real text, as data.source takes it")
    parser.add_argument("--device", choices=CASES, default="gpu" if shutil.which("nvidia-smi") else "cpu")
    parser.add_argument("--cases", help="some of the device's cases, such as 1M,124M")
    parser.add_argument("--no_race", action="store_true", help="measure only throughput")
    parser.add_argument("--workdir", type=pathlib.Path, default="experiments/runs/train_speed")
    options = parser.parse_args()
    if options.device == "cpu":
        os.environ |= {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}
    speeds, races = [], []
    for name in options.cases.split(",") if options.cases else CASES[options.device]:
        case = CASES[options.device][name]
        corpus = prepare_corpus(case.data(options.source))
        if not options.no_race and corpus.epochs(case.race_steps * case.batch * case.length) > 1:
            sys.exit(
                f"{options.source} has only {corpus.train_tokens:,} tokens, so the {name} race would repeat text."
            )
        with tempfile.TemporaryDirectory() as scratch:
            bench = Bench(case, options.source, pathlib.Path(scratch))
            row, baseline = throughput(name, bench)
            speeds.append(row)
            print(speeds[-1], file=sys.stderr)
            if case.race_steps and not options.no_race:
                shape = [case.layers, case.width, case.heads, case.vocab, case.batch, case.length]
                key = files.fingerprint([corpus.fingerprint, shape, case.race_steps, case.validation_tokens])
                races.append(race(name, bench, options.workdir / f"baseline-{name}-{key}.json", baseline))
                print(races[-1], file=sys.stderr)
    print("Each pair is lmscale / PyTorch.\n")
    print(
        table(
            ["Model", "Tokens/s", "Ratio", "MFU or FLOP/s", "Peak GiB", "Compile s", "Job over bare step"],
            speeds,
        )
    )
    print(
        table(["Model", "Baseline's loss by rate", "Validation loss", "Steps", "Seconds", "Speed-up"], races)
    )


if __name__ == "__main__":
    main()
