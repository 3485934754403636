"""GPT-3 (Brown et al., 2020): gpt3_family.py:small, or several sizes with commas for a sweep."""

from typing import Any

from ml_collections import ConfigDict

from lmscale.families import family

TOKENS = 300e9
CONTEXT = 2048


def size(
    layers: int, width: int, heads: int, batch_size: int, learning_rate: float, ramp_tokens: float
) -> dict[str, Any]:
    paper = {
        "model": {"heads": heads},
        "optimizer": {"learning_rate": learning_rate},
        "train": {"ramp_fraction": ramp_tokens / TOKENS},
    }
    return {"model": {"layers": layers, "width": width}, "train": {"batch_size": batch_size}, "paper": paper}


# The paper's table gives xl 24 heads and 13b a width of 5140, neither of which fits its heads of 128.
# It gives the ramp only as 4 to 12 billion tokens "depending on the model size".
SIZES = {
    "small": size(12, 768, 12, 256, 6e-4, 4e9),
    "medium": size(24, 1024, 16, 256, 3e-4, 4e9),
    "large": size(24, 1536, 16, 256, 2.5e-4, 4e9),
    "xl": size(24, 2048, 16, 512, 2e-4, 6e9),
    "2.7b": size(32, 2560, 32, 512, 1.6e-4, 6e9),
    "6.7b": size(32, 4096, 32, 1024, 1.2e-4, 8e9),
    "13b": size(40, 5120, 40, 1024, 1e-4, 8e9),
    "175b": size(96, 12288, 96, 1536, 6e-5, 12e9),
}


def get_config(argument: str = "") -> ConfigDict:
    shared = {
        "model": {"context": CONTEXT, "vocab_size": 50257},
        "data": {"vocab_size": 50257},
        "train": {"tokens": TOKENS},
        "paper": {
            # The band's width is unpublished; this is GPT-Neo's.
            "model": {"window": 256},
            "train": {
                "warmup_fraction": 375e6 / TOKENS,
                "decay_end": 260e9 / TOKENS,
                "ramp_from": 32768 // CONTEXT,
            },
        },
    }
    config = family("gpt3_family", argument, SIZES, shared)
    if config.runs[0]["name"] == "tiny":
        config.paper.model.window = 32
    return config
