"""What the chain and its stages decide before anything is trained."""

import pytest
from etils import epath

from lmscale.jobs.alignment import reward, rlhf, sft
from lmscale.jobs.configuring.config_file import load_config
from lmscale.jobs.configuring.request import Request
from lmscale.jobs.configuring.sweep import expand
from tests.finetuning.examples import write


def tiny_chain(workdir):
    return Request(load_config("rlhf.py:tiny").values, epath.Path(workdir))


def test_the_plan_has_every_stage(tmp_path, capsys):
    assert rlhf.show_plan(tiny_chain(tmp_path), "v5e-8") == 0
    rows = map(str.split, capsys.readouterr().out.splitlines())
    steps = {row[0]: row[3] for row in rows if row and row[0] in rlhf.JOBS}
    assert steps == {"sft": "400", "reward": "200", "ppo": "60"}
    assert not list(tmp_path.iterdir())


def test_a_stage_starts_from_the_folders_that_the_earlier_ones_really_have(tmp_path, monkeypatch):
    configs = {}

    def run_stage(job, request, stage_of):
        configs[job.name] = request.config
        return 0, {job.name: request.workdir / f"{job.name}-seed=0"}

    monkeypatch.setattr(rlhf, "run_stage", run_stage)
    monkeypatch.setattr(rlhf, "_check", lambda *_: None)
    monkeypatch.setattr(rlhf, "conclude", lambda *_: None)
    assert rlhf.run(tiny_chain(tmp_path)) == 0
    assert [config["base"] for config in configs.values()] == [None, *[f"{tmp_path}/sft-seed=0"] * 2]
    assert configs["ppo"]["files.reward"] == f"{tmp_path}/reward-seed=0"


@pytest.mark.parametrize("job", [sft.JOB, reward.JOB])
def test_a_run_is_scored_again_when_its_held_out_records_may_have_changed(tmp_path, job):
    def scored_with(answer):
        name = write(tmp_path / "pairs.jsonl", [{"prompt": "a", "chosen": answer, "rejected": "c"}])
        (point,) = expand(Request({"base": None, "data.source": name}, tmp_path), job.settings, job.defaults)
        return job.scored_with([point.settings])

    assert scored_with("b") == scored_with("b") != scored_with("corrected")


def test_a_length_on_the_command_line_replaces_a_configs_sweep_of_another(tmp_path):
    request = Request({"base": None, "sweep.epochs": [1, 2]}, tmp_path, {"train.steps": 5})
    (point,) = expand(request, sft.Settings, sft.JOB.defaults)
    assert (point.settings.epochs, point.settings.train.steps) == (None, 5)
