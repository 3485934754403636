"""PPO against a reward: ppo.py:MODEL --config.data.source=PROMPTS --config.files.reward=REWARD."""

from ml_collections import ConfigDict

from lmscale.alignment.recipes import stage_config


def get_config(argument: str = "") -> ConfigDict:
    return stage_config("ppo", argument, tiny_stages=("sft", "reward", "ppo"))
