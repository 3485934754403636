"""A one-layer language model of Chinese that reads each character's glyph."""

from ml_collections import ConfigDict


def get_config(argument: str = "") -> ConfigDict:
    config = ConfigDict({"name": "glyphs"})
    config.model = {"layers": 1, "width": 128, "context": 32, "positions": "rotary"}
    config.model.update(input="glyphs", tied=False)
    config.data = {"tokenizer": "characters", "vocab_size": 6400, "documents": "line"}
    config.train = {"steps": 900, "batch_size": 8, "warmup_fraction": 0.05, "validation_tokens": 2**13}
    config.optimizer = {"learning_rate": 1e-3}
    return config
