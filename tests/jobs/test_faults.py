"""Damaged files, full disks and second processes end in recovery or a clear error."""

import errno
import json
import os
import pickle
import shutil
import struct

import numpy as np
import pytest
from etils import epath

import lmscale
from lmscale import cli, files, results
from lmscale.errors import UserError
from lmscale.jobs import pretrain
from lmscale.jobs.running import registry, training
from lmscale.kagnet.cache import remembered
from lmscale.training import logbook
from lmscale.training.logbook import Logbook
from tests.commands import arguments, metrics, summary, weights

SCORING = {"eval__tasks": "rule_copy", "eval__shots": "0", "eval__limit": 4}


def train(workdir, **changes):
    return cli.execute(arguments(workdir, **SCORING | changes))


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(training, "build_report", lambda workdir: None)
        workdir = tmp_path_factory.mktemp("finished")
        assert train(workdir) == 0
        yield workdir


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "work") / "tiny"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_following_the_advice_on_damaged_records_gives_the_same_scores(run, finished, capsys, caplog):
    (records,) = run.glob("evals/*")
    for path in run.parent / "experiment.json", run / "summary.json":
        os.truncate(path, 20)
        assert train(run.parent) == 2
        assert f"{path} is not valid JSON" in (error := capsys.readouterr().err) and "Delete it" in error
        path.unlink()
    assert train(run.parent, optimizer__beta1=0.5) == 2
    assert "a different experiment" in capsys.readouterr().err

    for size in records.stat().st_size - 1, 0:
        (run / "summary.json").unlink(missing_ok=True)
        os.truncate(records, size)
        os.truncate(run / "metrics.jsonl", 10)
        (remnant := run / "evals/.killed.partial").touch()
        assert train(run.parent) == 0
        assert summary(run) == summary(finished / "tiny")
        assert records.read_bytes() == (finished / "tiny/evals" / records.name).read_bytes()
        assert not remnant.exists()
    assert "metrics.jsonl lacks steps 1 to 20" in caplog.text


def test_checkpoints_whose_settings_are_lost_are_not_resumed(run, capsys):
    for damage in lambda path: os.truncate(path, 20), os.remove:
        damage(run / "config.json")
        assert train(run.parent, optimizer__beta1=0.5) == 2
        assert "config.json is missing or damaged" in capsys.readouterr().err


def test_a_command_that_finds_a_run_taken_changes_nothing(run, capsys):
    before = contents(run.parent)
    with files.locked(run):
        assert train(run.parent, eval__limit=5) == 2
    assert "Another process" in capsys.readouterr().err
    assert contents(run.parent) == before


def test_of_two_experiments_that_start_together_the_second_is_refused(
    finished, tmp_path, monkeypatch, capsys
):
    def overtaken(*args, register=registry.register):
        shutil.copytree(finished, tmp_path, dirs_exist_ok=True)
        return register(*args)

    monkeypatch.setattr(registry, "register", overtaken)
    assert train(tmp_path, optimizer__beta1=0.5) == 2
    assert "optimizer.beta1 is 0.9, not 0.5" in capsys.readouterr().err


def test_a_full_disk_ends_the_sweep_and_the_same_command_resumes(finished, tmp_path, monkeypatch, capsys):
    def full(path, sync=files.sync):
        if f"{os.sep}20{os.sep}" in os.fspath(path):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        sync(path)

    settings = {"sweep__seed": "0,1", "train__checkpoint_every": 10}
    with monkeypatch.context() as patch:
        patch.setattr(files, "sync", full)
        assert train(tmp_path, **settings) == 1
    assert "(No space left on device). Earlier ones are intact" in capsys.readouterr().err
    assert (tmp_path / "tiny-seed=0/checkpoints/10").exists() and not (tmp_path / "tiny-seed=1").exists()
    assert train(tmp_path, **settings) == 0
    assert metrics(tmp_path / "tiny-seed=0") == metrics(finished / "tiny")
    # Only a save that is known to be on the disk retires the one before.
    assert sorted(path.name for path in tmp_path.glob("*/checkpoints/*")) == ["10", "20", "20"]


def test_an_earlier_checkpoint_does_not_pass_for_a_lost_last_one(finished, tmp_path):
    settings = {"train__checkpoint_every": 15, "train__keep_checkpoints": 2, "eval__tasks": ""}
    assert train(tmp_path, **settings) == 0
    shutil.rmtree(tmp_path / "tiny/checkpoints/20")
    with pytest.raises(UserError, match="Repeat its command"):
        lmscale.load(tmp_path)
    assert train(tmp_path, **settings) == 0
    np.testing.assert_array_equal(weights(tmp_path / "tiny"), weights(finished / "tiny"))


def test_lost_best_weights_are_not_replaced_by_the_last(finished, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(pretrain.Pretraining, "merit", lambda course, scores: scores[0].value)
    settings = {"train__validate_every": 10, "eval__tasks": ""}
    assert train(tmp_path, **settings) == 0
    shutil.rmtree(tmp_path / "tiny/best")
    with pytest.raises(UserError, match="best, which held the run's weights, is gone"):
        lmscale.load(tmp_path)
    (tmp_path / "tiny/summary.json").unlink()
    assert train(tmp_path, **settings) == 3
    assert "is gone" in capsys.readouterr().out


def test_a_write_that_fails_names_the_file_and_keeps_the_old_one(tmp_path):
    files.write_atomically(path := tmp_path / "summary.json", "old")
    with pytest.raises(OSError, match=r"No space.*summary.json"), files.writing(path) as file:
        file.write(b"half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    assert contents(tmp_path) == {path: b"old"}


def test_half_a_line_of_metrics_is_never_built_on(tmp_path, monkeypatch):
    def half(path, mode):
        with open(path, mode) as file:
            file.write(b'{"step": 2, "lo')
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    folder, lines = epath.Path(tmp_path), [{"step": step, "loss": step / 4} for step in (1, 2)]
    book = Logbook(folder, lines[:1], write=True)
    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"metrics.jsonl"):
        patch.setattr(logbook, "open", half, raising=False)
        book.add(lines[1])
    assert results.read_metrics(folder) == lines[:1]
    book.close()
    assert results.read_metrics(folder) == lines
    (tmp_path / "metrics.jsonl").write_text('{"step": 1, "lo{"step": 1}\n')
    with pytest.raises(UserError, match=r"metrics.jsonl, line 1, is damaged"):
        results.read_metrics(folder)


def test_the_events_are_those_that_tensorboardx_would_write(finished, tmp_path):
    library = logbook._tensorboardx()
    (path,) = finished.glob("tiny/tensorboard/events.out.tfevents.*")
    rest, losses, writer = path.read_bytes(), {}, library.RecordWriter(str(tmp_path / "theirs"))
    while rest:
        (size,) = struct.unpack("<Q", rest[:8])
        event, rest = library.proto.event_pb2.Event.FromString(rest[12 : 12 + size]), rest[16 + size :]
        losses.update((event.step, x.simple_value) for x in event.summary.value if x.tag == "loss")
        writer.write(event.SerializeToString())
    writer.close()
    assert losses == metrics(finished / "tiny")
    assert path.read_bytes() == (tmp_path / "theirs").read_bytes()


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_cached_arrays_are_made_again_if_damaged_or_pickled(tmp_path, monkeypatch):
    monkeypatch.setenv("LMSCALE_CACHE", str(tmp_path))
    remembered("key", make := lambda: {"x": np.arange(100)})
    (path,) = tmp_path.glob("kagnet/*")
    whole, trap = path.read_bytes(), Trap(tmp_path / "sprung")
    np.savez(path, x=np.array([trap]))
    for content in path.read_bytes(), pickle.dumps(trap), whole[:-30], whole.replace(b"c\0\0", b"d\0\0"), b"":
        path.write_bytes(content)
        assert remembered("key", make)["x"].tolist() == list(range(100))
    assert not (tmp_path / "sprung").exists()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_run_cannot_name_code_to_load_it_with(run, tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text(f"import os\nos.mkdir({str(tmp_path / 'sprung')!r})\nHandler = None")
    monkeypatch.syspath_prepend(tmp_path)
    path = run / "checkpoints/20/_CHECKPOINT_METADATA"
    stored = json.loads(path.read_text())
    path.write_text(
        json.dumps(stored | {"item_handlers": dict.fromkeys(stored["item_handlers"], "planted.Handler")})
    )
    assert np.isfinite(lmscale.load(run).score([("a", "b")])[0].logprob)
    (run / "tokenizer/lmscale_tokenizer.json").write_bytes(pickle.dumps(Trap(tmp_path / "sprung")))
    with pytest.raises(UserError, match="not valid JSON"):
        lmscale.load(run)
    assert not (tmp_path / "sprung").exists()
