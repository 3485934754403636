"""Five small models that learn word puzzles in context. Offline, and a few minutes on a laptop."""

from ml_collections import ConfigDict

SIZES = {"1x16": (1, 16), "2x16": (2, 16), "2x32": (2, 32), "3x48": (3, 48), "4x64": (4, 64)}


def get_config() -> ConfigDict:
    config = ConfigDict({"job": "pretrain", "recipe": "modern"})
    config.runs = [
        {"name": name, "model": {"layers": layers, "width": width}} for name, (layers, width) in SIZES.items()
    ]
    config.model = {"context": 96}
    config.data = {"source": "builtin", "tokenizer": "bytes"}
    config.train = {"steps": 1200, "batch_size": 16, "validate_every": 100, "validation_tokens": 2**15}
    config.eval = {"tasks": ("rules",), "shots": (0, 1, 2, 5), "limit": 100, "start_token": True}
    return config
