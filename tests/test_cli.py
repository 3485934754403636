import subprocess
import sys

import pytest

from lmscale import cli
from tests.commands import ROOT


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
        (["--config=quickstart", "--workdir=empty.txt"], "is a file"),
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
