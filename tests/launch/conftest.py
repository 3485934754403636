"""A cluster made of local processes: the programs in standins/ run the scripts that a launch ships."""

import contextlib
import dataclasses
import json
import os
import pathlib
import pickle
import signal
import subprocess
import sys
import time

import pytest

from lmscale.launch.job import LaunchJob
from lmscale.launch.settings import LaunchSettings
from lmscale.parallel.hardware import parse_target

STANDINS = pathlib.Path(__file__).with_name("standins")
PATIENCE_SECONDS = 300


class Terminal:
    """A launcher that is running."""

    def __init__(self, process, transcript):
        self.process, self._transcript = process, transcript

    @property
    def output(self):
        return self._transcript.read_text()

    def wait(self):
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(PATIENCE_SECONDS)
        assert "Traceback" not in self.output
        return self.process.returncode

    def send(self, number=signal.SIGINT):
        os.killpg(self.process.pid, number)  # as a terminal does

    def close(self):
        self.send(signal.SIGHUP)
        self.wait()


class Cluster:
    def __init__(self, kind, root):
        self.kind, self.root, self.terminals = kind, root, []
        self.home = root / "home"
        for folder in ("bin", "home", "starts", "buckets/bucket"):
            (root / folder).mkdir(parents=True)
        self._install_tools()
        self.set(saves="", training="", job="echo trained", **{"events.jsonl": "", "resources.json": "{}"})
        (self.home / "sweep.py").write_text("def get_config(argument=''): ...\n")
        self.environment = {
            "PATH": f"{root / 'bin'}:/usr/bin:/bin",
            "HOME": str(self.home),
            "TMPDIR": str(root),
            "CLUSTER": str(root),
            "STANDINS": str(STANDINS),
            "REAL_PYTHON": sys.executable,
            "PYTHONPATH": str(STANDINS.parents[2]),
        }
        if kind == "tpu":
            target, workdir = "v5p-16", "gs://bucket/sweep"
            self.settings = LaunchSettings(yes=True, project="lab", zone="us-east5-a")
        else:
            target, workdir = "h100-2", str(self.home / "sweep")
            self.settings = LaunchSettings(yes=True, shared_tmp=True)
        groups = ((("small",), 1.0), (("medium", "medium-decay"), 2.0), (("large",), 4.0))
        self.job = LaunchJob(parse_target(target), workdir, self.home / "sweep.py", None, (), groups, ())

    def _install_tools(self):
        folder = self.root / "bin"
        for name in ("hostname", "python3"):
            (folder / name).symlink_to(STANDINS / "machine_tools")
        commands = {"gcloud": '"$STANDINS/gcloud"'}
        for name in ("sbatch", "squeue", "scancel", "scontrol", "srun"):
            commands[name] = f'"$REAL_PYTHON" -IS "$STANDINS/slurm.py" {name}'
        for name, command in commands.items():
            (folder / name).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
            (folder / name).chmod(0o755)

    def set(self, **conditions):
        """Writes the files that steer the stand-ins; None removes one."""
        for name, text in conditions.items():
            path = self.root / name.replace("_", "-")
            path.unlink() if text is None else path.write_text(str(text))

    def change_job(self, **changes):
        self.job = dataclasses.replace(self.job, **changes)

    def launch(self, answer="", timings=None, **changes):
        request = self.root / f"request-{len(self.terminals)}"
        settings = dataclasses.replace(self.settings, **changes)
        request.write_bytes(pickle.dumps((self.kind, self.job, settings, timings or {})))
        return self.terminal(request, answer=answer)

    def terminal(self, *arguments, answer=""):
        command = [sys.executable, "-P", STANDINS / "launcher.py", *arguments]
        typed, transcript = (self.root / f"{name}-{len(self.terminals)}" for name in ("typed", "transcript"))
        typed.write_text(answer)
        with typed.open() as keys, transcript.open("w") as screen:
            streams = {"stdin": keys, "stdout": screen, "stderr": screen}
            process = subprocess.Popen(
                command, cwd=self.home, env=self.environment, start_new_session=True, **streams
            )
        self.terminals.append(Terminal(process, transcript))
        return self.terminals[-1]

    def run(self, *arguments, **changes):
        terminal = self.launch(*arguments, **changes)
        return terminal.wait(), terminal.output

    def train(self, workers=2, **changes):
        """Launches a job that runs until `finish` is set, and returns once every worker is in it."""
        self.set(job="train")
        terminal = self.launch(**changes)
        self.until(lambda: self.count("training") == workers)
        return terminal

    def tool(self, *command):
        subprocess.run(command, env=self.environment, check=True, stdout=subprocess.DEVNULL)

    def until(self, holds):
        end = time.monotonic() + PATIENCE_SECONDS
        while not holds():
            assert time.monotonic() < end
            time.sleep(0.05)

    def count(self, name):
        return len((self.root / name).read_text().splitlines())

    def events(self, kind):
        events = map(json.loads, (self.root / "events.jsonl").read_text().splitlines())
        return [(name, flags) for event, name, flags in events if event == kind]

    @property
    def resources(self):
        return json.loads((self.root / "resources.json").read_text())

    @property
    def starts(self):
        """For each worker that has started the job: its folder, PYTHONPATH, $NOTE and arguments."""
        fields = (path.read_bytes().decode().split("\0")[:-1] for path in (self.root / "starts").iterdir())
        return [
            {"folder": pathlib.Path(folder), "path": path, "note": note, "arguments": arguments}
            for folder, path, note, *arguments in fields
        ]

    def shut_down(self):
        for terminal in self.terminals:
            print(terminal.output)  # pytest shows it if the test has failed
            terminal.process.kill()
            terminal.process.wait()
        for group in (group for resource in self.resources.values() for group in resource["groups"]):
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(group, signal.SIGKILL)


def _cluster(kind, tmp_path):
    if sys.platform != "linux":
        pytest.skip("the workers' scripts need Linux")
    cluster = Cluster(kind, tmp_path)
    yield cluster
    cluster.shut_down()


@pytest.fixture
def tpu(tmp_path):
    yield from _cluster("tpu", tmp_path)


@pytest.fixture
def slurm(tmp_path):
    yield from _cluster("slurm", tmp_path)


@pytest.fixture(params=["tpu", "slurm"])
def cluster(request, tmp_path):
    yield from _cluster(request.param, tmp_path)
