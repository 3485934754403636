import csv
import dataclasses

import pytest
from etils import epath

from lmscale import cli
from lmscale.jobs import lineage, pretrain
from lmscale.jobs.configuring.config_file import load_config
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
