"""An IsoFLOP sweep (Hoffmann et al., 2022): isoflop.py:1e17,3e17,1e18 spends each budget on several sizes."""

from ml_collections import ConfigDict


def get_config(argument: str = "tiny") -> ConfigDict:
    config = ConfigDict({"job": "pretrain", "recipe": "modern"})
    if argument != "tiny":
        config.isoflop = {"budgets": argument}
        config.model = {"context": 1024}
        config.train = {"batch_size": 64}
        return config
    config.name = "isoflop-tiny"
    config.isoflop = {"budgets": (4e10, 8e10, 1.6e11), "sizes": 4, "spread": 8}
    config.model = {"context": 64}
    config.data = {"tokenizer": "bytes"}
    config.train = {"batch_size": 8, "validation_tokens": 2**15}
    return config
