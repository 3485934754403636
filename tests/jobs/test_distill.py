import json
import shutil
import types

import jax
import numpy as np
import pytest
from etils import epath

from lmscale import cli, results
from lmscale.data import builtin
from lmscale.errors import UserError
from lmscale.jobs.configuring.request import Request
from lmscale.jobs.configuring.sweep import expand
from lmscale.jobs.distill import general as distill_general
from lmscale.jobs.distill import job as distill
from lmscale.jobs.distill import student as distill_student
from lmscale.jobs.running.base_model import Base, find_base
from lmscale.jobs.running.workdir import RunConfig, require_same_experiment
from lmscale.models.settings import Execution
from lmscale.models.transformer import encode
from lmscale.parallel.mesh import this_machine
from lmscale.training import checkpoints
from tests import commands, teachers


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A pre-trained teacher, a fine-tuned one, and some text."""
    folder = tmp_path_factory.mktemp("distill")
    model = teachers.bert(layers=2, dropout=0.1)
    teachers.exported(teachers.random_encoder(model, {"masked": None}), folder / "masked")
    teachers.exported(
        teachers.random_encoder(model, {"classes": 2}, 0, ("same", "different")), folder / "tuned"
    )
    words = np.random.default_rng(0).choice(builtin.training_words()[:20], (60, 8, 4))
    (folder / "text.txt").write_text("\n".join(" ".join(" ".join(s) + " ." for s in line) for line in words))
    return folder


def on_text(home):
    return {"data.source": str(home / "text.txt"), "data.documents": "line"}


def execute(teacher, workdir, settings, *flags):
    overrides = [f"--config.{name}={value}" for name, value in (settings | {"report.bootstrap": 100}).items()]
    return cli.execute([f"--config=distill.py:{teacher}", f"--workdir={workdir}", *overrides, *flags])


def chain_of(teacher, settings):
    return distill.Chain.of(Request({"base": str(teacher)}, epath.Path(), settings))


def first_run(teacher, settings):
    job, request = distill.sole_sweep(Request({"base": str(teacher)}, epath.Path(), settings), "plan")
    return expand(request, job.settings, job.defaults)[0].settings


def scores(folder):
    return {score.metric: score for score in results.read_summary(epath.Path(folder)).scores}


@pytest.mark.parametrize(
    ("method", "count"),
    # The released checkpoints. With the projection that it trains, TinyBERT has 14.59M; its paper says 14.5M.
    [("distilbert", 66_362_880), ("tinybert", 14_350_248 - 313 * 312)],
)
def test_the_students_of_bert_base_have_the_published_sizes(monkeypatch, method, count):
    model = teachers.bert(layers=12, width=768, heads=12, context=512, vocab_size=30522)
    monkeypatch.setattr(distill_student, "find_base", lambda _: Base(types.SimpleNamespace(model=model)))
    settings = first_run("bert-base", {"method": method})
    # No pooler is trained on a corpus, and so TinyBERT's is not counted either.
    assert distill_general.plan_for(settings, this_machine()).workload.params.total == count
    shape = settings.model.layers, settings.model.width, settings.model.mlp_dim, settings.model.num_heads
    assert shape == {"distilbert": (6, 768, 3072, 12), "tinybert": (4, 312, 1200, 12)}[method]
    assert distill_student.copied_layers(6, 12) == [0, 2, 4, 7, 9, 11]


def test_a_student_with_all_the_layers_starts_as_its_teacher_although_it_has_no_segment_embedding(home):
    settings, teacher = first_run(home / "masked", {"model.layers": 2}), find_base(str(home / "masked"))
    params = distill_student.Start(settings, None).values({})
    assert "segment_embedding" not in params
    rows = {"tokens": np.arange(5, 13)[None]}
    run = jax.jit(lambda model, params: encode(model, Execution(), params, rows)[0], static_argnums=0)
    np.testing.assert_allclose(
        run(settings.model, params), run(teacher.model, teacher.weights.params), atol=1e-4
    )


def test_rows_hide_tokens_only_if_they_are_predicted_and_padding_rows_are_not_imitated(home, tmp_path):
    runs = {m: first_run(home / "masked", on_text(home) | {"method": m}) for m in ("distilbert", "tinybert")}
    courses = distill_general.courses(runs, this_machine(), epath.Path(tmp_path))
    for method, course in courses.items():
        rows = course.rows(1, np.array([0, 1, -1]))
        assert (rows["tokens"] == course.tokenizer.special("mask")).any() == (method == "distilbert")
        assert rows["types"].any() == (method == "tinybert")
        np.testing.assert_array_equal(rows["real"], rows["tokens"] != course.tokenizer.special("pad"))


def test_distilbert_learns_resumes_exactly_and_is_used_without_its_teacher(home, tmp_path):
    teacher = shutil.copytree(home / "masked", tmp_path / "teacher")
    settings = on_text(home) | {"train.steps": 12, "train.batch_size": 8, "optimizer.learning_rate": 0.01}
    settings |= {"train.log_every": 1, "train.checkpoint_every": 6, "train.keep_checkpoints": 2}
    assert not execute(teacher, tmp_path / "whole", settings)
    run = tmp_path / "whole" / "general"
    loss, soft, hard, cosine = (commands.metrics(run, name) for name in ("loss", "soft", "hard", "cosine"))
    assert loss[1] == pytest.approx(5 * soft[1] + 2 * hard[1] + cosine[1], rel=1e-4)
    assert loss[12] < loss[1]
    assert {"val_masked_acc", "val_soft_loss", "teacher_masked_acc"} <= scores(run).keys()

    cut = shutil.copytree(tmp_path / "whole", tmp_path / "cut") / "general"
    shutil.rmtree(cut / "checkpoints" / "12")
    (cut / "summary.json").write_text(
        json.dumps(commands.summary(cut) | {"status": "running", "scored_with": ""})
    )
    assert not execute(teacher, cut.parent, settings)
    assert commands.metrics(cut) == loss
    np.testing.assert_array_equal(commands.weights(cut), commands.weights(run))

    shutil.rmtree(teacher)
    assert not cli.execute([f"--config=export.py:{run}", f"--workdir={tmp_path / 'hub'}"])
    config = json.loads((tmp_path / "hub" / "config.json").read_text())
    assert (config["architectures"], config["n_layers"]) == (["DistilBertForMaskedLM"], 1)


def test_tinybert_takes_its_three_stages_in_one_command(home, tmp_path):
    settings = on_text(home) | {"method": "tinybert", "task": "same_rule", "limit": 16, "dev_limit": 16}
    settings |= {
        "train.steps": 8,
        "train.batch_size": 8,
        "optimizer.learning_rate": 0.01,
        "train.log_every": 1,
    }
    assert not execute(home / "tuned", tmp_path, settings | {"train.validate_every": 8})
    for stage in ("general", "layers", "logits"):
        loss = commands.metrics(tmp_path / stage)
        assert loss[8] < loss[1]
    assert "acc" not in scores(tmp_path / "layers")
    assert scores(tmp_path / "logits")["acc"].primary and scores(tmp_path / "logits")["teacher_acc"].stderr

    general = tmp_path / "general"
    later = first_run(home / "tuned", {"task": "same_rule", "stage": "layers", "files.student": str(general)})
    start = distill_student.Start(later, str(general)).values({})
    saved = checkpoints.restore_params(checkpoints.latest(epath.Path(general) / "checkpoints"), later.model)
    assert start.keys() == saved.keys() >= {"aides"}
    jax.tree.map(np.testing.assert_array_equal, start, saved)


@pytest.mark.parametrize(
    ("teacher", "settings", "stages"),
    [
        ("masked", {"data.source": "x"}, "general"),
        ("tuned", {"task": "same_rule"}, "logits"),
        ("tuned", {"task": "same_rule", "method": "TinyBERT"}, "layers logits"),
        (
            "masked",
            {"task": "same_rule", "method": "tinybert", "data.source": "x"},
            "general teacher layers logits",
        ),
    ],
)
def test_the_stages_follow_from_what_there_is_to_learn_from(home, teacher, settings, stages):
    assert chain_of(home / teacher, settings).stages == stages.split()


def test_each_run_of_a_sweep_continues_its_own_student_and_the_teacher_keeps_its_own_recipe(home):
    settings = {"task": "same_rule", "method": "tinybert", "sweep.alone": "False,True", "epochs": 5}
    chain = chain_of(home / "masked", settings | {"logits.epochs": 2, "layers.sweep.seed": "0,1"})
    assert chain.request_for("teacher", "T", distill.Branch()).overrides == {"task": "same_rule"}
    later = chain.request_for("logits", "T", distill.Branch(epath.Path("before"), {"alone": True, "seed": 1}))
    assert (later.overrides["sweep.alone"], later.overrides["epochs"]) == ([True], 2)
    assert later.config["runs"] == [
        {"name": "logits-after-before", "base": "T", "stage": "logits", "files.student": "before"}
    ]


@pytest.mark.parametrize(
    ("teacher", "settings", "message"),
    [
        ("masked", {"data.source": "None"}, "Give text to distil on"),
        ("tuned", {}, "has no masked head"),
        ("masked", {"model.width": 8}, "or set from_scratch=True"),
        ("masked", {"model.layers": 3}, "at most the teacher's model.layers"),
        ("masked", {"method": "tinybert", "model.heads": 1}, "model.heads must be the teacher's"),
        ("masked", {"model.causal": True}, "needs an encoder"),
        ("masked", {"data.tokenizer": "bytes"}, "the teacher's tokenizer"),
        ("masked", {"layers.epochs": 1}, "does not apply"),
        ("masked", {"loss.sof": 1}, "Did you mean loss.soft"),
        ("tuned", {"task": "which_rule"}, "The model's head predicts same, different"),
    ],
)
def test_mistakes_are_named_before_anything_is_trained(home, tmp_path, capsys, teacher, settings, message):
    text = {} if "task" in settings else on_text(home)
    assert execute(home / teacher, tmp_path / "out", text | settings) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.glob("out/*/checkpoints"))


@pytest.mark.parametrize("job", ["distill_general", "distill_task"])
def test_a_sweep_with_and_without_the_teacher_can_be_resumed(job):
    runs = {
        name: RunConfig("student", {"alone": alone}, f"the weights of {name}", 8, ["alone"], ["alone"], job)
        for name, alone in (("taught", False), ("alone", True))
    }
    require_same_experiment(epath.Path("workdir"), "taught", runs["taught"], runs)
    with pytest.raises(UserError, match="different experiment"):
        require_same_experiment(epath.Path("workdir"), "taught", runs["alone"], runs)
