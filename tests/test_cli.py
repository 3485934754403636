import signal
import subprocess
import sys

import numpy as np
import pytest

from lmscale import cli
from tests.commands import ROOT, arguments, finish, metrics, start, wait_until, weights


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "Give a config"),
        (["--config=quickstrat.py"], "Did you mean quickstart.py?"),
        (["--config=quickstart.py:small"], "takes nothing after a colon"),
        (["--config=quickstart", "--wrokdir=x"], "workdir"),
        (["--config=quickstart", "config.train.steps=5"], "Cannot use 'config.train.steps=5'"),
        (["--config=quickstart", "--config.train.stpes=5"], "Did you mean train.steps?"),
        (["--config=quickstart", "--config.recipe=new"], "one of paper, modern"),
        (["--config=quickstart", "--config.data.source=missing.txt"], "missing.txt"),
        (["--config=quickstart", "--config.data.source=empty.txt"], "empty.txt"),
        (["--config=quickstart", "--config.eval.tasks=lambda"], "lambada"),
        (["--config=quickstart", "--config.mesh.tensor=3"], "8 device(s)"),
        (["--config=quickstart", "--config.model.vocab_size=100"], "257 pieces but the model only 100"),
        (["--config=quickstart", "--dry-run"], "--dry_run needs --launch"),
        (["--config=quickstart", "--plan", "--target=v9-8"], "v5e"),
        (["--config=broken.py"], "broken.py, line 2: ZeroDivisionError"),
        (["--config=fit.py:x.csv", "--profile"], "--profile is for a job that trains"),
        (["--report", "--workdir=."], "holds no experiment"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing(tmp_path, monkeypatch, capsys, words, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.txt").write_text("\n")
    (tmp_path / "broken.py").write_text("def get_config():\n    return 1 / 0\n")
    assert cli.execute(words) == 2
    captured = capsys.readouterr()
    assert captured.out == ""
    assert message in captured.err and captured.err.count("\n") == 1
    assert not (tmp_path / "experiments").exists()


def test_help_imports_no_jax():
    program = "import sys; from lmscale import cli; cli.execute(['--help']); assert 'jax' not in sys.modules"
    output = subprocess.run(
        [sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True, check=True
    ).stdout
    assert "quickstart" in output and "--workdir" in output


def test_the_settings_page_is_current():
    from docs.make_settings import page

    assert (ROOT / "docs/settings.md").read_text() == page(), "run: python -m docs.make_settings"


def test_interrupted_and_killed_runs_end_with_the_same_bits(tmp_path):
    corpus = tmp_path / "corpus.txt"
    corpus.write_text("".join(f"Line {n} of {n * n}.\n" for n in range(400)))
    # Dropout, packing, and an epoch that ends every 25 steps or so.
    settings = {
        "data__source": corpus,
        "data__documents": "line",
        "train__isolate_documents": True,
        "model__dropout": 0.1,
    }
    settings |= {"train__steps": 1500, "train__checkpoint_every": 500}
    finish(start(arguments(tmp_path / "whole", **settings)))

    run, reached = tmp_path / "cut/tiny", 0
    for number in (signal.SIGINT, signal.SIGTERM):
        process = start(arguments(run.parent, **settings))
        wait_until(lambda reached=reached: len(metrics(run)) > reached + 7, process)
        process.send_signal(number)
        assert "Traceback" not in finish(process, 128 + number)
        reached = max(metrics(run))
        assert [path.name for path in (run / "checkpoints").iterdir()] == [str(reached)]
    process = start(arguments(run.parent, **settings))
    wait_until(lambda: list(run.glob("checkpoints/*tmp*")), process)
    process.kill()
    finish(process, -signal.SIGKILL)
    finish(start(arguments(run.parent, **settings)))

    for name in ("loss", "learning_rate", "val_loss"):
        assert metrics(run, name) == metrics(tmp_path / "whole/tiny", name)
    np.testing.assert_array_equal(weights(run), weights(tmp_path / "whole/tiny"))
