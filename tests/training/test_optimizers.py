import jax
import numpy as np
import optax
import pytest

from lmscale.models.transformer import Transformer, logits
from lmscale.training.optimizers import make_optimizer, orthogonalize
from tests.trainers import (
    assert_trees_close,
    batch_of,
    fresh_state,
    noisy_params,
    random_rows,
    settings_of,
    step,
    trainer_of,
)


def test_adamw_equals_optax_and_spares_norms_and_biases():
    settings = settings_of()
    params, gradients = noisy_params(settings.model), noisy_params(settings.model, seed=1)
    decayed = jax.tree.map_with_path(lambda path, _: path[-1].key not in ("scale", "bias"), params)

    def update(optimizer):
        return jax.jit(lambda: optimizer.update(gradients, optimizer.init(params), params)[0])()

    expected = update(optax.adamw(-1.0, 0.9, 0.95, weight_decay=0.1, mask=decayed))
    assert_trees_close(update(make_optimizer(settings.optimizer, settings.model, "float32")), expected)


def test_lamb_equals_optax_on_each_layer_s_own_matrix():
    settings = settings_of(optimizer={"name": "lamb"})
    params, gradients = noisy_params(settings.model), noisy_params(settings.model, seed=1)
    ours, theirs = (
        make_optimizer(settings.optimizer, settings.model, "float32"),
        optax.lamb(-1.0, 0.9, 0.95, 1e-8, 0, 0.1),
    )
    update = jax.jit(lambda: ours.update(gradients, ours.init(params), params)[0])()
    kernel, gradient, actual = (
        tree["layers"]["mlp"]["up"]["kernel"][1] for tree in (params, gradients, update)
    )
    assert_trees_close(actual, theirs.update(gradient, theirs.init(kernel), kernel)[0])


@pytest.mark.parametrize("steps", [3, 5])
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_muon_gives_each_layer_its_own_polar_factor(steps, precision):
    rng = np.random.default_rng(0)
    stack = rng.standard_normal((4, 64, 16)) * np.array([1e-6, 1e3, 0, 0])[:, None, None]
    stack[2] = np.outer(rng.standard_normal(64), rng.standard_normal(16))
    update = 2 * np.asarray(
        orthogonalize(stack.astype(np.float32), steps, precision)
    )  # 2 is √(inputs / outputs)
    u, _, v = np.linalg.svd(stack[:2], full_matrices=False)
    assert np.linalg.norm(update[:2] - u @ v, 2, axis=(1, 2)).max() < 0.35
    assert 0.6 < np.linalg.norm(update[2], 2) < 1.3
    assert not update[3].any()


def changes_after_training(recipe, width, **model):
    """How far three steps move the final hidden state and the logits, per coordinate."""
    settings = settings_of(recipe, {"weight_decay": 0}, layers=1, width=width, heads=width // 16, **model)
    trainer, rows = trainer_of(settings), random_rows(4)

    @jax.jit
    def outputs(params):
        hidden, _ = Transformer(settings.model).apply({"params": params}, rows[:, :-1])
        return hidden * settings.model.mup_ratio, logits(params, hidden, 100)[..., :100]

    state = fresh_state(trainer)
    before = jax.device_get(outputs(state.variables.params))
    for number in range(3):
        state, _ = step(trainer, state, batch_of(trainer, rows), 1e-4 if recipe == "paper" else 1e-2, number)
    return np.array(
        [np.std(new - old) for new, old in zip(outputs(state.variables.params), before, strict=True)]
    )


@pytest.mark.parametrize(
    ("recipe", "model", "steady"),
    [("paper", {"mup_base_width": 64}, True), ("modern", {}, True), ("paper", {}, False)],
)
def test_coordinates_move_alike_at_any_width_only_under_mup(recipe, model, steady):
    growth = changes_after_training(recipe, 1024, **model) / changes_after_training(recipe, 64, **model)
    assert ((growth > 0.5) & (growth < 2)).all() if steady else (growth > 4).all(), growth
