"""BART (Lewis et al., 2020): bart.py:base or bart.py:large. objective.noise chooses among its five noises."""

from ml_collections import ConfigDict

from lmscale.families import denoising_family

STEPS = 500_000

SIZES = {
    "base": {"model": {"layers": 6, "encoder_layers": 6, "width": 768}},
    "large": {"model": {"layers": 12, "encoder_layers": 12, "width": 1024}},
}


def get_config(argument: str = "") -> ConfigDict:
    shared = {
        "model": {"context": 1024, "vocab_size": 50265},
        "objective": {"name": "denoising"},
        "data": {"tokenizer": "bpe", "vocab_size": 50265},
        "train": {"steps": STEPS, "batch_size": 8000, "length": 512, "isolate_documents": True},
        "paper": {
            "model": {
                "post_norm": True,
                "embedding_norm": True,
                "activation": "gelu",
                "init": "gpt1",
                "dropout": 0.1,
            },
            # BART follows RoBERTa in its scale, so this config takes RoBERTa-large's optimizer.
            "optimizer": {"learning_rate": 4e-4, "beta2": 0.98, "epsilon": 1e-6, "weight_decay": 0.01},
            "train": {"schedule": "linear", "warmup_fraction": 30_000 / STEPS, "final_rate": 0.0},
        },
    }
    return denoising_family("bart", argument, SIZES, shared, tiny_steps=1600)
