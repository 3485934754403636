"""Whole commands in this process, on its eight virtual devices."""

import csv
import json
import logging
import shutil

import numpy as np
import pytest
from etils import epath

from lmscale import cli
from lmscale.errors import Stopped
from lmscale.files import locked
from lmscale.jobs.running import training, training_run
from lmscale.report.sweep import read_sweep
from tests.commands import arguments, metrics, summary, weights


@pytest.fixture
def batches(monkeypatch):
    """The (run, step) of every batch that is read. Plots are left out, to save time."""
    read, batch = [], training_run.Run.batch
    monkeypatch.setattr(
        training_run.Run, "batch", lambda run, step: read.append((run.folder.name, step)) or batch(run, step)
    )
    monkeypatch.setattr(training, "build_report", lambda workdir: None)
    return read


def train(workdir, **changes):
    return cli.execute(arguments(workdir, **changes))


def test_a_sweep_leaves_its_files_and_beats_the_baseline(tmp_path):
    scoring = {"eval__tasks": "rule_copy", "eval__shots": "0,1", "eval__limit": 4, "eval__every": 40}
    assert train(tmp_path, sweep__seed="0,1", train__steps=80, recipe="modern", **scoring) == 0
    rows = list(csv.DictReader((tmp_path / "results.csv").open()))
    losses = [row for row in rows if row["metric"] == "val_loss"]
    assert [row["seed"] for row in losses] == ["0", "1"]
    assert all(float(row["value"]) < float(row["baseline"]) for row in losses)
    assert {(row["task"], row["shots"]) for row in rows} == {
        ("validation", ""),
        ("rule_copy", "0"),
        ("rule_copy", "1"),
    }
    run = tmp_path / "tiny-seed=1"
    assert list(metrics(run)) == list(range(1, 81))
    assert metrics(run)[1] == pytest.approx(np.log(257), abs=0.05)
    assert metrics(run, "val_loss")[80] == float(losses[1]["value"]) != float(losses[0]["value"])
    assert list(metrics(run, "scores")) == [40, 80]
    assert list(run.glob("tensorboard/events.*")) and list(tmp_path.glob("plots/*.png"))
    (tmp_path / "report.html").unlink()
    assert cli.execute(["--report", f"--workdir={tmp_path}"]) == 0
    assert "tiny-seed=1" in (tmp_path / "report.html").read_text()


def test_repeating_and_widening_train_only_what_is_new(tmp_path, batches):
    assert train(tmp_path) == train(tmp_path, train__log_every=5) == 0
    assert len(batches) == 20
    assert train(tmp_path, sweep__seed="0,1") == 0
    assert {name for name, _ in batches[20:]} == {"tiny-seed=1"}
    assert [summary(tmp_path / name)["variant"] for name in ("tiny", "tiny-seed=1")] == [
        {"seed": 0},
        {"seed": 1},
    ]


def test_new_tasks_score_a_finished_run_without_training_it(tmp_path, batches, capsys):
    train(tmp_path, sweep__seed="0,1")
    scoring = {"eval__tasks": "rule_copy", "eval__shots": "0", "eval__limit": 4}
    assert train(tmp_path, **scoring) == 2
    assert "tiny-seed=1, which was scored with another eval.tasks" in capsys.readouterr().err
    before = summary(tmp_path / "tiny-seed=0")["scores"]
    assert train(tmp_path, sweep__seed="0,1", **scoring) == 0
    after = summary(tmp_path / "tiny-seed=0")["scores"]
    assert len(batches) == 40
    assert (after[:2], after[2]["task"]) == (before, "rule_copy")


def test_a_report_never_mixes_old_and_new_scores(tmp_path, batches):
    sweep = {"sweep__seed": "0,1", "eval__tasks": "rule_copy", "eval__shots": "0"}
    train(tmp_path, eval__limit=4, **sweep)
    assert cli.execute([*arguments(tmp_path, eval__limit=6, **sweep), "--only=tiny-seed=0"]) == 0
    report = read_sweep(epath.Path(tmp_path))
    assert [[score.items for score in run.scores[2:] if score.primary] for run in report.runs] == [[6], []]
    assert "tiny-seed=1 are left out" in report.experiment.notes[-1]


def test_a_sweep_of_optimizers_can_be_done_in_parts(tmp_path, batches):
    words = arguments(tmp_path, train__steps=2, recipe="modern", sweep__optimizer__name="muon,adamw")
    assert cli.execute([*words, "--only=tiny-name=muon"]) == cli.execute(words) == 0
    assert metrics(tmp_path / "tiny-name=adamw", "learning_rate")[1] <= 0.01


def test_a_finished_run_without_its_checkpoint_is_not_trained_again(tmp_path, batches, capsys):
    train(tmp_path)
    shutil.rmtree(tmp_path / "tiny/checkpoints")
    assert train(tmp_path) == 0
    assert train(tmp_path, eval__tasks="rule_copy") == 2
    assert "its checkpoint is gone" in capsys.readouterr().err
    assert len(batches) == len(metrics(tmp_path / "tiny")) == 20


def test_another_experiment_is_refused_and_nothing_changes(tmp_path, batches, capsys):
    corpus = tmp_path / "corpus.txt"
    corpus.write_text("".join(f"Line {n} of the text.\n" for n in range(300)))
    data, workdir = {"data__source": corpus, "data__documents": "line"}, tmp_path / "work"
    assert train(workdir, **data) == 0
    before = {path: path.read_bytes() for path in workdir.rglob("*") if path.is_file()}
    for changes in ({}, {"sweep__seed": "5,6"}):
        assert train(workdir, train__steps=30, optimizer__beta1=0.8, **data, **changes) == 2
        assert "train.steps is 20, not 30; optimizer.beta1 is 0.9, not 0.8" in capsys.readouterr().err
    moved = corpus.rename(tmp_path / "moved.txt")
    corpus.write_text("".join(f"Line {n} of another text.\n" for n in range(300)))
    assert train(workdir, **data) == 2
    assert "the training text or its tokens differ" in capsys.readouterr().err
    assert before == {path: path.read_bytes() for path in workdir.rglob("*") if path.is_file()}
    assert train(workdir, data__source=moved, data__documents="line") == 0
    assert len(batches) == 20


def test_somebody_elses_files_are_left_alone(tmp_path, capsys):
    (tmp_path / "results.csv").write_text("mine")
    assert train(tmp_path) == 2
    assert "results.csv that lmscale did not write" in capsys.readouterr().err


def test_a_run_that_another_process_holds_is_refused(tmp_path, batches, capsys):
    train(tmp_path)
    with locked(epath.Path(tmp_path / "tiny")):
        assert train(tmp_path) == 2
    assert "Another process" in capsys.readouterr().err


def test_each_branch_equals_its_separate_run(tmp_path, batches):
    wsd = {"train__schedule": "wsd", "train__warmup_steps": 2, "train__steps": None}
    assert train(tmp_path / "shared", sweep__train__steps="30,10,20,40,50,60", **wsd) == 0
    assert len(batches) == 0.8 * 60 + 0.2 * 210 < 210 / 2
    assert train(tmp_path / "shared", sweep__train__steps="45", **wsd) == 0
    assert batches[90:] == [("tiny-steps=45", step) for step in range(33, 46)]
    for steps in (45, 60):
        alone, branch = tmp_path / str(steps) / "tiny", tmp_path / "shared" / f"tiny-steps={steps}"
        train(alone.parent, **wsd | {"train__steps": steps})
        assert metrics(branch) == metrics(alone)
        np.testing.assert_array_equal(weights(branch), weights(alone))


def test_a_run_that_diverges_or_fails_does_not_end_the_sweep(tmp_path, batches, monkeypatch):
    def batch(run, step, working=training_run.Run.batch):
        if run.settings.optimizer.learning_rate == 0.002:
            raise OSError("the disk went away")
        return working(run, step)

    with monkeypatch.context() as broken:
        broken.setattr(training_run.Run, "batch", batch)
        assert train(tmp_path, sweep__optimizer__learning_rate="1e30,10,0.002,0.001") == 3
    runs = {
        run["variant"]["optimizer.learning_rate"]: run
        for run in (summary(path.parent) for path in tmp_path.glob("*/summary.json"))
    }
    assert {rate: run["status"] for rate, run in runs.items()} == {
        1e30: "diverged",
        10: "diverged",
        0.002: "failed",
        0.001: "finished",
    }
    assert "not finite" in runs[1e30]["reason"] and "disk went away" in runs[0.002]["reason"]
    batches.clear()
    assert train(tmp_path, sweep__optimizer__learning_rate="1e30,10,0.002,0.001") == 0
    assert {name for name, _ in batches} == {"tiny-learning_rate=0.002"}
    assert summary(tmp_path / "tiny-learning_rate=0.002")["reason"] == ""


def test_a_stop_during_validation_loses_nothing(tmp_path, batches, monkeypatch):
    train(tmp_path / "whole", train__validate_every=10)
    with monkeypatch.context() as stopping:
        stopping.setattr(training_run.Run, "_carry_on", lambda *_: (_ for _ in ()).throw(Stopped(2)))
        assert train(tmp_path / "cut", train__validate_every=10) == 130
    assert [path.name for path in (tmp_path / "cut/tiny/checkpoints").iterdir()] == ["10"]
    assert train(tmp_path / "cut", train__validate_every=10) == 0
    for name in ("loss", "val_loss"):
        assert metrics(tmp_path / "cut/tiny", name) == metrics(tmp_path / "whole/tiny", name)


def test_a_ramp_and_uneven_passes_train_on_the_same_rows(tmp_path, batches):
    ramp = {"train__batch_size": 12, "train__ramp_from": 6, "train__ramp_fraction": 0.5, "train__steps": 6}
    assert train(tmp_path / "a", **ramp) == train(tmp_path / "b", train__micro_batch=1, **ramp) == 0
    assert list(np.diff([0, *metrics(tmp_path / "a/tiny", "tokens").values()]) // 32) == [6, 6, 6, 6, 12, 12]
    assert metrics(tmp_path / "a/tiny") == pytest.approx(metrics(tmp_path / "b/tiny"), abs=1e-5)


def test_profile_writes_a_trace(tmp_path, batches):
    assert cli.execute([*arguments(tmp_path), "--profile"]) == 0
    assert list(tmp_path.glob("tiny/profile/**/*.xplane.pb"))


def test_a_trial_says_so_and_gives_the_full_command(tmp_path, batches, caplog):
    with caplog.at_level(logging.INFO, "lmscale"):
        assert (
            train(
                tmp_path,
                config="gpt3_family.py:small",
                model__heads=2,
                train__length=32,
                train__steps=2,
                train__validation_tokens=32,
            )
            == 0
        )
    assert "--config.data.source=PATH" in caplog.text
    assert "This is a trial" in json.loads((tmp_path / "experiment.json").read_text())["notes"][0]
    assert metrics(tmp_path / "small")[1] == pytest.approx(np.log(257), abs=0.1)
    assert summary(tmp_path / "small")["params"] > 50257 * 16
