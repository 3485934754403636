"""Two real processes on loopback, with two devices each."""

import shutil
import signal
import socket

import numpy as np
import pytest

from lmscale import cli
from lmscale.jobs.running import training
from tests.commands import arguments, finish, metrics, summary
from tests.interrupted import HURRY, start

# Eleven items and five validation rows fill neither host evenly.
SETTINGS = {
    "train__steps": 30,
    "train__validation_tokens": 160,
    "train__checkpoint_every": 20,
    "optimizer__learning_rate": 1e-2,
    "eval__tasks": "rule_first_letter",
    "eval__shots": "1",
    "eval__limit": 11,
}


def start_both(workdir, place="", numbers=(None, None), **changes):
    """Each host that has a number gets that signal at the place."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        cluster = [f"--coordinator=127.0.0.1:{free.getsockname()[1]}", "--processes=2"]
    words = [*arguments(workdir, **SETTINGS | {"mesh__fsdp": 2} | changes), *cluster, "--process_id={index}"]
    return [
        start(
            [word.format(index=index) for word in words], "" if number is None else place, number or HURRY, 2
        )
        for index, number in enumerate(numbers)
    ]


def assert_same_results(run, alone):
    assert metrics(run) == pytest.approx(metrics(alone), abs=1e-3)
    for ours, expected in zip(summary(run)["scores"], summary(alone)["scores"], strict=True):
        assert (ours["value"], ours["items"]) == pytest.approx(
            (expected["value"], expected["items"]), abs=1e-3
        )


def test_two_hosts_survive_notices_and_a_kill_and_equal_one(tmp_path, monkeypatch):
    monkeypatch.setattr(training, "build_report", lambda workdir: None)
    assert cli.execute(arguments(tmp_path / "alone", **SETTINGS)) == 0
    alone, run = tmp_path / "alone/tiny", tmp_path / "both/tiny"

    first, second = start_both(run.parent, "step 3", (None, signal.SIGTERM))
    finish(first, 143), finish(second, 143)
    assert [path.name for path in (run / "checkpoints").iterdir()] == [str(max(metrics(run)))]

    first, second = start_both(
        run.parent, "the evaluation of step 10", (signal.SIGTERM, None), eval__every=10
    )
    finish(first, 143), finish(second, 143)
    assert [path.name for path in (run / "checkpoints").iterdir()] == ["10"]
    assert cli.execute(arguments(shutil.copytree(run.parent, tmp_path / "one"), **SETTINGS)) == 0
    assert_same_results(tmp_path / "one/tiny", alone)

    first, second = start_both(run.parent, "step 24", (HURRY, signal.SIGKILL))
    finish(second, -signal.SIGKILL)
    first.communicate(timeout=200)
    assert first.returncode != 0 and summary(run)["status"] == "running"

    first, second = start_both(run.parent)
    primary, other = finish(first), finish(second)
    assert "resuming after step" in primary and "Plan for 4" in primary and "Plan for" not in other
    assert_same_results(run, alone)


def test_a_workdir_that_one_host_cannot_see_is_refused(tmp_path):
    processes = start_both(tmp_path / "host{index}")
    assert all("Host 1 does not see" in finish(process, 2) for process in processes)


def test_a_stalled_host_is_noticed(tmp_path):
    first, second = start_both(tmp_path, "step 4", (HURRY, signal.SIGSTOP), eval__tasks="")
    try:
        assert "s at step " in finish(first, 1)
    finally:
        second.kill()
        second.communicate()


def test_each_device_reads_its_own_rows_once():
    from lmscale.training.batches import Feeder
    from tests.trainers import settings_of, trainer_of

    reads = []

    def read(numbers):
        reads.append(numbers.tolist())
        return numbers[:, None].astype(np.int32)

    sharding = trainer_of(settings_of(), (2, 2, 2)).batch_sharding
    batch = Feeder(lambda numbers: {"rows": read(numbers)}, sharding)(range(100, 164), (2, 32))
    assert [len(numbers) for numbers in reads] == [16] * 4
    assert sorted(np.ravel(reads)) == np.ravel(batch["rows"]).tolist() == list(range(100, 164))
