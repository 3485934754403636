"""Runs a command once in peace and once through many kills, and compares the results."""

import argparse
import importlib
import multiprocessing
import os
import pathlib
import random
import signal
from multiprocessing.process import BaseProcess

from experiments.faults import watched
from experiments.faults.watched import Moment
from lmscale import runtime

MIDDLE = ("training", "saving", "evaluating")
# The most CPU time that a phase gets before the kill. Tokenizing and reporting start afresh each time.
SECONDS = {"tokenizing": 0.3, "training": 0.05, "saving": 0.1, "evaluating": 0.04, "reporting": 1.0}


def moments(arguments: argparse.Namespace) -> list[Moment]:
    rng = random.Random(arguments.seed)
    middle = [MIDDLE[number % len(MIDDLE)] for number in range(arguments.middle)]
    rng.shuffle(middle)
    places = [("tokenizing", 0)] * arguments.tokenizing
    places += zip(middle, sorted(rng.randrange(int(0.85 * arguments.lines)) for _ in middle), strict=True)
    places += [("reporting", 0)] * arguments.reporting
    return [Moment(phase, lines, rng.uniform(0, SECONDS[phase])) for phase, lines in places]


def start(workdir: pathlib.Path, flags: list[str], moment: Moment | None = None) -> BaseProcess:
    process = multiprocessing.get_context("fork").Process(target=watched.run, args=(workdir, flags, moment))
    process.start()
    return process


def finish(process: BaseProcess, code: int = 0) -> None:
    process.join()
    if process.exitcode != code:
        raise SystemExit(f"A command ended with {process.exitcode}, not {code}: see its log.")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other flags go to lmscale.", allow_abbrev=False
    )
    parser.add_argument("folder", type=pathlib.Path)
    parser.add_argument("--lines", type=int, required=True, help="of metrics, in all runs together")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--tokenizing", type=int, default=0, help="kills in that phase")
    parser.add_argument("--middle", type=int, default=6, help="kills in training, saving and evaluating")
    parser.add_argument("--reporting", type=int, default=0, help="kills in that phase")
    arguments, flags = parser.parse_known_args()
    whole, killed = arguments.folder / "whole", arguments.folder / "killed"
    if killed.exists():
        parser.error(f"{killed} exists already.")
    arguments.folder.mkdir(parents=True, exist_ok=True)
    # The two share compiled programs, but not tokens. Forking spares each command the imports.
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(arguments.folder / "compiled")
    runtime.tune_process()
    importlib.import_module("lmscale.jobs.pretrain")

    in_peace = start(whole, flags)
    print("| Kill | Phase | Lines of metrics | Function |\n|---|---|---|---|", flush=True)
    for number, moment in enumerate(moments(arguments), 1):
        finish(start(killed, flags, moment), -signal.SIGKILL)
        place = killed.with_suffix(".log").read_text().splitlines()[-1]
        print(f"| {number} | {moment.phase} | {watched.lines_in(killed)} | `{place}` |", flush=True)
    finish(start(killed, flags))
    finish(in_peace)
    importlib.import_module("experiments.faults.comparing").require_same(killed, whole)


if __name__ == "__main__":
    main()
