"""What the configs of BERT and its descendants share. Configs import this, so it imports no JAX."""

from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from lmscale.families import family
from lmscale.nested import merge

BASE = {"model": {"layers": 12, "width": 768}}
LARGE = {"model": {"layers": 24, "width": 1024}}

_BERT = {
    "model": {"causal": False, "context": 512, "segment_types": 2, "pooler": "tanh"},
    "objective": {"name": "masked"},
    "data": {"tokenizer": "wordpiece"},
    "train": {"steps": 1_000_000, "batch_size": 256},
    "paper": {
        "model": {
            "post_norm": True,
            "embedding_norm": True,
            "norm_epsilon": 1e-12,
            "activation": "gelu",
            "init": "gpt1",
            "dropout": 0.1,
            "attention_dropout": 0.1,
        },
        "optimizer": {"learning_rate": 1e-4, "beta2": 0.999, "epsilon": 1e-6, "weight_decay": 0.01},
        "train": {"schedule": "linear", "warmup_fraction": 0.01, "final_rate": 0.0},
    },
}

# A masked model predicts only frequencies until it learns to look at neighbours. Short rows and pieces hasten that.
_TINY = {
    "data": {"tokenizer": "wordpiece", "vocab_size": 512},
    "train": {"steps": 1000, "batch_size": 32, "length": 32, "validate_every": 250, "short_fraction": 0.0},
    "paper": {"model": {"dropout": 0.0, "attention_dropout": 0.0}, "optimizer": {"learning_rate": 1.5e-3}},
}


def bert_like(
    name: str,
    argument: str,
    sizes: Mapping[str, Mapping[str, Any]],
    vocab_size: int,
    changes: Mapping[str, Any],
    tiny: Mapping[str, Any] | None = None,
) -> ConfigDict:
    """A family with BERT's model and optimizer, but for `changes`."""
    vocabulary = {section: {"vocab_size": vocab_size} for section in ("model", "data")}
    shared = merge(merge(_BERT, vocabulary), changes)
    trial = {"data": {"tokenizer": "wordpiece", "vocab_size": 2048}}
    return family(name, argument, sizes, shared, tiny=merge(_TINY, tiny or {}), trial=trial, prompted=False)
