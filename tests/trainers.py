"""Small trainers and batches for tests of the step."""

import jax
import numpy as np
from flax import linen as nn

from lmscale.jobs.configuring.fields import build
from lmscale.jobs.configuring.run_settings import MODERN, RunSettings, modern_for_size
from lmscale.models.settings import Execution
from lmscale.models.transformer import init_params
from lmscale.objectives.causal_lm import CausalLM
from lmscale.parallel.mesh import MeshShape, build_mesh
from lmscale.training.optimizers import make_optimizer
from lmscale.training.step import Trainer


def settings_of(recipe="paper", optimizer=(), **model):
    model = {"layers": 2, "width": 32, "heads": 4, "context": 16, "vocab_size": 100, **model}
    values = {f"model.{name}": value for name, value in model.items()}
    values = MODERN | modern_for_size(values) | values if recipe == "modern" else values
    return build(
        RunSettings, values | {f"optimizer.{name}": value for name, value in dict(optimizer).items()}
    )


def trainer_of(settings, shape=(1, 1, 1), isolate_at=None, **execution):
    shape, execution = MeshShape(*shape), Execution(**execution)
    objective = CausalLM(settings.model, execution, settings.model.vocab, isolate_at)
    optimizer = make_optimizer(settings.optimizer, settings.model, execution.precision)
    return Trainer(
        objective, optimizer, build_mesh(shape, jax.devices()[: shape.devices]), 1.0, execution.platform
    )


def random_rows(rows, length=16, vocab=100, seed=0):
    return np.random.default_rng(seed).integers(1, vocab, (rows, length + 1), dtype=np.int32)


def batch_of(trainer, rows, passes=1):
    batch = jax.tree.map(lambda x: x.reshape(passes, -1, x.shape[1]), trainer.objective.make_batch(rows))
    return jax.device_put(batch, trainer.batch_sharding)


def noisy_params(model, seed=0):
    """No weight is zero, so that every path through the model matters."""
    rng = np.random.default_rng(seed)
    params = jax.jit(lambda: nn.unbox(init_params(model, jax.random.key(0))))()
    return jax.tree.map(lambda x: np.asarray(x) + 0.1 * rng.standard_normal(x.shape, np.float32), params)


def step(trainer, state, batch, rate=0.01, number=1):
    with jax.set_mesh(trainer.mesh):
        return trainer.step(state, batch, np.float32(rate), np.uint32(0), np.uint32(number))


def fresh_state(trainer, params=None):
    with jax.set_mesh(trainer.mesh):
        state = trainer.init(0)
    if params is None:
        return state
    placed = jax.tree.map(lambda new, old: jax.device_put(new, old.sharding), params, state.variables.params)
    return state._replace(variables=state.variables._replace(params=placed))


def assert_trees_close(actual, expected, tolerance=1e-5):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, a), b in zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True):
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance, err_msg=jax.tree_util.keystr(path))
