"""GPT-2 (Radford et al., 2019): gpt2_family.py:small, or several sizes with commas for a sweep.

The paper gives the architecture and the batch, but neither rates nor the length of training. Those here
are GPT-3's for the nearest size, over 100 billion tokens.
"""

from typing import Any

from ml_collections import ConfigDict

from lmscale.families import family


def size(layers: int, width: int, learning_rate: float) -> dict[str, Any]:
    return {
        "model": {"layers": layers, "width": width},
        "paper": {"optimizer": {"learning_rate": learning_rate}},
    }


SIZES = {
    "small": size(12, 768, 6e-4),
    "medium": size(24, 1024, 3e-4),
    "large": size(36, 1280, 2.5e-4),
    "xl": size(48, 1600, 2e-4),
}


def get_config(argument: str = "") -> ConfigDict:
    shared = {
        "model": {"context": 1024, "vocab_size": 50257},
        "data": {"vocab_size": 50257},
        "train": {"tokens": 100e9, "batch_size": 512},
        "paper": {"train": {"warmup_fraction": 375e6 / 100e9}},
    }
    return family("gpt2_family", argument, SIZES, shared)
