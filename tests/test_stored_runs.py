"""Workdirs that releases wrote must open whole. Each archive holds one finished and one stopped run."""

import tarfile

import pytest

import lmscale
from lmscale import cli
from tests.commands import ROOT, metrics, summary

COMMAND = [
    *("--config=gpt2_family.py:tiny", "--config.sweep.recipe=paper,modern"),
    *(
        "--config.model.layers=1",
        "--config.model.width=8",
        "--config.model.head_width=8",
        "--config.model.context=16",
    ),
    *("--config.data.source=corpus.txt", "--config.data.documents=line", "--config.train.steps=20"),
    *(
        "--config.train.batch_size=8",
        "--config.train.validate_every=10",
        "--config.eval.tasks=",
        "--workdir=work",
    ),
]
# Scored by the version that wrote each archive.
LOGPROBS = {"format1.tar.gz": -10.26203}


@pytest.mark.parametrize("archive", LOGPROBS)
def test_a_stored_workdir_loads_resumes_and_reports(tmp_path, monkeypatch, archive):
    with tarfile.open(ROOT / "tests/stored" / archive) as stored:
        stored.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    finished, stopped = tmp_path / "work/tiny-recipe=paper", tmp_path / "work/tiny-recipe=modern"
    assert lmscale.load(finished).score([("Line", " 7")])[0].logprob == pytest.approx(
        LOGPROBS[archive], abs=1e-4
    )
    scores, losses = summary(finished)["scores"], metrics(stopped)

    assert cli.execute(COMMAND) == 0
    assert summary(finished)["scores"][0]["value"] == pytest.approx(scores[0]["value"], abs=1e-5)
    assert losses.items() < metrics(stopped).items() and summary(stopped)["status"] == "finished"
    assert "tiny-recipe=modern" in (tmp_path / "work/results.csv").read_text()
