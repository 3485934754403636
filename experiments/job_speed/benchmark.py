"""CPU time and memory of every kind of job, at two sizes: python -m experiments.job_speed.benchmark TEXT [JOB ...]"""

import argparse
import json
import os
import pathlib
import resource
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence

from experiments.job_speed.jobs import JOBS
from lmscale import runtime

Cost = tuple[float, float]  # CPU seconds, and peak memory in MiB


def cost_of(usage: resource.struct_rusage) -> Cost:
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def python(arguments: Sequence[str], cache: pathlib.Path) -> Cost:
    environment = os.environ | {"LMSCALE_CACHE": str(cache), "HF_HUB_OFFLINE": "1"}
    with subprocess.Popen(
        [sys.executable, *arguments],
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as child:
        output = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"Failed: {' '.join(arguments)}\n{output}")
    return cost_of(usage)


def input_path(name: str, size: int, scratch: pathlib.Path) -> pathlib.Path:
    return scratch / f"input{size}{JOBS[name].suffix}"


def measure(name: str, text: pathlib.Path, scratch: pathlib.Path) -> list[Cost]:
    """The command line at both sizes, then Python at both."""
    job, cache, costs = JOBS[name], scratch / "cache", []
    for size in job.sizes:
        # A child's peak memory starts at its parent's, so this process holds no text.
        python(["-m", __spec__.name, str(text), name, f"--write={size}", f"--scratch={scratch}"], cache)
        command = job.command(size, input_path(name, size, scratch))
        costs.append(python(["-m", "lmscale", f"--workdir={scratch / f'command{size}'}", *command], cache))
        if (cache / "compiled").exists():
            shutil.copytree(cache / "compiled", scratch / "compiled", dirs_exist_ok=True)
        shutil.rmtree(cache, ignore_errors=True)
    if (scratch / "compiled").exists():
        shutil.copytree(scratch / "compiled", cache / "compiled")
    python(["-m", __spec__.name, str(text), name, f"--scratch={scratch}"], cache)
    return costs + json.loads((scratch / "costs.json").read_text())


def measure_from_python(name: str, scratch: pathlib.Path) -> None:
    runtime.tune_process()
    job, costs = JOBS[name], []
    for call, size in enumerate([job.sizes[0], *job.sizes]):
        shutil.rmtree(scratch / "cache" / "corpora", ignore_errors=True)
        before, _ = cost_of(resource.getrusage(resource.RUSAGE_SELF))
        job.from_python(size, input_path(name, size, scratch), scratch / f"call{call}")
        after, memory = cost_of(resource.getrusage(resource.RUSAGE_SELF))
        costs.append((after - before, memory))
    (scratch / "costs.json").write_text(json.dumps(costs[1:]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=pathlib.Path, help="English text to build inputs from")
    parser.add_argument("jobs", nargs="*", default=list(JOBS), help=f"some of: {', '.join(JOBS)}")
    parser.add_argument("--scratch", type=pathlib.Path, help=argparse.SUPPRESS)
    parser.add_argument("--write", type=int, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if unknown := set(given.jobs) - set(JOBS):
        parser.error(f"there is no job {min(unknown)}")
    for name in given.jobs:
        job = JOBS[name]
        if given.write:
            if job.write:
                job.write(input_path(name, given.write, given.scratch), given.text.read_text(), given.write)
        elif given.scratch:
            measure_from_python(name, given.scratch)
        else:
            with tempfile.TemporaryDirectory() as scratch:
                costs = measure(name, given.text, pathlib.Path(scratch))
            cells = [f"{seconds:.1f} s, {memory:,.0f} MiB" for seconds, memory in costs]
            sizes = f"{job.sizes[0]:,} and {job.sizes[1]:,} {job.unit}"
            print("|", " | ".join([name.capitalize(), sizes, *cells]), "|", flush=True)


if __name__ == "__main__":
    main()
