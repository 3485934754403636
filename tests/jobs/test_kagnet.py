import json

import pytest

from lmscale.cli import execute
from lmscale.kagnet import transe
from tests.commands import summary


@pytest.fixture(scope="module")
def workdir(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("kagnet")
    settings = ["train.steps=40", "train.validate_every=40", "dev_limit=128", "report.bootstrap=100"]
    command = ["--config=kagnet.py:tiny", f"--workdir={workdir}", *(f"--config.{s}" for s in settings)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(transe, "EPOCHS", 1)  # The task needs no pruning, and TransE has a test of its own.
        assert execute(command) == 0
    return workdir


def test_only_the_graph_solves_the_task(workdir):
    alone, helped = (
        next(score for score in summary(workdir / f"kagnet-use_graph={used}")["scores"] if score["primary"])
        for used in (False, True)
    )
    assert helped["value"] > 0.95 and alone["value"] < 0.4 and helped["synthetic"]


def test_every_answer_comes_with_its_paths(workdir):
    text = (workdir / "kagnet-use_graph=True" / "predictions" / "dev.jsonl").read_text()
    lines = list(map(json.loads, text.splitlines()))
    assert len(lines) == 128
    for line in lines:
        person, place = line["input"][0].split()[2].removesuffix("'s"), line["input"][1 + line["answer"]]
        paths = line["paths"][line["answer"]]
        (path,) = (own["path"] for own in paths if "uses" in own["path"].split()[1])
        assert path.startswith(f"{person} -uses-> ") and path.endswith(f" -kept in-> {place}")
        assert len(line["paths"]) == 4 and sum(own["attention"] for own in paths) == pytest.approx(
            1, abs=1e-3
        )
    assert "-kept in-&gt;" in (workdir / "report.html").read_text()


@pytest.mark.parametrize(
    "config, setting, message",
    [
        ("tiny", "files.graph=mine.csv", "brings its own files"),
        ("tiny", "optimizer.name=muon", "does not apply to KagNet"),
        ("some-model", "task=mrpc", "multiple-choice"),
        ("some-model", "task=commonsenseqa", "Give --config.files.graph"),
        ("", "files.graph=mine.csv", "Name the encoder"),
    ],
)
def test_refusals(tmp_path, capsys, config, setting, message):
    assert execute([f"--config=kagnet.py:{config}", f"--workdir={tmp_path}", f"--config.{setting}"]) == 2
    assert message in capsys.readouterr().err
