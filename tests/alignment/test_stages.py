"""Whole jobs, on a mesh of eight devices."""

import csv
import json
import math
import shutil
from dataclasses import replace

import jax
import numpy as np
import pytest
from etils import epath

import lmscale
from lmscale.alignment.functions import find_function
from lmscale.alignment.rewards import find_reward
from lmscale.alignment.splits import records_of
from lmscale.cli import execute
from lmscale.data.tokenizer import ByteTokenizer
from lmscale.errors import UserError
from lmscale.hub.exporting import export_model
from lmscale.jobs.running import training
from lmscale.parallel.mesh import MeshShape, build_mesh
from lmscale.training import checkpoints
from tests.commands import metrics, summary
from tests.tiny_models import hub_folder, random_weights

REWARD = """
def lower_case(prompts, answers):
    return [sum(map(str.islower, answer)) for answer in answers]

def too_few(prompts, answers):
    return [1.0]

def broken(prompts, answers):
    return [1 / 0]

def undefined(prompts, answers):
    return [float("nan") for _ in answers]
"""


def command(config, workdir, settings):
    overrides = [f"--config.{name}={value}" for name, value in settings.items()]
    return [f"--config={config}", f"--workdir={workdir}", "--config.report.bootstrap=100", *overrides]


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    hub_folder(folder / "base")
    (folder / "reward.py").write_text(REWARD)
    (folder / "prompts.txt").write_text("".join(f"n{number}:\n" for number in range(100)))
    rows = ({"prompt": f"n{number}:", "chosen": " good", "rejected": " bad"} for number in range(100))
    (folder / "pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


@pytest.fixture(scope="module")
def chain(inputs, tmp_path_factory):
    """Under LoRA, so that later stages start from a run that holds only its own part."""
    workdir = tmp_path_factory.mktemp("chain")
    settings = {
        **{"stages": "sft,reward,ppo,dpo", "data.source": inputs / "pairs.jsonl", "model.lora_rank": 4},
        **{"train.steps": 6, "train.batch_size": 8, "train.log_every": 1, "train.validate_every": 6},
        **{"optimizer.learning_rate": 0.01, "mesh.fsdp": 2, "mesh.tensor": 2, "model.dropout": 0.1},
        **{"sample.max_tokens": 4, "sample.temperature": 0.7, "files.task": f"{inputs}/reward.py:lower_case"},
        **{
            "ppo.rollouts": 16,
            "ppo.passes": 2,
            "ppo.train.checkpoint_every": 3,
            "ppo.train.keep_checkpoints": 2,
        },
        **{"ppo.data.pretraining.source": inputs / "prompts.txt"},
        **{"ppo.eval.tasks": "rule_copy", "ppo.eval.shots": 1, "ppo.eval.limit": 4},
    }
    assert execute(command(f"rlhf.py:{inputs / 'base'}", workdir, settings)) == 0
    return workdir, settings


def test_before_the_first_update_every_ratio_is_one_and_kl_is_zero(chain):
    ratio, clipped, kl = (metrics(chain[0] / "ppo", name) for name in ("ratio", "clipped", "kl"))
    assert (ratio[1], clipped[1], kl[1]) == (pytest.approx(1, abs=1e-6), 0, pytest.approx(0, abs=1e-6))
    assert abs(ratio[2] - 1) > 1e-4
    # A round is four steps, and the next starts from a ratio of one again.
    assert ratio[5] == pytest.approx(1, abs=1e-6)
    assert kl[4] == kl[1] != kl[5]


@pytest.mark.parametrize("stage", ["reward", "dpo"])
def test_preferences_are_learnt_from_a_loss_of_ln_2(chain, stage):
    assert metrics(chain[0] / stage)[1] == pytest.approx(math.log(2), abs=1e-6)
    assert metrics(chain[0] / stage, "val_acc")[6] == 1


def test_the_reward_run_gives_the_demonstrations_a_mean_of_zero(chain, inputs):
    records = records_of(str(inputs / "pairs.jsonl"), "demonstrations")
    reward, mesh = find_reward(str(chain[0] / "reward")), build_mesh(MeshShape(2, 2, 2))
    good, bad = (
        reward([r.prompt for r in records], [r.answers[n] for r in records], mesh)["reward"] for n in (0, 1)
    )
    assert good.mean() == pytest.approx(0, abs=1e-5)
    assert bad.mean() < -0.01


def test_the_results_set_a_policy_beside_its_start(chain):
    with open(chain[0] / "results.csv") as file:
        values = {
            (row["run"], row["task"], row["metric"]): float(row["value"]) for row in csv.DictReader(file)
        }
    assert values["ppo", "held_out", "task_score_before"] == values["sft", "held_out", "task_score"]
    assert {("ppo", "rule_copy", "acc"), ("ppo", "rule_copy", "acc_before")} <= values.keys()
    samples = {stage: summary(chain[0] / stage)["tables"][0]["rows"] for stage in ("sft", "ppo")}
    assert [row[1] for row in samples["ppo"]] == [row[2] for row in samples["sft"]]
    assert "Few-shot scores before and after" in (chain[0] / "report.html").read_text()
    assert (chain[0] / "plots/reward_vs_kl.png").exists()


def test_a_moved_chain_resumes_exactly_in_the_middle_of_a_round(chain, inputs, tmp_path, monkeypatch):
    monkeypatch.setattr(training, "build_report", lambda workdir: None)
    moved = shutil.copytree(chain[0], tmp_path / "moved")
    shutil.rmtree(moved / "ppo/checkpoints/6")
    stopped = summary(moved / "ppo") | {"status": "running", "scored_with": "", "scores": []}
    (moved / "ppo/summary.json").write_text(json.dumps(stopped))
    assert execute(command(f"rlhf.py:{inputs / 'base'}", moved, chain[1])) == 0
    assert checkpoints.saved_steps(epath.Path(moved / "ppo/checkpoints")) == [3, 6]
    assert metrics(moved / "ppo") == metrics(chain[0] / "ppo")
    first, again = (lmscale.load(folder / "ppo").weights.params for folder in (chain[0], moved))
    jax.tree.map(np.testing.assert_array_equal, first, again)


def test_ppo_raises_a_function_s_reward_on_held_out_prompts(inputs, tmp_path, monkeypatch):
    monkeypatch.setattr(training, "build_report", lambda workdir: None)
    settings = {
        **{"data.source": inputs / "prompts.txt", "files.reward": f"{inputs}/reward.py:lower_case"},
        **{"episodes": 640, "rollouts": 32, "train.batch_size": 32, "optimizer.learning_rate": 0.01},
        **{"sample.max_tokens": 4, "data.validation_share": 0.2, "mesh.fsdp": 2, "mesh.tensor": 2},
    }
    assert execute(command(f"ppo.py:{inputs / 'base'}", tmp_path, settings)) == 0
    scores = {score["metric"]: score["value"] for score in summary(tmp_path / "model")["scores"]}
    assert scores["val_reward"] > scores["val_reward_before"] + 1
    assert scores["val_kl"] > 0


def test_a_classifier_rewards_its_belief_in_the_label(tmp_path):
    head = {
        "kernel": np.random.default_rng(0).normal(size=(32, 2)).astype(np.float32),
        "bias": np.zeros(2, np.float32),
    }
    weights = replace(random_weights(layers=1), heads={"classes": head}, labels=("BAD", "GOOD"))
    export_model(weights, ByteTokenizer(), epath.Path(tmp_path))
    expected = np.array([belief["GOOD"] for belief in lmscale.load(tmp_path).classify(["a b", "cd", "e fg"])])
    measured = find_reward(str(tmp_path), "good")(["a", "c", "e"], [" b", "d", " fg"], None)
    assert measured["reward"].tolist() == expected.tolist()
    assert measured["label_share"].tolist() == (expected > 0.5).tolist()
    long, end = (find_reward(str(tmp_path), "good")(["x" * n], [" yes"], None)["reward"] for n in (99, 12))
    assert long == end
    with pytest.raises(UserError, match="reward_label is one of BAD, GOOD"):
        find_reward(str(tmp_path))


@pytest.mark.parametrize(
    ("config", "settings", "cause"),
    [
        ("sft", {"data.source": None}, "Name the demonstrations"),
        ("sft", {"model.width": 64}, "model.width is 32"),
        ("sft", {"epochs": 1, "train.steps": 5}, "only one of epochs"),
        ("ppo", {}, "Name the reward"),
        ("ppo", {"rollouts": 100}, "multiple of train.batch_size"),
        ("ppo", {"files.reward": "builtin", "reward_label": "good"}, "is for a classifier"),
        ("ppo", {"files.reward": "{base}"}, "gives no reward"),
        ("rlhf", {"ppo.sample.max_tokens": 48}, "no room for a prompt"),
        ("rlhf", {"ppo.kl_wieght": 1}, "Did you mean ppo.kl_weight"),
        ("rlhf", {"beta": 1}, "does not apply to a chain of sft, reward, ppo"),
        ("rlhf", {"files.reward": "builtin"}, "rewarded by the reward stage"),
        ("rlhf", {"stages": "sft,ppo", "files.reward": "absent.py:f"}, "Write FILE.py:NAME"),
        ("rlhf", {"sweep.seed": "0,1"}, "Only the last stage"),
    ],
)
def test_a_mistake_is_refused_before_anything_trains(inputs, tmp_path, capsys, config, settings, cause):
    settings = {name: str(value).format(base=inputs / "base") for name, value in settings.items()}
    settings = {"data.source": inputs / "pairs.jsonl"} | settings
    assert execute(command(f"{config}.py:{inputs / 'base'}", tmp_path, settings)) == 2
    assert cause in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("too_few", "1 numbers for 2 answers"),
        ("broken", "ZeroDivisionError at line 9"),
        ("undefined", "returned nan for the answer 'x'"),
        ("absent", "has no function absent"),
    ],
)
def test_a_function_s_fault_is_named(inputs, name, cause):
    with pytest.raises(UserError, match=cause):
        find_function(f"{inputs}/reward.py:{name}")(["a", "b"], ["x", "y"])
