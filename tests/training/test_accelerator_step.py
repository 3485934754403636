"""What the step must not hold on an accelerator, and the kernel that it must use."""

import math
import re

import jax
import numpy as np
import pytest

from lmscale.parallel.mesh import MeshShape
from lmscale.training.memory import Pass, training_memory
from tests.trainers import batch_of, fresh_state, random_rows, settings_of, step, trainer_of

ROWS, LENGTH, VOCAB = 32, 1024, 50257
SCALARS = np.float32(0), np.uint32(0), np.uint32(0)


def traced_step(platform, isolate_at=None, **execution):
    settings = settings_of(width=192, heads=3, context=LENGTH, vocab_size=VOCAB, window=256)
    trainer = trainer_of(
        settings, isolate_at=isolate_at, platform=platform, precision="bfloat16", **execution
    )
    batch = batch_of(trainer, random_rows(ROWS, LENGTH))
    with jax.set_mesh(trainer.mesh):
        return trainer, batch, trainer.step.trace(trainer.abstract_state, batch, *SCALARS)


def test_no_tensor_spans_tokens_by_vocabulary_or_length_by_length():
    program = traced_step("tpu")[2].lower(lowering_platforms=("tpu",)).as_text()
    shapes = {
        tuple(map(int, sizes.split("x"))) for sizes in re.findall(r"tensor<([\dx]+)x(?:f32|bf16)>", program)
    }
    assert max(map(math.prod, shapes)) <= ROWS * LENGTH * VOCAB / 6
    assert not [shape for shape in shapes if shape.count(LENGTH) > 1]


@pytest.mark.gpu
@pytest.mark.parametrize("isolate_at", [None, 7])
def test_cudnn_runs_dense_banded_and_isolated_layers(isolate_at):
    trainer, batch, traced = traced_step("gpu", isolate_at, most_segments=64)
    compiled = traced.lower().compile()
    assert (
        len(re.findall(r'custom_call_target="__cudnn\$fmha', compiled.as_text())) == 4
    )  # two layers, both ways
    analysis, execution = compiled.memory_analysis(), trainer.objective.execution
    estimate = training_memory(
        trainer.objective.model, "adamw", MeshShape(1, 1, 1), execution, Pass(ROWS, LENGTH, True, False)
    )
    assert estimate.total == pytest.approx(
        analysis.argument_size_in_bytes + analysis.temp_size_in_bytes, rel=0.25
    )
    _, metrics = step(trainer, fresh_state(trainer), batch)
    assert float(metrics["loss"]) == pytest.approx(math.log(VOCAB), abs=0.2)
