"""Continues a prompt: configs/generate.py:MODEL --config.prompt="Once"."""

from ml_collections import ConfigDict


def get_config(argument: str = "") -> ConfigDict:
    config = ConfigDict()
    config.job = "generate"
    config.model = argument
    return config
