"""From an episode's score to each token's advantage. `real` marks the answers' tokens, wherever the padding is."""

import numpy as np
from jaxtyping import Bool, Float

Tokens = Float[np.ndarray, "episodes tokens"]
Real = Bool[np.ndarray, "episodes tokens"]


def token_rewards(scores: Float[np.ndarray, " episodes"], penalties: Tokens, real: Real) -> Tokens:
    """Every token pays its penalty, and the last one gets the score."""
    is_last = real & (real.cumsum(1) == real.sum(1, keepdims=True))
    return np.where(is_last, scores[:, None], 0) - np.where(real, penalties, 0)


def estimate_advantages(rewards: Tokens, values: Tokens, real: Real, discount: float, decay: float) -> Tokens:
    """Generalised advantage estimation (Schulman et al., 2016), whose λ is `decay`."""
    values = np.pad(np.where(real, values, 0), ((0, 0), (0, 1)))
    errors = rewards + discount * values[:, 1:] - values[:, :-1]
    advantages = np.zeros(values.shape)
    for place in reversed(range(real.shape[1])):
        estimate = errors[:, place] + discount * decay * advantages[:, place + 1]
        advantages[:, place] = np.where(real[:, place], estimate, 0)
    return advantages[:, :-1]


def whiten(values: Tokens, real: Real) -> Tokens:
    return np.where(real, (values - values[real].mean()) / np.sqrt(values[real].var() + 1e-8), 0)
