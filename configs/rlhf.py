"""InstructGPT's three stages (Ouyang et al., 2022): rlhf.py:MODEL, or rlhf.py:tiny on a toy task, offline."""

from ml_collections import ConfigDict

from lmscale.alignment.recipes import stage_config


def get_config(argument: str = "") -> ConfigDict:
    return stage_config("rlhf", argument, tiny_stages=("sft", "reward", "ppo"))
