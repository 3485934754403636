"""The original Transformer (Vaswani et al., 2017), trained to translate: transformer.py:base or :big."""

from typing import Any

from ml_collections import ConfigDict

from lmscale.families import family

WARMUP_STEPS = 4000


def size(width: int, dropout: float, steps: int) -> dict[str, Any]:
    return {
        "model": {"layers": 6, "encoder_layers": 6, "width": width, "dropout": dropout},
        "train": {"steps": steps, "warmup_fraction": WARMUP_STEPS / steps},
        "optimizer": {"learning_rate": (width * WARMUP_STEPS) ** -0.5},
    }


SIZES = {"base": size(512, 0.1, 100_000), "big": size(1024, 0.3, 300_000)}


def get_config(argument: str = "") -> ConfigDict:
    shared = {
        "job": "translate",
        "model": {
            "context": 256,
            "vocab_size": 37_000,
            "positions": "sinusoidal",
            "scale_embedding": True,
            "post_norm": True,
            "activation": "relu",
            "init": "gpt1",
        },
        "data": {"vocab_size": 37_000},
        # About the paper's 25,000 tokens on each side.
        "train": {"batch_size": 104, "schedule": "inverse_sqrt"},
        "optimizer": {"beta2": 0.98, "epsilon": 1e-9, "weight_decay": 0.0, "clip_norm": None},
    }
    tiny = {
        "model": {"encoder_layers": 2},
        "data": {"tokenizer": "sentencepiece", "vocab_size": 768},
        "train": {"batch_size": 8, "steps": 400},
        "eval": {"limit": 200},
        "paper": {"train": {"warmup_fraction": 0.25}},
    }
    return family(
        "transformer", argument, SIZES, shared, tiny=tiny, trial={"eval": {"limit": 10}}, prompted=False
    )
