"""PPO's loss. A round's episodes lie in the carried tree, and a step's rows say which of them to learn from."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from lmscale.alignment.policy import Decoder, Policy
from lmscale.data.corpus import PADDING
from lmscale.evaluation.network import padded
from lmscale.models.heads import apply_head, states_at
from lmscale.models.transformer import Params
from lmscale.objectives.base import Batch, Term, Variables
from lmscale.objectives.causal_lm import CausalLM
from lmscale.objectives.cross_entropy import IGNORED
from lmscale.parallel.sharding import constrain


@dataclass(frozen=True)
class Proximal:
    """Without dropout, so that a ratio differs from 1 only by what has been learnt since the rollout."""

    policy: Policy
    episodes: int  # in a round
    length: int
    max_tokens: int
    temperature: float
    clip: float
    value_weight: float
    pretraining_weight: float  # zero for no mix

    def init(self, key: Array) -> Variables:
        by_token, by_episode = jnp.zeros((self.episodes, self.max_tokens)), jnp.zeros(self.episodes)
        carried = {
            **jax.tree.map(jnp.asarray, self.rows([[0]] * self.episodes, [[]] * self.episodes)),
            **dict.fromkeys(("logprobs", "advantages", "returns"), by_token),
            **dict.fromkeys(("reward", "kl"), by_episode),
        }
        return self.policy.init(key, aides=self.policy.zero_head(key, "tokens"))._replace(carried=carried)

    def rows(self, prompts: Sequence[list[int]], answers: Sequence[list[int]]) -> dict[str, np.ndarray]:
        """An episode a row. "start" is the place that predicts the answer's first token."""
        pairs = zip(prompts, answers, strict=True)
        return {
            "tokens": padded([prompt + answer[:-1] for prompt, answer in pairs], self.length),
            "start": np.array([len(prompt) - 1 for prompt in prompts], np.int32),
            "targets": padded(answers, self.max_tokens, fill=IGNORED),
        }

    @property
    def exact(self) -> "Proximal":
        return replace(self, policy=self.policy.exact)

    def assess(self, variables: Variables, rows: Batch) -> dict[str, Array]:
        """For each token of the answers: its log-probability, the reference's, and the value before it."""
        logprobs, values = self._act(self.policy.weights(variables), rows)
        reference, _ = self._logprobs(self.policy.reference, variables.frozen, rows)
        return {"logprobs": logprobs, "reference": reference, "values": values}

    def terms(self, variables: Variables, batch: Batch, key: Array) -> tuple[dict[str, Term], Params]:
        params, carried, chosen = self.policy.weights(variables), variables.carried, batch["episode"]
        rows = jax.tree.map(lambda x: constrain(x[chosen], "batch", *[None] * (x.ndim - 1)), carried)
        real, episodes = (
            (rows["targets"] != IGNORED) & (chosen != PADDING)[:, None],
            jnp.sum(chosen != PADDING),
        )
        logprobs, values = self._act(params, rows)
        ratios = jnp.exp(logprobs - rows["logprobs"])
        clipped = jnp.clip(ratios, 1 - self.clip, 1 + self.clip)

        def over_tokens(x: Array, weight: float) -> Term:
            return Term(jnp.where(real, x, 0).sum(), real.sum(), weight)

        terms = {
            "policy": over_tokens(-jnp.minimum(ratios * rows["advantages"], clipped * rows["advantages"]), 1),
            "value": over_tokens(jnp.square(values - rows["returns"]) / 2, self.value_weight),
            "ratio": over_tokens(ratios, 0),
            "clipped": over_tokens(ratios != clipped, 0),
            # Means of the whole round, which are less noisy than the step's.
            **{name: Term(episodes * carried[name].mean(), episodes, 0) for name in ("reward", "kl")},
        }
        if self.pretraining_weight:
            (term,) = self.language_model.terms(Variables(params), batch["pretraining"], key)[0].values()
            terms["pretraining"] = replace(term, weight=self.pretraining_weight)
        return terms, carried

    @property
    def language_model(self) -> CausalLM:
        return CausalLM(self.policy.model, self.policy.execution, self.policy.vocab)

    def _act(self, params: Params, rows: Batch) -> tuple[Array, Array]:
        logprobs, states = self._logprobs(self.policy, params, rows)
        # Models' final states differ a hundredfold in size, and the head shares the policy's learning rate.
        states = states.astype(jnp.float32)
        states *= jax.lax.rsqrt(jnp.square(states).mean(-1, keepdims=True) + 1e-6)
        return logprobs, apply_head(self.policy.model, params["aides"], "tokens", states)[..., 0]

    def _logprobs(self, decoder: Decoder, params: Params, rows: Batch) -> tuple[Array, Array]:
        places = rows["start"][:, None] + jnp.arange(self.max_tokens)
        states = states_at(decoder.states(params, rows), places)
        return decoder.logprobs(params, states, rows["targets"], self.temperature), states
