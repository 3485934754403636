import shutil
import subprocess
import sys

import pytest

import lmscale
from lmscale import cli, results
from lmscale.errors import UserError
from lmscale.loading import find_model
from lmscale.report import build

SCORING = ["--config.eval.tasks=rule_copy", "--config.eval.shots=1", "--config.eval.limit=3"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A workdir with one real run, of the modern recipe and with a start token."""
    workdir = tmp_path_factory.mktemp("trained")
    short = [
        "--only=1x16",
        "--config.train.steps=4",
        "--config.eval.start_token=True",
        "--config.train.validation_tokens=512",
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(build, "write_report", lambda *_: None)
        assert cli.execute(["--config=quickstart.py", f"--workdir={workdir}", *short, *SCORING]) == 0
    return workdir


def test_importing_the_package_starts_no_jax():
    check = "import lmscale, sys; assert 'jax' not in sys.modules and not hasattr(lmscale, 'other')"
    subprocess.run([sys.executable, "-c", check], check=True)


def test_a_run_loads_from_its_folder_or_its_workdir_with_its_start_token(trained):
    model = lmscale.load(trained / "1x16")
    assert lmscale.load(str(trained)).fingerprint == model.fingerprint
    assert model.spare_tokens(["abc"]) == [96 - 4]
    assert lmscale.load(trained, start_token=False).spare_tokens(["abc"]) == [96 - 3]


def test_evaluate_repeats_the_scores_of_training_and_leaves_the_run_alone(
    trained, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(build, "write_report", lambda *_: None)
    before = {path: path.stat().st_mtime_ns for path in trained.rglob("*")}
    command = [f"--config=evaluate.py:{trained}", *SCORING]
    for own in (trained, trained / "1x16"):
        assert cli.execute([*command, f"--workdir={own}"]) == 2
        assert "--workdir of its own" in capsys.readouterr().err
    assert cli.execute([*command, f"--workdir={tmp_path}"]) == 0
    assert {path: path.stat().st_mtime_ns for path in trained.rglob("*")} == before
    then, now = (results.read_summary(workdir / "1x16") for workdir in (trained, tmp_path))
    # A records file is named after the weights and prompts, so this compares those too.
    assert now.scores == tuple(score for score in then.scores if score.task == "rule_copy")
    assert (now.params, now.tokens, now.flops) == (then.params, then.tokens, then.flops)


def test_an_exported_run_scores_as_the_run_does(trained, tmp_path):
    assert cli.execute([f"--config=export.py:{trained}", f"--workdir={tmp_path}"]) == 0
    ours, exported = (lmscale.load(folder).score([("cat=", "cat\n")])[0] for folder in (trained, tmp_path))
    assert exported.logprob == pytest.approx(ours.logprob, abs=1e-4)


def test_folders_that_are_not_one_model_are_explained(trained, tmp_path):
    with pytest.raises(UserError, match="holds no model"):
        find_model(tmp_path)
    for name in ("first", "second"):
        shutil.copytree(trained / "1x16", tmp_path / name)
    shutil.rmtree(tmp_path / "second" / "checkpoints")
    for model, message in {
        tmp_path: r"holds 2 runs\. Name one: .*first, .*second",
        tmp_path / "second": "no checkpoint yet",
        tmp_path / "first" / "checkpoints" / "4": "Give the run's folder, .*first",
        tmp_path / "first" / "config.json": "is a file",
        tmp_path / "third": "There is no folder",
        " ": "Name a model",
    }.items():
        with pytest.raises(UserError, match=message):
            find_model(model)
    with pytest.raises(UserError, match="float32 or bfloat16"):
        lmscale.load(trained, precision="float16")


def test_a_model_in_a_bucket_names_the_extra_that_it_needs(monkeypatch):
    monkeypatch.setattr("lmscale.loading.find_spec", lambda _: None)
    with pytest.raises(UserError, match=r"lmscale\[gcs\]"):
        find_model("gs://bucket/run")
