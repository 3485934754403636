import json
import shutil

import numpy as np
import pytest

import lmscale
from lmscale.cli import execute
from tests.commands import metrics, summary

TOPICS = [[stem + ending for ending in "abcdefgh"] for stem in ("river", "castle", "planet", "violin")]
METHODS = ("skipgram", "glove", "fasttext")


def command(folder, methods, *more):
    settings = [
        f"data.source={folder / 'text.txt'}",
        "data.documents=line",
        f"eval.tasks={folder / 'pairs.tsv'}",
    ]
    settings += ["train.steps=60", "train.batch_size=8", "train.length=128", "objective.at_once=128"]
    settings += ["train.checkpoint_every=30", "train.keep_checkpoints=2", "train.validate_every=60"]
    settings += ["eval.neighbours=Rivera,riverz", "report.bootstrap=100", *more]
    flags = [f"--config=word_vectors.py:tiny,{methods}", f"--workdir={folder / 'runs'}"]
    return [*flags, *(f"--config.{setting}" for setting in settings)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Each line of the text keeps to one topic."""
    folder, rng = tmp_path_factory.mktemp("vectors"), np.random.default_rng(0)
    lines = (" ".join(rng.choice(TOPICS[index % 4], 30)) + " and" for index in range(1000))
    fillers = (" ".join(f"x{word}" for word in rng.integers(40, size=3)) for _ in range(200))
    (folder / "text.txt").write_text("\n".join([*lines, *fillers]))
    pairs = [f"{a[0]}\t{b[i]}\t{int(a is b)}\n" for a in TOPICS for b in TOPICS for i in (1, 2)]
    (folder / "pairs.tsv").write_text("".join(pairs))
    assert execute(command(folder, ",".join(METHODS))) == 0
    return folder


@pytest.mark.parametrize("method", METHODS)
def test_words_of_a_topic_end_up_together(folder, method):
    run = folder / "runs" / method
    scores = {score["metric"]: score for score in summary(run)["scores"]}
    assert scores["val_loss"]["value"] < scores["val_loss"]["baseline"]
    assert scores["spearman"]["value"] > 0.7 and scores["coverage"]["value"] == 1
    vectors = lmscale.load(run)
    assert {word for word, _ in vectors.neighbours("Castlea", 7)} == set(TOPICS[1][1:])
    exported = np.loadtxt(run / "vectors.txt", np.float32, skiprows=1, usecols=range(1, 33))
    assert np.array_equal(exported, vectors.matrix)
    assert vectors.neighbours("rivera")[0][0] in (folder / "runs" / "report.html").read_text()


def test_fasttext_places_unseen_words(folder):
    vectors = lmscale.load(folder / "runs" / "fasttext")
    assert "riverz" not in vectors and {word for word, _ in vectors.neighbours("riverz", 8)} == set(TOPICS[0])


def test_resuming_is_exact(folder):
    run = folder / "runs" / "glove"
    before = (run / "vectors.bin").read_bytes(), metrics(run)
    shutil.rmtree(run / "checkpoints" / "60")
    (run / "vectors.bin").unlink()
    (run / "summary.json").write_text(json.dumps(summary(run) | {"status": "running", "scored_with": ""}))
    assert execute(command(folder, ",".join(METHODS))) == 0
    assert ((run / "vectors.bin").read_bytes(), metrics(run)) == before


@pytest.mark.parametrize(
    "method, setting, message",
    [
        ("glove", "objective.negatives=5", "objective.negatives does not apply to glove"),
        ("cbow", "optimizer.weight_decay=0.1", "optimizer.weight_decay does not apply"),
        ("cbow", "data.tokenizer=bytes", "take no data.tokenizer"),
        ("cbow", "objective.epochs=2", "only one of objective.epochs"),
        ("cbow", "data.min_count=99999", "lower data.min_count"),
    ],
)
def test_refusals(folder, capsys, method, setting, message):
    assert execute(command(folder, method, setting)) == 2
    assert message in capsys.readouterr().err
