import jax
import numpy as np
import pytest

from lmscale.parallel.mesh import MeshShape
from lmscale.training.memory import Pass, training_memory
from tests.trainers import batch_of, random_rows, settings_of, trainer_of


@pytest.mark.parametrize(
    ("recipe", "layers", "width", "length", "vocab", "shape", "rows", "passes", "execution"),
    [
        ("paper", 3, 192, 192, 4096, (1, 1, 1), 6, 1, {}),
        ("modern", 2, 384, 64, 16384, (1, 1, 1), 4, 2, {}),
        ("paper", 16, 128, 128, 1024, (1, 1, 1), 16, 1, {"scan": True}),
        ("paper", 6, 384, 128, 2048, (1, 8, 1), 4, 1, {"scan": True, "remat": "full"}),
        ("modern", 8, 384, 128, 2048, (2, 2, 2), 4, 1, {"scan": True, "remat": "matmuls"}),
    ],
)
def test_the_estimate_is_within_a_quarter_of_xlas(
    recipe, layers, width, length, vocab, shape, rows, passes, execution
):
    settings = settings_of(recipe, layers=layers, width=width, context=length, vocab_size=vocab)
    trainer, shape = trainer_of(settings, shape, **execution), MeshShape(*shape)
    batch = batch_of(trainer, random_rows(rows * passes * shape.batch_shards, length), passes)
    with jax.set_mesh(trainer.mesh):
        lowered = trainer.step.lower(trainer.abstract_state, batch, np.float32(0), np.uint32(0), np.uint32(0))
    analysis = lowered.compile().memory_analysis()
    one = Pass(rows, length, flash=False, accumulating=passes > 1)
    estimate = training_memory(
        settings.model, settings.optimizer.name, shape, trainer.objective.execution, one
    )
    assert estimate.total == pytest.approx(
        analysis.argument_size_in_bytes + analysis.temp_size_in_bytes, rel=0.25
    )
