"""ELMo (Peters et al., 2018): elmo.py:base or elmo.py:small. --config.model.body=ordered_lstm gives ON-LSTM cells."""

from ml_collections import ConfigDict

from lmscale.families import family

# Ten passes over the One Billion Word benchmark, with its vocabulary.
TOKENS = 10 * 768_648_884
WORDS = 793_471

# A width is both directions together.
SIZES = {
    "base": {"model": {"width": 1024, "mlp_width": 4096, "filters": 2048}},
    "small": {"model": {"width": 256, "mlp_width": 1024, "filters": 1024}},
}


def get_config(argument: str = "") -> ConfigDict:
    shared = {
        "model": {
            "body": "lstm",
            "input": "characters",
            "causal": False,
            "tied": False,
            "layers": 2,
            "context": 128,
        },
        "objective": {"name": "two_way"},
        "data": {"tokenizer": "words", "vocab_size": WORDS},
        "train": {"tokens": TOKENS, "batch_size": 64},
        # The paper uses Adagrad.
        "paper": {
            "model": {"dropout": 0.1},
            "optimizer": {"learning_rate": 1e-3, "beta2": 0.999, "weight_decay": 0.0, "clip_norm": 10.0},
        },
    }
    tiny = {
        "model": {"head_width": 64, "mlp_width": 128, "filters": 128, "word_length": 12, "context": 32},
        "data": {"tokenizer": "words"},
        "paper": {"model": {"dropout": 0.0}, "optimizer": {"learning_rate": 1e-2}},
    }
    trial = {"data": {"tokenizer": "words", "vocab_size": 2048}, "train": {"length": 32}}
    return family("elmo", argument, SIZES, shared, tiny=tiny, trial=trial, prompted=False)
