"""Two real processes on loopback, with two devices each."""

import signal
import socket

import numpy as np
import pytest

from tests.commands import arguments, finish, metrics, start, summary, wait_until

# Eleven items and five validation rows fill neither host evenly.
SETTINGS = {
    "train__steps": 300,
    "train__validation_tokens": 160,
    "train__checkpoint_every": 100,
    "optimizer__learning_rate": 1e-3,
    "eval__tasks": "rule_first_letter",
    "eval__shots": "1",
    "eval__limit": 11,
}


def start_both(workdir, *flags, **changes):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        cluster = [f"--coordinator=127.0.0.1:{free.getsockname()[1]}", "--processes=2", *flags]
    words = [*arguments(workdir, **SETTINGS | {"mesh__fsdp": 2} | changes), *cluster, "--process_id={index}"]
    return [start([word.format(index=index) for word in words], devices=2) for index in range(2)]


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("alone")
    finish(start(arguments(workdir, **SETTINGS)))
    return workdir / "tiny"


def assert_same_results(run, alone):
    assert metrics(run) == pytest.approx(metrics(alone), abs=1e-3)
    for ours, expected in zip(summary(run)["scores"], summary(alone)["scores"], strict=True):
        assert (ours["value"], ours["items"]) == pytest.approx(
            (expected["value"], expected["items"]), abs=1e-3
        )


def test_two_hosts_survive_a_notice_and_a_kill_and_equal_one(tmp_path, alone):
    run = tmp_path / "tiny"
    first, second = start_both(tmp_path)
    wait_until(lambda: len(metrics(run)) > 5, first, second)
    second.send_signal(signal.SIGTERM)
    finish(first, 143), finish(second, 143)
    assert [path.name for path in (run / "checkpoints").iterdir()] == [str(max(metrics(run)))]

    first, second = start_both(tmp_path, "--stall_timeout=60")
    wait_until(lambda: len(metrics(run)) > 130, first, second)
    second.kill()
    second.communicate()
    first.communicate(timeout=200)
    assert first.returncode != 0 and summary(run)["status"] == "running"

    first, second = start_both(tmp_path)
    primary, other = finish(first), finish(second)
    assert "resuming after step" in primary and "Plan for 4" in primary and "Plan for" not in other
    assert_same_results(run, alone)


def test_a_notice_during_evaluation_saves_and_one_host_can_finish(tmp_path, alone):
    run = tmp_path / "tiny"
    first, second = start_both(tmp_path, eval__every=50, eval__shots="0,1,2")
    wait_until(lambda: 50 in metrics(run), first, second)
    first.send_signal(signal.SIGTERM)
    finish(first, 143), finish(second, 143)
    assert [path.name for path in (run / "checkpoints").iterdir()] == ["50"]
    finish(start(arguments(tmp_path, **SETTINGS)))
    assert_same_results(run, alone)


def test_a_workdir_that_one_host_cannot_see_is_refused(tmp_path):
    processes = start_both(tmp_path / "host{index}")
    assert all("Host 1 does not see" in finish(process, 2) for process in processes)


def test_a_stalled_host_is_noticed(tmp_path):
    first, second = start_both(
        tmp_path, "--stall_timeout=40", train__steps=100_000, train__checkpoint_every=None
    )
    try:
        wait_until(lambda: len(metrics(tmp_path / "tiny")) > 5, first, second)
        second.send_signal(signal.SIGSTOP)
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
