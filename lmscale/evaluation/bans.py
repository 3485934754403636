"""Tokens that may not come next: the end of an output that is too short, or one that would repeat a phrase."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int

from lmscale.errors import UserError

LONGEST_NGRAM = 32


@struct.dataclass
class Bans:
    min_tokens: Any
    end_id: int | None = struct.field(pytree_node=False)
    ngram: int | None = struct.field(pytree_node=False)

    def apply(
        self,
        scores: Float[Array, "prompts beams vocab"],
        tokens: Int[Array, "prompts beams width"],
        length: Int[Array, " prompts"],
    ) -> Array:
        """Sets banned scores to minus infinity, and leaves the others as they are."""
        vocab, length = scores.shape[-1], length[:, None, None]
        if self.end_id is not None:
            scores = jnp.where(
                (jnp.arange(vocab) == self.end_id) & (length < self.min_tokens), -jnp.inf, scores
            )
        if not self.ngram:
            return scores
        places = jnp.arange(tokens.shape[-1])
        repeats = (places >= self.ngram - 1) & (places < length)
        for back in range(1, self.ngram):
            repeats &= jnp.roll(tokens, back, -1) == jnp.take_along_axis(
                tokens, length - back, -1, mode="clip"
            )
        ban = jax.vmap(jax.vmap(lambda row, ids: row.at[ids].set(-jnp.inf, mode="drop")))
        return ban(scores, jnp.where(repeats, tokens, vocab))


def choose_bans(min_tokens: int, max_tokens: int, ngram: int | None, end_id: int | None) -> Bans | None:
    if not (isinstance(min_tokens, numbers.Integral) and 0 <= min_tokens <= max_tokens):
        raise UserError(
            f"min_tokens must be a whole number from 0 to max_tokens ({max_tokens}), not {min_tokens!r}."
        )
    if ngram is not None and not (isinstance(ngram, numbers.Integral) and 1 <= ngram <= LONGEST_NGRAM):
        raise UserError(
            f"no_repeat_ngram must be None or a whole number from 1 to {LONGEST_NGRAM}, not {ngram!r}."
        )
    return Bans(min_tokens, end_id, ngram) if min_tokens or ngram else None
