"""Tiny encoders with random weights, as teachers and students, and Hugging Face folders that hold them."""

import functools

import jax
import numpy as np
from etils import epath
from flax import linen as nn

from lmscale.data import builtin
from lmscale.data.subwords import train_wordpiece
from lmscale.hub.exporting import export_model
from lmscale.models.heads import init_heads
from lmscale.models.settings import ModelSettings
from lmscale.models.transformer import init_params
from lmscale.models.weights import Weights


@functools.cache
def tokenizer():
    return train_wordpiece([" ".join(builtin.training_words()), "= . , a"], 256, False)


def bert(**changes):
    shape = {"layers": 3, "width": 16, "heads": 2, "context": 32, "vocab_size": tokenizer().vocab_size}
    kind = {"causal": False, "post_norm": True, "embedding_norm": True, "segment_types": 2, "pooler": "tanh"}
    return ModelSettings(
        **shape | kind | {"norm_epsilon": 1e-12, "activation": "gelu", "init": "gpt1"} | changes
    )


def noise(make, seed=0):
    """The tree that `make(key)` would give, with no weight at zero and nothing compiled."""
    rng = np.random.default_rng(seed)
    return jax.tree.map_with_path(
        lambda path, x: rng.normal(path[-1].key == "scale", 0.3, x.shape).astype(np.float32),
        nn.unbox(jax.eval_shape(make, jax.random.key(0))),
    )


def random_encoder(model, heads, seed=0, labels=()):
    params = noise(functools.partial(init_params, model), seed)
    on_top = noise(lambda key: init_heads(model, key, heads), seed)
    return Weights(model, params, model.vocab, "float32", str(seed), on_top, labels)


def exported(weights, folder):
    export_model(weights, tokenizer(), epath.Path(folder))
    return str(folder)
