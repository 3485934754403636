import dataclasses

import jax
import numpy as np
import pytest
from flax import linen as nn

from lmscale.models.settings import ModelSettings
from lmscale.models.transformer import Transformer, abstract_params, logits
from lmscale.scaling.accounting import count_params, flops_per_token
from tests.trainers import settings_of

MODELS = [
    settings_of().model,
    settings_of(post_norm=True, tied=False).model,
    settings_of(parallel_block=True, gated=True, kv_heads=2, mlp_width=40).model,
    settings_of("modern").model,
]


@pytest.mark.parametrize("model", MODELS)
def test_counts_equal_the_real_trees(model):
    tree = nn.unbox(abstract_params(model))
    sizes = {name: sum(leaf.size for leaf in jax.tree.leaves(part)) for name, part in tree.items()}
    padding = (model.padded_vocab - model.vocab) * model.width * (1 if model.tied else 2)
    assert count_params(model).total == sum(sizes.values()) - padding
    assert count_params(model).no_embedding == sum(
        size for name, size in sizes.items() if "embedding" not in name
    )


def test_flops_equal_xlas_count():
    model = ModelSettings(layers=2, width=512, context=32, vocab_size=4096, gated=True, kv_heads=2)

    def forward(params, tokens):
        return logits(params, Transformer(model).apply({"params": params}, tokens)[0], model.vocab)

    lowered = jax.jit(forward).lower(nn.unbox(abstract_params(model)), np.zeros((1, 32), np.int32))
    assert 3 * lowered.cost_analysis()["flops"] / 32 == pytest.approx(
        flops_per_token(model, 32, full_attention=True), rel=0.01
    )


def test_gpt2_has_the_flops_that_published_mfus_use():
    assert flops_per_token(ModelSettings(vocab_size=50257), 1024, full_attention=True) == pytest.approx(
        855e6, rel=1e-3
    )


def test_a_query_pays_only_for_the_keys_that_it_sees():
    model = ModelSettings(layers=2, width=64, context=10, vocab_size=128, window=3)
    matrices = flops_per_token(dataclasses.replace(model, window=None), 1) - 12 * 64 * 2
    dense, banded = np.mean(np.arange(1, 11)), np.mean(np.minimum(np.arange(1, 11), 3))
    assert flops_per_token(model, 10) == pytest.approx(matrices + 12 * 64 * (dense + banded))
