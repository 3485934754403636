"""The stages' usual settings, and their configs. Configs import this, so it imports no JAX."""

import re
from typing import Any

from ml_collections import ConfigDict

# InstructGPT's (Ouyang et al., 2022), with the two epochs that PPO's starting policy got, and DPO's.
PAPER: dict[str, dict[str, Any]] = {
    "sft": {"optimizer.learning_rate": 9.65e-6, "train.batch_size": 32, "model.dropout": 0.2},
    "reward": {"optimizer.learning_rate": 9e-6, "train.batch_size": 64},
    "ppo": {"optimizer.learning_rate": 9e-6, "train.batch_size": 64, "train.final_rate": 1.0},
    "dpo": {"optimizer.learning_rate": 1e-6, "train.batch_size": 64, "train.final_rate": 1.0},
}
PAPER_LENGTH = {"sft": 2, "reward": 1, "ppo": 256_000, "dpo": 1}  # in epochs, but episodes for PPO
LORA_RATE = 20  # times the rate for all weights

TINY_MODEL = {
    **{"layers": 2, "width": 64, "head_width": 16, "positions": "rotary", "norm": "rms", "qk_norm": True},
    **{"activation": "relu_squared", "bias": False, "tied": False, "init": "zero_outputs", "vocab_size": 257},
}
_TINY_STAGES = {
    "sft": {
        "train": {
            "steps": 400,
            "batch_size": 32,
            "schedule": "linear",
            "final_rate": 0,
            "validate_every": 100,
        },
        "optimizer": {"name": "muon", "learning_rate": 0.02, "beta1": 0.8, "muon_steps": 3},
    },
    "reward": {
        "train": {"steps": 200, "batch_size": 16, "validate_every": 50},
        "optimizer": {"learning_rate": 2e-3},
    },
    "ppo": {
        "rollouts": 128,
        "kl_weight": 0.1,
        "train": {"steps": 60, "batch_size": 64, "log_every": 2, "validate_every": 10},
        "optimizer": {"learning_rate": 2e-4},
    },
    "dpo": {
        "beta": 0.5,
        "train": {"steps": 60, "batch_size": 16, "validate_every": 20},
        "optimizer": {"learning_rate": 2e-4},
    },
}


def stage_config(job: str, model: str, tiny_stages: tuple[str, ...]) -> ConfigDict:
    """`tiny` has no model to start from, so it is the chain as far as this stage."""
    if model.strip().lower() != "tiny":
        name = re.sub(r"[^\w.-]", "_", model.rstrip("/").rpartition("/")[2])
        return ConfigDict({"job": job, "name": f"{job}-{name}", "base": model})
    config = ConfigDict({"job": "rlhf", "name": f"{job}-tiny", "base": None, "stages": tiny_stages})
    config.update(_TINY_STAGES, data={"source": "builtin"}, sample={"max_tokens": 8})
    config.eval = {"tasks": ("rule_upper", "rule_copy"), "shots": (0,)}
    return config
