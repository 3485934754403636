import functools
import re

import jax
import numpy as np
import pytest

from lmscale.models.layers import dropout
from lmscale.parallel.sharding import constrain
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

SETTINGS = {"paper": settings_of(heads=8, window=4, dropout=0.1), "modern": settings_of("modern", heads=8)}


def gradients(trainer, params, rows, passes=1):
    variables = fresh_state(trainer, params).variables
    with jax.set_mesh(trainer.mesh):
        found, metrics, _ = jax.jit(trainer.gradients)(
            variables, batch_of(trainer, rows, passes), jax.random.key(0)
        )
    return jax.device_get((metrics["loss"], found))


@functools.cache
def on_mesh(recipe, shape):
    return gradients(
        trainer_of(SETTINGS[recipe], shape), noisy_params(SETTINGS[recipe].model), random_rows(8)
    )


@pytest.mark.parametrize("shape", [(8, 1, 1), (1, 8, 1), (1, 1, 8), (2, 2, 2)])
def test_any_mesh_gives_one_devices_loss_and_gradients(shape):
    assert_trees_close(on_mesh("paper", shape), on_mesh("paper", (1, 1, 1)))


def test_sharded_muon_takes_one_devices_step():
    def after_a_step(shape):
        trainer = trainer_of(SETTINGS["modern"], shape, scan=shape != (1, 1, 1))
        state = fresh_state(trainer, noisy_params(SETTINGS["modern"].model))
        return jax.device_get(
            step(trainer, state, batch_of(trainer, random_rows(8)))[0].variables.params["layers"]
        )

    assert_trees_close(after_a_step((2, 2, 2)), after_a_step((1, 1, 1)), 1e-4)


def test_initial_weights_do_not_depend_on_the_mesh():
    one, many = (fresh_state(trainer_of(SETTINGS["paper"], shape)) for shape in ((1, 1, 1), (2, 2, 2)))
    assert_trees_close(many.variables.params, one.variables.params, 1e-7)


def test_uneven_passes_give_the_whole_batchs_gradient():
    settings = settings_of(context=50)
    params, rows = noisy_params(settings.model), random_rows(6, 50)
    # Passes of 3, 97 and no scored tokens.
    rows[0, 4:], rows[1], rows[3, 48:], rows[4:] = -1, -1, -1, -1
    whole = gradients(trainer_of(settings), params, rows)
    assert_trees_close(gradients(trainer_of(settings, (2, 1, 1)), params, rows, passes=3), whole)


def test_a_batch_with_nothing_to_learn_adds_zero():
    settings = settings_of(layers=1)
    loss, found = gradients(
        trainer_of(settings), noisy_params(settings.model), np.full((2, 17), -1, np.int32)
    )
    assert loss == 0
    assert not any(leaf.any() for leaf in jax.tree.leaves(found))


def test_a_nan_gradient_changes_nothing_and_is_counted():
    settings = settings_of("modern", layers=1)
    trainer, params = trainer_of(settings), noisy_params(settings.model)
    params["embedding"][0] = np.nan
    healthy, poisoned = random_rows(2), random_rows(2)
    poisoned[0, 0] = 0
    state, _ = step(trainer, fresh_state(trainer, params), batch_of(trainer, healthy))
    before = jax.tree.map(np.array, state[:2])
    state, metrics = step(trainer, state, batch_of(trainer, poisoned))
    assert_trees_close(state[:2], before, 0)
    assert (metrics["skipped"], metrics["skipped_in_a_row"]) == (1, 1)
    _, metrics = step(trainer, state, batch_of(trainer, healthy))
    assert (metrics["skipped"], metrics["skipped_in_a_row"]) == (1, 0)


def test_small_updates_add_up_under_bfloat16():
    # Without momentum Adam moves each weight by exactly the rate.
    trainer = trainer_of(settings_of(layers=1, optimizer={"beta1": 0, "beta2": 0}), precision="bfloat16")
    state, batch = fresh_state(trainer), batch_of(trainer, random_rows(2))
    for number in range(100):
        state, _ = step(trainer, state, batch, 1e-4, number)
    assert float(state.variables.params["final_norm"]["scale"].max()) == pytest.approx(1.01, abs=2e-5)


def test_equal_rows_on_different_devices_get_different_dropout():
    with jax.set_mesh(trainer_of(settings_of(), (8, 1, 1)).mesh):
        dropped = jax.jit(lambda x: dropout(constrain(x, "batch", None), 0.5, jax.random.key(0)))(
            np.ones((8, 64))
        )
    assert len(np.unique(dropped, axis=0)) == 8


VOCAB, ROWS, LENGTH = 1408, 16, 48


@functools.cache
def compiled_step(shape):
    trainer = trainer_of(settings_of(heads=8, context=LENGTH, vocab_size=VOCAB), shape)
    batch = batch_of(trainer, random_rows(ROWS, LENGTH))
    with jax.set_mesh(trainer.mesh):
        return trainer.step.lower(
            trainer.abstract_state, batch, np.float32(0), np.uint32(0), np.uint32(0)
        ).compile()


def collectives(shape):
    """The kind and the shape on one device of every array that a collective yields."""
    kinds = "all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute"
    return [
        (kind, tuple(int(size) for size in sizes.split(",") if size))
        for result, kind in re.findall(rf"= (.*?) ({kinds})(?:-start)?\(", compiled_step(shape).as_text())
        for sizes in re.findall(r"\[([\d,]*)\]", result)
    ]


@pytest.mark.parametrize("shape", [(8, 1, 1), (1, 8, 1)])
def test_splitting_the_batch_moves_only_weights_and_gradients(shape):
    found = collectives(shape)
    assert {"all-gather"} < {kind for kind, _ in found} <= {"all-gather", "all-reduce", "reduce-scatter"}
    # The position table is (LENGTH, width); any other array with these sizes holds tokens.
    per_token = {ROWS * LENGTH, ROWS * LENGTH // 8}
    assert not [
        sizes
        for _, sizes in found
        if (LENGTH in sizes[1:]) or (per_token & set(sizes[:1]) and len(sizes) > 1)
    ]


@pytest.mark.parametrize("shape", [(1, 1, 8), (2, 2, 2)])
def test_logits_never_travel(shape):
    found = collectives(shape)
    assert found
    with_vocabulary = [sizes for _, sizes in found if {VOCAB, VOCAB // shape[2]} & set(sizes)]
    assert all(np.prod(sizes) <= VOCAB * 32 // shape[2] for sizes in with_vocabulary)


@pytest.mark.parametrize("shape", [(8, 1, 1), (1, 8, 1), (1, 1, 8), (2, 2, 2)])
def test_no_matrix_of_the_optimizer_is_replicated(shape):
    trainer = trainer_of(settings_of(heads=8, context=LENGTH, vocab_size=VOCAB), shape)
    shardings = jax.tree.leaves(compiled_step(shape).output_shardings[0].optimizer)
    moments = jax.tree.leaves_with_path(trainer.abstract_state.optimizer)
    matrices = [
        (leaf, sharding)
        for (path, leaf), sharding in zip(moments, shardings, strict=True)
        if getattr(path[-1], "key", "") in ("kernel", "embedding")
    ]
    assert len(matrices) == 14
    assert all(np.prod(sharding.shard_shape(leaf.shape)) == leaf.size // 8 for leaf, sharding in matrices)
    assert compiled_step(shape).memory_analysis().alias_size_in_bytes > 0
