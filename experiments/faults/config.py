"""Two sizes and two budgets that share a trunk, with dropout, a trained tokenizer and scores along the way."""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict({"job": "pretrain", "recipe": "modern"})
    config.runs = [{"name": f"1x{width}", "model": {"layers": 1, "width": width}} for width in (16, 32)]
    config.sweep = {"train": {"steps": (150, 300)}}
    config.model = {"context": 64, "dropout": 0.1}
    config.data = {"tokenizer": "sentencepiece", "vocab_size": 512, "documents": "paragraph"}
    config.train = {"batch_size": 8, "schedule": "wsd", "warmup_steps": 10, "validation_tokens": 2048}
    config.train.update(log_every=1, validate_every=30, checkpoint_every=20)
    config.eval = {"tasks": ("rule_copy", "rule_upper"), "shots": (0, 1), "limit": 40, "every": 30}
    config.report = {"bootstrap": 100}
    return config
