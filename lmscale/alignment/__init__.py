"""Instruction tuning, reward models, PPO and DPO."""
