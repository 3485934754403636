"""Writes a model as a folder that transformers loads: configs/export.py:MODEL --workdir=FOLDER."""

from ml_collections import ConfigDict


def get_config(argument: str = "") -> ConfigDict:
    config = ConfigDict()
    config.job = "export"
    config.model = argument
    return config
