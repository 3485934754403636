import jax
import numpy as np
import pytest

from lmscale.errors import UserError
from lmscale.models.attention import Visibility
from lmscale.models.settings import Execution, ModelSettings
from lmscale.models.transformer import Transformer, logits
from lmscale.objectives.base import Variables
from lmscale.objectives.causal_lm import CausalLM
from tests.trainers import assert_trees_close, noisy_params, random_rows, settings_of

MODELS = {
    "gpt3": settings_of(window=4).model,
    "gpt1": settings_of(post_norm=True).model,
    "modern": settings_of("modern", kv_heads=2).model,
}


@pytest.mark.parametrize("name", MODELS)
def test_later_tokens_get_no_gradient(name):
    model, tokens = MODELS[name], np.arange(16)[None]

    def at_position_nine(params):
        hidden, _ = Transformer(model).apply({"params": params}, tokens)
        return logits(params, hidden[0, 9], model.vocab)[50]

    reached = (
        np.abs(jax.jit(jax.grad(at_position_nine))(noisy_params(model))["embedding"][:16]).sum(axis=1) > 0
    )
    assert reached.tolist() == [True] * 10 + [False] * 6


@pytest.mark.parametrize(
    ("layers", "execution"),
    [
        (4, Execution(scan=True, remat="full")),
        (3, Execution(scan=True)),
        (2, Execution("gpu", remat="matmuls")),
    ],
)
def test_scanning_recomputing_and_merged_projections_change_nothing(layers, execution):
    model = settings_of(layers=layers, window=4, dropout=0.1, attention_dropout=0.1).model

    def loss_and_gradient(execution):
        objective = CausalLM(model, execution, model.vocab)
        batch = objective.make_batch(random_rows(2))

        def loss(params):
            return objective.terms(Variables(params), batch, jax.random.key(1))[0]["next_token"].sum / 32

        return jax.jit(jax.value_and_grad(loss))(noisy_params(model))

    assert_trees_close(loss_and_gradient(execution), loss_and_gradient(Execution()))


@pytest.mark.parametrize("platform", ["cpu", "tpu-interpreter"])
@pytest.mark.parametrize("recipe", ["paper", "modern"])
def test_an_isolated_document_ignores_its_neighbour(platform, recipe):
    model, end = settings_of(recipe, context=128, window=16).model, 0
    objective = CausalLM(model, Execution(platform), model.vocab, isolate_at=end)
    a, other_a, b = (
        [end, *random_rows(1, n - 2, seed=n + seed)[0]] for n, seed in ((50, 0), (50, 1), (79, 0))
    )
    batch = objective.make_batch(np.array([a + b, other_a + b, b + a], np.int32))
    apply = jax.jit(Transformer(model, objective.execution).apply)
    visibility = Visibility(segments=batch["segments"])
    hidden, _ = apply({"params": noisy_params(model)}, batch["inputs"], batch["positions"], visibility)
    np.testing.assert_array_equal(hidden[0, 50:], hidden[1, 50:])
    np.testing.assert_allclose(hidden[0, 50:], hidden[2, :78], atol=2e-5)
    assert batch["targets"][0, 49] == end


@pytest.mark.parametrize(
    ("width", "head_width", "heads"), [(768, 64, 12), (1600, 128, 20), (48, 16, 3), (24, 16, 3)]
)
def test_default_heads_suit_the_flash_kernels(width, head_width, heads):
    assert ModelSettings(width=width, head_width=head_width).num_heads == heads


def test_impossible_shapes_are_refused():
    with pytest.raises(UserError, match=r"model\.width \(100\) must be a multiple of model\.heads \(12\)"):
        ModelSettings(width=100, heads=12)
