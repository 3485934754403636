"""The best learning rate over an 8× range of widths: config.py:adamw or config.py:muon."""

from ml_collections import ConfigDict

WIDTHS = (32, 64, 128, 256)


def get_config(argument: str = "adamw") -> ConfigDict:
    lowest_rate = {"adamw": 2e-3, "muon": 0.00625}[argument]
    config = ConfigDict({"name": f"mup-{argument}", "recipe": "modern" if argument == "muon" else "paper"})
    config.runs = [{"name": f"width{width}", "model": {"width": width}} for width in WIDTHS]
    config.sweep = {"optimizer": {"learning_rate": [lowest_rate * 2**step for step in range(5)]}}
    config.model = {"layers": 2, "head_width": 16, "context": 64}
    if argument == "adamw":
        config.model.mup_base_width = WIDTHS[0]
    config.paper = {"train": {"warmup_fraction": 0.1}}
    config.data = {"tokenizer": "bytes"}
    config.train = {"steps": 200, "batch_size": 8, "validation_tokens": 2**15}
    return config
