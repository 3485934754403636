"""ELECTRA (Clark et al., 2020): electra.py:small, base or large."""

from typing import Any

from ml_collections import ConfigDict

from lmscale.bert_recipe import BASE, LARGE, bert_like


def size(model: dict[str, int], peak: float, train: dict[str, int], **masking: float) -> dict[str, Any]:
    paper = {"optimizer": {"learning_rate": peak}, "train": {"warmup_fraction": 10_000 / train["steps"]}}
    return {"model": model, "train": train, "objective": {"masking": masking}, "paper": paper}


SIZES = {
    "small": size(
        {"layers": 12, "width": 256, "embedding_width": 128},
        5e-4,
        {"steps": 1_000_000, "batch_size": 128, "length": 128},
    ),
    "base": size(BASE["model"], 2e-4, {"steps": 766_000, "batch_size": 256}, generator_share=1 / 3),
    "large": size(LARGE["model"], 2e-4, {"steps": 400_000, "batch_size": 2048}, rate=0.25),
}


def get_config(argument: str = "") -> ConfigDict:
    changes = {
        "model": {"pooler": None},
        "objective": {"name": "replaced", "masking": {"mask_share": 0.85, "random_share": 0.0}},
    }
    # With learned positions, a model this small never gets past token frequencies.
    tiny = {"model": {"positions": "rotary"}, "objective": {"masking": {"generator_share": 0.5}}}
    return bert_like("electra", argument, SIZES, 30522, changes, tiny)
