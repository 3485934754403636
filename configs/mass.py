"""MASS (Song et al., 2019): an encoder-decoder that restores one masked half of a text. Its one size is `base`."""

from ml_collections import ConfigDict

from lmscale.families import denoising_family

# These two, and the batch, are this config's own choices.
STEPS, WARMUP_STEPS = 500_000, 4000

SIZES = {
    "base": {"model": {"layers": 6, "encoder_layers": 6, "width": 1024}, "paper": {"model": {"heads": 8}}}
}


def get_config(argument: str = "") -> ConfigDict:
    shared = {
        "model": {"context": 512, "vocab_size": 60_000},
        "objective": {"name": "fragment"},
        "data": {"tokenizer": "bpe", "vocab_size": 60_000},
        "train": {"steps": STEPS, "batch_size": 48, "isolate_documents": True},
        "paper": {
            "model": {
                "post_norm": True,
                "embedding_norm": True,
                "activation": "gelu",
                "init": "gpt1",
                "dropout": 0.1,
            },
            "optimizer": {"learning_rate": 1e-4, "beta2": 0.98, "weight_decay": 0.0},
            "train": {"schedule": "inverse_sqrt", "warmup_fraction": WARMUP_STEPS / STEPS},
        },
    }
    return denoising_family("mass", argument, SIZES, shared, tiny_steps=1200)
