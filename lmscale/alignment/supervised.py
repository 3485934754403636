"""Supervised fine-tuning: next-token prediction on the answers of packed demonstrations."""

from dataclasses import dataclass

import jax.numpy as jnp
from jaxtyping import Array

from lmscale.alignment.policy import Policy, sums_by_text
from lmscale.models.transformer import output_table
from lmscale.objectives.base import Batch, Tally, Term, Variables
from lmscale.objectives.cross_entropy import IGNORED, chunk_tokens, summed_cross_entropy


@dataclass(frozen=True)
class Supervised:
    policy: Policy

    def init(self, key: Array) -> Variables:
        return self.policy.init(key)

    def terms(self, variables: Variables, batch: Batch, key: Array) -> tuple[dict[str, Term], None]:
        policy, targets = self.policy, batch["targets"]
        params = policy.weights(variables)
        chunk = chunk_tokens(policy.execution.platform, policy.model.padded_vocab)
        states = policy.states(params, batch, key)
        loss = summed_cross_entropy(states, output_table(params), targets, policy.vocab, chunk)
        return {"answers": Term(loss, jnp.sum(targets != IGNORED))}, None

    def held_out(self, variables: Variables, batch: Batch) -> dict[str, Tally]:
        """With a value for each slot."""
        policy, targets = self.policy.exact, batch["targets"]
        params = policy.weights(variables)
        losses = -policy.logprobs(params, policy.states(params, batch), targets)
        return {"val_loss": Tally(*(sums_by_text(batch, x)[..., 0] for x in (losses, targets != IGNORED)))}
