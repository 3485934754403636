"""GPT-1 (Radford et al., 2018): post-norm, with dropout. Its one size is `base`."""

from ml_collections import ConfigDict

from lmscale.families import family

# The paper's 100 epochs over BooksCorpus, taking that to be a billion tokens.
STEPS = 3_000_000


def get_config(argument: str = "") -> ConfigDict:
    shared = {
        "model": {"context": 512, "vocab_size": 40478},
        "data": {"vocab_size": 40478},
        "train": {"steps": STEPS, "batch_size": 64},
        "paper": {
            "model": {"post_norm": True, "init": "gpt1", "dropout": 0.1, "attention_dropout": 0.1},
            "optimizer": {"learning_rate": 2.5e-4, "beta2": 0.999, "weight_decay": 0.01},
            "train": {"warmup_fraction": 2000 / STEPS, "final_rate": 0.0},
        },
    }
    return family("gpt1", argument, {"base": {"model": {"layers": 12, "width": 768}}}, shared)
