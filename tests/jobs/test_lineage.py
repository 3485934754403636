import csv
import dataclasses

import pytest
from etils import epath

from lmscale import cli
from lmscale.jobs import lineage, pretrain
from lmscale.jobs.configuring.config_file import load_config
from lmscale.jobs.configuring.fields import flatten
from lmscale.jobs.configuring.request import Request
from lmscale.jobs.configuring.sweep import expand
from lmscale.parallel.mesh import this_machine

OBJECTIVES = ["causal", "masked", "replaced", "permuted", "denoising", "two_way"]


def request_for(size, workdir="", **overrides):
    return Request(load_config(f"lineage.py:{size}").values, epath.Path(workdir), overrides)


@pytest.mark.parametrize("size", ["tiny", "small", "base"])
def test_six_objectives_get_equal_compute(size):
    points = expand(request_for(size), lineage.Settings)
    assert [point.settings.objective.name for point in points[:6]] == OBJECTIVES
    for point in points:
        plan = pretrain.plan_for(point.settings, this_machine())
        assert plan.flops == pytest.approx(point.settings.train.flops, rel=0.03)


def test_each_run_is_fine_tuned_beside_an_untrained_one(tmp_path):
    changes = {
        "finetune.limit": 32,
        "finetune.dev_limit": 32,
        "finetune.epochs": 1,
        "optimizer.name": "adamw",
    }
    request = request_for("tiny", tmp_path, **changes, **{"sweep.train.flops": "1e9"})
    request = dataclasses.replace(request, config={**request.config, "runs": request.config["runs"][1:2]})
    assert lineage.run(request) == 0
    with open(tmp_path / "results.csv") as file:
        rows = [(row["run"], row["task"]) for row in csv.DictReader(file) if row["primary"] == "True"]
    assert rows == [
        ("masked-flops=1e9-which_rule", "which_rule"),
        ("not_pretrained-which_rule", "which_rule"),
    ]
    assert (tmp_path / "plots/score_vs_pretraining.png").exists()


def test_a_missing_task_is_refused_before_pre_training(tmp_path, capsys):
    flags = ["--config.finetune.tasks=mrpc", f"--config.finetune.data_dir={tmp_path}"]
    assert cli.execute(["--config=lineage.py:tiny", f"--workdir={tmp_path}/work", *flags]) == 2
    assert "MRPC" in capsys.readouterr().err and not (tmp_path / "work").exists()


def test_the_plan_is_that_of_the_pre_training(capsys):
    assert lineage.show_plan(request_for("base"), "v5e-8") == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines() if "-flops=" in line[:20]]
    assert [float(row[4]) for row in rows] == pytest.approx([1e18] * 6 + [4e18] * 6 + [1.6e19] * 6, rel=0.01)


def test_masking_lowers_the_rate_of_pre_training_but_not_of_fine_tuning():
    def rates(**overrides):
        points = expand(request_for("tiny", **overrides), lineage.Settings)[:3]
        runs = [flatten(dataclasses.asdict(point.settings)) for point in points]
        return [run["optimizer.learning_rate"] for run in runs], list(map(lineage._peak_rate, runs))

    assert rates() == ([0.05, 0.0194, 0.0194], [0.05] * 3)
    assert rates(**{"optimizer.learning_rate": 0.01}) == ([0.01] * 3, [0.01] * 3)
