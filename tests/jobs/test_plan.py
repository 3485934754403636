import jax
import numpy as np
import pytest

from lmscale import cli
from lmscale.jobs.plan import machine_of
from lmscale.jobs.pretrain import plan_for
from lmscale.objectives.causal_lm import CausalLM
from lmscale.parallel.hardware import parse_target
from lmscale.parallel.mesh import abstract_mesh
from lmscale.training.optimizers import make_optimizer
from lmscale.training.step import Trainer
from tests.jobs.test_sweep import points_of


def lowered_step(config, target, **overrides):
    (point,) = points_of(config, **overrides)
    plan = plan_for(point.settings, machine_of(parse_target(target)))
    assert plan.fits
    mesh = abstract_mesh(plan.shape)
    objective = CausalLM(
        plan.model, plan.execution, plan.model.vocab, 0 if point.settings.train.isolate_documents else None
    )
    trainer = Trainer(
        objective, make_optimizer(point.settings.optimizer, plan.model, "bfloat16"), mesh, 1.0, "tpu"
    )
    shape = (*plan.layout(point.settings.train.batch_size), plan.schedule.length)
    tokens = jax.ShapeDtypeStruct(shape, np.int32, sharding=trainer.batch_sharding)
    batch = dict.fromkeys(objective.make_batch(np.zeros((1, 2), np.int32)), tokens)
    with jax.sharding.use_abstract_mesh(mesh):
        traced = trainer.step.trace(trainer.abstract_state, batch, np.float32(0), np.uint32(0), np.uint32(0))
        return traced.lower(lowering_platforms=("tpu",)).as_text()


@pytest.mark.parametrize(
    ("config", "target", "overrides"),
    [
        ("gpt3_family.py:175b", "v5p-1024", {}),
        ("megatron.py:8.3b", "v5p-128", {"recipe": "modern", "train__isolate_documents": "True"}),
    ],
)
def test_the_real_step_lowers_for_a_pod_with_splash(config, target, overrides):
    program = lowered_step(config, target, **overrides)
    assert "tpu_custom_call" in program
    assert "splash_mha_fwd" in program and "splash_mha_dkv" in program
    length = 2048 if "175b" in config else 1024
    assert f"x{length}x{length}x" not in program


def test_the_plan_gives_gpt3s_compute_and_writes_nothing(tmp_path, capsys):
    assert (
        cli.execute(["--config=gpt3_family:175b", "--plan", "--target=v5p-1024", f"--workdir={tmp_path}"])
        == 0
    )
    output = capsys.readouterr().out
    row = next(line for line in output.splitlines() if line.startswith("175b")).split()
    assert row[1] == "174,604,259,328"
    assert float(row[4]) == pytest.approx(3.14e23, rel=0.02)
    assert "It fits." in output and "40% MFU" in output
    assert not list(tmp_path.iterdir())


def test_a_plan_that_does_not_fit_says_so(capsys):
    cli.execute(["--config=gpt3_family:175b", "--plan", "--target=h100-8"])
    assert "175b does not fit: it needs" in capsys.readouterr().out


def test_a_model_that_cannot_fit_is_refused_before_anything_is_written(tmp_path, capsys):
    assert cli.execute(["--config=gpt3_family:175b", f"--workdir={tmp_path}"]) == 2
    assert "GiB" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_less_memory_means_smaller_passes_and_the_same_batch():
    (point,) = points_of("gpt3_family.py:medium")
    roomy, tight = (
        plan_for(point.settings, machine_of(parse_target(target))) for target in ("h200-1", "v5e-1")
    )
    assert roomy.fits and tight.fits
    assert tight.micro_batch < roomy.micro_batch
    assert np.prod(tight.layout(256)) == np.prod(roomy.layout(256)) == 256
