import contextlib
import dataclasses
import gc
import resource
import shutil
import signal
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from etils import epath

from lmscale import files
from lmscale.errors import UserError
from lmscale.training import checkpoints
from lmscale.training.checkpoints import checksum, restore_params, restore_state, saved_steps
from lmscale.training.saver import Saver
from tests.trainers import (
    assert_trees_close,
    batch_of,
    fresh_state,
    random_rows,
    settings_of,
    step,
    trainer_of,
)

SETTINGS = settings_of("modern")


@pytest.fixture(scope="module")
def state():
    trainer = trainer_of(SETTINGS, (2, 2, 2), scan=True)
    return step(trainer, fresh_state(trainer), batch_of(trainer, random_rows(8)))[0]


@pytest.fixture
def folder(tmp_path, state):
    with contextlib.closing(Saver(epath.Path(tmp_path), keep=1)) as saver:
        saver.save(1, state, {})
    return epath.Path(tmp_path)


def test_a_run_that_saves_nothing_deletes_nothing(folder, state):
    shutil.copytree(folder / "1", folder / "2")
    with contextlib.closing(Saver(folder, keep=1)) as saver:
        saver.save(2, state, {})
    assert saved_steps(folder) == [1, 2]


@pytest.mark.parametrize("shape", [(1, 2, 1), (1, 1, 1)])
def test_another_mesh_reads_the_same_values(folder, state, shape):
    restored = restore_state(folder / "1", trainer_of(SETTINGS, shape).abstract_state)
    assert_trees_close(restored, state, 0)
    assert len(jax.tree.leaves(restored)[0].devices()) == shape[1]
    assert checksum(restored.variables.params) == checksum(state.variables.params)


@pytest.mark.parametrize("layers", [1, 3])
def test_another_model_is_refused_by_name(folder, layers):
    with pytest.raises(
        UserError, match=rf"attention/key/kernel is \(2, 32, 32\) there and \({layers}, 32, 32\) here"
    ):
        restore_params(folder / "1", dataclasses.replace(SETTINGS.model, layers=layers))


def test_a_half_written_checkpoint_is_passed_over(folder, state):
    shutil.copytree(folder / "1", folder / "2.orbax-checkpoint-tmp")
    assert saved_steps(folder) == [1]
    with contextlib.closing(Saver(folder, keep=1)) as saver:
        saver.save(2, state, {})
    assert [path.name for path in folder.iterdir()] == ["2"]


def test_a_failed_write_is_raised_and_the_earlier_checkpoint_survives(folder, state):
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    saver = Saver(folder, keep=1)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(OSError, match="Could not write a checkpoint"):
            saver.save(2, state, {})
            saver.save(3, state, {})
        with pytest.raises(OSError, match="Could not write a checkpoint"):
            saver.close()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert saved_steps(folder) == [1]
    assert_trees_close(restore_params(folder / "1", SETTINGS.model), state.variables.params, 0)


@pytest.mark.parametrize("in_bucket", [False, True])
def test_a_kill_while_the_old_checkpoint_goes_leaves_no_broken_one(folder, state, monkeypatch, in_bucket):
    monkeypatch.setattr(files, "is_remote", lambda path: in_bucket)
    with (
        monkeypatch.context() as killed,
        pytest.raises(SystemExit),
        contextlib.closing(Saver(folder, 1)) as saver,
    ):
        killed.setattr(type(folder), "rmtree", lambda path: sys.exit())
        saver.save(2, state, {})
    assert len(list(folder.iterdir())) == 2 and saved_steps(folder) == [2]


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().length // 2])


def flip(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


# Orbax abandons its other reads, which complain whenever they are collected.
@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(
    ("pattern", "damage"),
    [
        ("params/*/d/*", cut),
        ("params/*/d/*", flip),
        ("training/*/d/*", flip),
        ("params/_METADATA", cut),
        ("training/_METADATA", cut),
        ("_CHECKPOINT_METADATA", cut),
    ],
)
def test_a_damaged_checkpoint_is_named(folder, pattern, damage, caplog):
    damage(max(folder.glob(f"1/{pattern}"), key=lambda path: path.stat().length))
    with pytest.raises(UserError, match=r"/1 cannot be read .* move it away"):
        restore_state(folder / "1", trainer_of(SETTINGS).abstract_state)
    assert not [record for record in caplog.records if record.name == "absl"]
    gc.collect()


def test_the_checksum_is_the_same_on_devices_and_on_the_host(state):
    leaves = [*jax.tree.leaves(state)[:3], jnp.full(3, 1.5, jnp.bfloat16), jnp.ones(3, bool), jnp.int32(-2)]
    assert (
        int(checkpoints._sum_of_bits(leaves)) == checksum(leaves) == checksum(list(map(np.asarray, leaves)))
    )
