"""Instruction tuning on demonstrations: sft.py:MODEL --config.data.source=PATH."""

from ml_collections import ConfigDict

from lmscale.alignment.recipes import stage_config


def get_config(argument: str = "") -> ConfigDict:
    return stage_config("sft", argument, tiny_stages=("sft",))
