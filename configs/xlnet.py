"""XLNet (Yang et al., 2019): xlnet.py:base or xlnet.py:large."""

from ml_collections import ConfigDict

from lmscale.families import family

STEPS = 500_000

SIZES = {
    "base": {"model": {"layers": 12, "width": 768}},
    "large": {"model": {"layers": 24, "width": 1024}},
}


def get_config(argument: str = "") -> ConfigDict:
    shared = {
        "model": {
            "context": 512,
            "vocab_size": 32000,
            "causal": False,
            "positions": "relative",
            "memory": 384,
            "segment_types": 2,
            "pooler": "tanh",
        },
        "objective": {"name": "permuted"},
        "data": {"tokenizer": "bpe", "vocab_size": 32000},
        "train": {"steps": STEPS, "batch_size": 8192},
        "paper": {
            "model": {
                "post_norm": True,
                "activation": "gelu",
                "norm_epsilon": 1e-12,
                "init": "gpt1",
                "dropout": 0.1,
                "attention_dropout": 0.1,
            },
            "optimizer": {"learning_rate": 4e-4, "beta2": 0.999, "epsilon": 1e-6, "weight_decay": 0.01},
            "train": {"schedule": "linear", "warmup_fraction": 40_000 / STEPS, "final_rate": 0.0},
        },
    }
    tiny = {
        "model": {"context": 64, "memory": 32},
        "train": {"batch_size": 24},
        "paper": {"model": {"dropout": 0.0, "attention_dropout": 0.0}},
    }
    return family("xlnet", argument, SIZES, shared, tiny=tiny, prompted=False)
