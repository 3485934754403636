"""A sweep of small runs, then with config.py:WIDTH one run of ten times their compute that no law is fitted to."""

from ml_collections import ConfigDict

BUDGETS = (3e11, 6e11, 1.2e12, 2.4e12)
WIDTHS = (32, 48, 64, 96)


def get_config(argument: str = "") -> ConfigDict:
    config = ConfigDict({"name": "forecast", "recipe": "modern"})
    config.model = {"layers": 4, "head_width": 16, "context": 64}
    config.data = {"tokenizer": "bytes"}
    config.train = {"batch_size": 16, "schedule": "wsd", "validation_tokens": 2**17, "log_every": 50}
    if argument:
        config.runs = [{"name": "large", "model": {"width": int(argument)}}]
        config.sweep = {"train": {"flops": [10.1 * BUDGETS[-1]]}}
        config.report = {"holdout": ("large",)}
    else:
        config.runs = [{"name": f"width{width}", "model": {"width": width}} for width in WIDTHS]
        config.sweep = {"train": {"flops": BUDGETS}}
        config.report = {"budgets": (10.1 * BUDGETS[-1],)}
    return config
