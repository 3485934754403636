import itertools
import json
import pathlib
import runpy

import pytest
from etils import epath

from lmscale import results
from lmscale.errors import UserError
from lmscale.jobs import fit
from lmscale.jobs.configuring.request import Request
from lmscale.report.build import build_report

CONFIG = pathlib.Path(__file__).parents[2] / "configs" / "fit.py"


def run(tmp_path, text, **overrides):
    (tmp_path / "runs.csv").write_text(text)
    config = runpy.run_path(str(CONFIG))["get_config"](str(tmp_path / "runs.csv")).to_dict()
    assert config.pop("job") == "fit"
    workdir = epath.Path(tmp_path / config.pop("name"))
    fit.run(Request(config, workdir, {"report.bootstrap": 100, **overrides}, "lmscale --config=fit.py"))
    return workdir


def test_a_table_gives_unrounded_coefficients_an_allocation_and_a_report_that_can_be_rebuilt(
    tmp_path, capsys
):
    grid = itertools.product((1e7, 3e7, 2e8, 1e9), (1e9, 7e9, 5e10))
    rows = "".join(f"{n},{d},{1.7 + 400 / n**0.341234 + 410 / d**0.28}\n" for n, d in grid)
    workdir = run(tmp_path, "N,tokens,loss\n" + rows, **{"columns.params": "N", "report.budgets": "1e21"})

    saved = (workdir / "fit.json").read_text()
    content = json.loads(saved)
    assert content["alpha"] == pytest.approx(0.341234, abs=1e-6)
    assert set(content["intervals"]) == {"E", "A", "B", "alpha", "beta"}
    assert content["parameter_count"] == "the column 'N'"
    best = (0.341234 * 400 / (0.28 * 410)) ** (1 / 0.621234) * (1e21 / 6) ** (0.28 / 0.621234)
    assert content["groups"][0]["allocations"][0]["params"]["value"] == pytest.approx(best, rel=1e-3)
    assert f"1e+21 FLOPs: {best / 1e9:.3g}B parameters" in capsys.readouterr().out

    for path in (tmp_path / "runs.csv", workdir / "fit.json", workdir / "report.html"):
        path.unlink()
    build_report(workdir)
    assert (workdir / "fit.json").read_text() == saved
    assert "what size and how many tokens" in (workdir / "report.html").read_text()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [({}, "No law fits the 2 runs.*at least 3"), ({"report.holdout": "huge"}, "'huge', which is no run")],
)
def test_nothing_is_written_without_a_fit(tmp_path, overrides, message):
    with pytest.raises(UserError, match=message):
        run(tmp_path, "params,tokens,loss\n1e6,1e9,3\n1e7,1e9,2.5\n", **overrides)
    assert not (tmp_path / "fit-runs").exists()


def test_a_sweeps_folder_is_not_overwritten(tmp_path):
    results.write_experiment(epath.Path(tmp_path / "fit-runs"), results.Experiment("pretrain", ""))
    with pytest.raises(UserError, match="holds another experiment"):
        run(tmp_path, "params,tokens,loss\n1e6,1e9,3\n")
