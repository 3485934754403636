"""distilgpt2, tuned by PPO towards positive sentiment: sentiment.py:FOLDER, where prompts.py wrote."""

from ml_collections import ConfigDict


def get_config(prompts: str) -> ConfigDict:
    config = ConfigDict({"job": "ppo", "base": "distilbert/distilgpt2", "runs": [{"name": "ppo"}]})
    config.data = {
        "source": f"{prompts}/train.txt",
        "validation_source": f"{prompts}/dev.txt",
        "validation_items": 256,
    }
    config.files = {"reward": "distilbert/distilbert-base-uncased-finetuned-sst-2-english"}
    config.update(reward_label="POSITIVE", episodes=2560, rollouts=64, kl_weight=0.03)
    config.model = {"lora_rank": 8}
    config.sample = {"max_tokens": 16}
    config.train = {
        "batch_size": 32,
        "log_every": 2,
        "validate_every": 40,
        "schedule": "linear",
        "final_rate": 0.3,
    }
    config.optimizer = {"learning_rate": 1e-3}
    return config
