"""Learning from ranked answers. A reward model and DPO differ only in what they take for an answer's reward."""

import abc
import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from lmscale.alignment.policy import Decoder, Policy, sums_by_text
from lmscale.models.heads import apply_head, states_at
from lmscale.models.transformer import Params
from lmscale.objectives.base import Batch, Tally, Term, Variables

Rewards = Float[Array, "rows slots answers"]
BASELINES = {"val_loss": math.log(2), "val_acc": 0.5, "val_margin": 0.0}  # of equal rewards


def compare(rewards: Rewards, pairs: Float[Array, "rows slots answers answers"]) -> dict[str, Tally]:
    """For each prompt, the means over its pairs. Equal rewards are half right."""
    pairs = pairs[..., : rewards.shape[-1], : rewards.shape[-1]]
    margins = rewards[..., :, None] - rewards[..., None, :]
    measures = {"loss": -jax.nn.log_sigmoid(margins), "acc": (1 + jnp.sign(margins)) / 2, "margin": margins}
    return {name: Tally((pairs * x).sum((-2, -1)), pairs.any((-2, -1))) for name, x in measures.items()}


@dataclass(frozen=True)
class Pairwise(abc.ABC):
    policy: Policy

    @abc.abstractmethod
    def rewards(self, policy: Policy, variables: Variables, batch: Batch, key: Array | None) -> Rewards: ...

    def terms(self, variables: Variables, batch: Batch, key: Array) -> tuple[dict[str, Term], None]:
        tallies = compare(self.rewards(self.policy, variables, batch, key), batch["pairs"])
        totals = {name: (sums.sum(), counts.sum()) for name, (sums, counts) in tallies.items()}
        logged = {name: Term(*totals[name], weight=0) for name in ("acc", "margin")}
        return {"pairwise": Term(*totals["loss"]), **logged}, None

    def held_out(self, variables: Variables, batch: Batch) -> dict[str, Tally]:
        """With a value for each slot."""
        tallies = compare(self.rewards(self.policy.exact, variables, batch, None), batch["pairs"])
        return {f"val_{name}": tally for name, tally in tallies.items()}


class RewardModel(Pairwise):
    def init(self, key: Array) -> Variables:
        return self.policy.init(key, heads=self.policy.zero_head(key, "classes"))

    def rewards(self, policy: Policy, variables: Variables, batch: Batch, key: Array | None) -> Rewards:
        return rewards_at(policy, policy.weights(variables), batch, batch["last"][..., 1:], key)


def rewards_at(decoder: Decoder, params: Params, rows: Batch, last: Array, key: Array | None = None) -> Array:
    """The head's output at each text's last token."""
    states = states_at(decoder.states(params, rows, key), last)
    return apply_head(decoder.model, params["heads"], "classes", states)[..., 0]


@dataclass(frozen=True)
class DirectPreference(Pairwise):
    """Rafailov et al. (2023). Without dropout, since the policy must start equal to the reference."""

    beta: float

    def init(self, key: Array) -> Variables:
        return self.policy.init(key)

    def rewards(self, policy: Policy, variables: Variables, batch: Batch, key: Array | None) -> Rewards:
        own, reference = (
            decoder.logprobs(params, decoder.states(params, batch), batch["targets"])
            for decoder, params in ((policy, policy.weights(variables)), (policy.reference, variables.frozen))
        )
        return self.beta * sums_by_text(batch, own - reference)[..., 1:]
