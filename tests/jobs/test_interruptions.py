import signal

import numpy as np

from lmscale import cli
from lmscale.jobs.running import training
from lmscale.parallel import hosts
from tests.commands import arguments, finish, metrics, weights
from tests.interrupted import start


def test_interrupted_and_killed_runs_end_with_the_same_bits(tmp_path, monkeypatch):
    monkeypatch.setattr(training, "build_report", lambda workdir: None)
    corpus = tmp_path / "corpus.txt"
    corpus.write_text("".join(f"Line {n} of {n * n}.\n" for n in range(150)))
    # Dropout, packing, and an epoch that ends every ten steps or so.
    settings = {"data__source": corpus, "data__documents": "line", "train__isolate_documents": True}
    settings |= {"model__dropout": 0.1, "train__steps": 45, "train__checkpoint_every": 15}
    assert cli.execute(arguments(tmp_path / "whole", **settings)) == 0
    run, words = tmp_path / "cut/tiny", arguments(tmp_path / "cut", **settings)

    def saved():
        return sorted(path.name for path in (run / "checkpoints").iterdir())

    with monkeypatch.context() as patch:
        patch.setattr(
            hosts, "doing", lambda what, **_: what == "step 4" and signal.raise_signal(signal.SIGINT)
        )
        assert cli.execute(words) == 130
    assert saved() == [str(max(metrics(run)))] and 4 <= max(metrics(run)) < 15
    assert "Traceback" not in finish(start(words, "step 17", signal.SIGTERM), 143)
    stopped = max(metrics(run))
    assert saved() == [str(stopped)] and 17 <= stopped < 30
    finish(start(words, "saving", signal.SIGKILL), -signal.SIGKILL)
    assert saved() == [str(stopped), "30.orbax-checkpoint-tmp"]
    assert cli.execute(words) == 0

    assert saved() == ["45"] and metrics(run, "epochs")[45] > 3
    for name in ("loss", "learning_rate", "val_loss"):
        assert metrics(run, name) == metrics(tmp_path / "whole/tiny", name)
    np.testing.assert_array_equal(weights(run), weights(tmp_path / "whole/tiny"))
