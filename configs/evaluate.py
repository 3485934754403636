"""Scores models on few-shot tasks and plots them against size: configs/evaluate.py:MODEL,MODEL,..."""

from ml_collections import ConfigDict


def get_config(argument: str = "") -> ConfigDict:
    config = ConfigDict()
    config.job = "evaluate"
    config.models = argument
    config.eval = ConfigDict({"tasks": ("lambada", "arc_easy", "piqa", "winogrande")})
    return config
