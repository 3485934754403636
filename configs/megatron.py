"""Tensor-parallel models: Megatron-LM's megatron.py:8.3b (Shoeybi et al., 2019) and Turing-NLG's megatron.py:17b."""

from typing import Any

from ml_collections import ConfigDict

from lmscale.families import family

STEPS = 300_000


def size(layers: int, width: int, heads: int, tensor: int, warmup_steps: int) -> dict[str, Any]:
    return {
        "model": {"layers": layers, "width": width, "heads": heads},
        "mesh": {"tensor": tensor},
        "paper": {"train": {"warmup_fraction": warmup_steps / STEPS}},
    }


# Turing-NLG published its shape, batch, rate and warm-up; the rest is taken from Megatron-LM, which it built on.
SIZES = {"8.3b": size(72, 3072, 24, 8, 3000), "17b": size(78, 4256, 28, 4, 3200)}


def get_config(argument: str = "") -> ConfigDict:
    shared = {
        "model": {"context": 1024, "vocab_size": 50257},
        "data": {"vocab_size": 50257},
        "train": {"steps": STEPS, "batch_size": 512},
        "paper": {
            "model": {"dropout": 0.1, "attention_dropout": 0.1},
            "optimizer": {"learning_rate": 1.5e-4, "beta2": 0.999, "weight_decay": 0.01},
            "train": {"final_rate": 1e-5 / 1.5e-4},
        },
    }
    return family("megatron", argument, SIZES, shared)
