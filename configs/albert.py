"""ALBERT (Lan et al., 2020): albert.py:base, large, xlarge or xxlarge. model.shared says what layers share."""

from ml_collections import ConfigDict

from lmscale.bert_recipe import BASE, LARGE, bert_like

STEPS = 125_000

SIZES = {
    "base": BASE,
    "large": LARGE,
    "xlarge": {"model": {"layers": 24, "width": 2048}},
    "xxlarge": {"model": {"layers": 12, "width": 4096}},
}


def get_config(argument: str = "") -> ConfigDict:
    changes = {
        "model": {"embedding_width": 128, "shared": "all"},
        "objective": {"masking": {"units": ("ngram",), "pairs": "order"}},
        "train": {"steps": STEPS, "batch_size": 4096},
        "paper": {
            # Without dropout, as the paper's best models and the second release are.
            "model": {"activation": "gelu_tanh", "dropout": 0.0, "attention_dropout": 0.0},
            "optimizer": {"name": "lamb", "learning_rate": 0.00176},
            "train": {"warmup_fraction": 3125 / STEPS},
        },
    }
    tiny = {"model": {"embedding_width": 32}, "paper": {"optimizer": {"learning_rate": 0.01}}}
    return bert_like("albert", argument, SIZES, 30000, changes, tiny)
