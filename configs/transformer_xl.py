"""Transformer-XL (Dai et al., 2019): `base` and `large` are its models of bytes, `words` its WikiText-103 model."""

from typing import Any

from ml_collections import ConfigDict

from lmscale.families import family


def size(
    layers: int, width: int, heads: int, mlp_width: int, length: int, batch_size: int, steps: int
) -> dict[str, Any]:
    """The memory is as long as a row, and prompts may be as long as both together."""
    model = {
        "layers": layers,
        "width": width,
        "mlp_width": mlp_width,
        "memory": length,
        "context": 2 * length,
    }
    train = {"length": length, "batch_size": batch_size, "steps": steps}
    return {"model": model, "train": train, "paper": {"model": {"heads": heads}}}


SIZES = {
    "base": size(12, 512, 8, 2048, 512, 22, 400_000),
    "large": size(24, 1024, 8, 3072, 768, 64, 400_000),
    "words": size(16, 410, 10, 2100, 150, 60, 200_000)
    | {"data": {"tokenizer": "words", "vocab_size": 267_735}},
}
SIZES["large"]["paper"]["model"] |= {"dropout": 0.15, "attention_dropout": 0.15}
SIZES["large"]["paper"]["train"] = {"warmup_fraction": 0.01}


def get_config(argument: str = "") -> ConfigDict:
    shared = {
        "model": {"positions": "relative"},
        "objective": {"name": "recurrent"},
        "data": {"tokenizer": "bytes"},
        "paper": {
            "model": {
                "post_norm": True,
                "activation": "relu",
                "scale_embedding": True,
                "init": "gpt1",
                "dropout": 0.1,
            },
            "optimizer": {"learning_rate": 2.5e-4, "beta2": 0.999, "weight_decay": 0.0, "clip_norm": 0.25},
            "train": {"warmup_fraction": 0.0, "final_rate": 0.0},
        },
    }
    tiny = {"model": {"memory": 64}, "train": {"length": 64, "batch_size": 32}}
    return family("transformer_xl", argument, SIZES, shared, tiny=tiny)
