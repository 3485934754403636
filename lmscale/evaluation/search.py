"""How the next token is chosen: greedily, by sampling or by beam search. Nothing here knows of a model."""

import hashlib
import itertools
import math
import numbers
from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float, Int

from lmscale.errors import UserError
from lmscale.evaluation.bans import Bans
from lmscale.evaluation.network import first_choice, power_of_two
from lmscale.evaluation.stops import STOPPED
from lmscale.models.settings import VOCAB_MULTIPLE

MOST_BEAMS = 256

BeamRule = Literal["gnmt", "bart"]
Logits = Float[Array, "prompts beams vocab"]
Parents = Int[Array, "prompts beams"]  # the beam that each new one continues


class Rules(NamedTuple):
    """When an answer ends, and what it may not hold."""

    stop_table: Any
    max_tokens: Any
    bans: Bans | None = None

    def allowed(self, scores: Logits, search: "Search") -> Logits:
        return scores if self.bans is None else self.bans.apply(scores, search.tokens, search.length)

    @property
    def writable(self) -> int:
        """How many tokens the tokenizer has. A model may have more rows, which must never be chosen."""
        return self.stop_table.shape[1]


class Search(NamedTuple):
    """How far each prompt has got. It moves between host and device, so a search can be paused."""

    tokens: Any  # (prompts, beams, width), then -1
    length: Any  # (prompts,) how many steps were taken
    stop_states: Any  # (prompts, beams)
    logprobs: Any  # (prompts, beams)
    answer: Any  # (prompts, width) the best finished sequence, then -1
    answer_score: Any  # (prompts,)
    ended: Any  # (prompts,) how many sequences have finished, where the search counts them
    done: Any  # (prompts,)
    keys: Any  # (prompts, 2) for sampling

    @classmethod
    def start(cls, keys: np.ndarray, beams: int, max_tokens: int) -> "Search":
        prompts, width = len(keys), power_of_two(max(max_tokens, 16))
        logprobs = np.full((prompts, beams), -np.inf, np.float32)
        logprobs[:, 0] = 0  # the beams start alike, so only one may branch
        return cls(
            tokens=np.full((prompts, beams, width), -1, np.int32),
            length=np.zeros(prompts, np.int32),
            stop_states=np.zeros((prompts, beams), np.int16),
            logprobs=logprobs,
            answer=np.full((prompts, width), -1, np.int32),
            answer_score=np.full(prompts, -np.inf, np.float32),
            ended=np.zeros(prompts, np.int32),
            done=np.zeros(prompts, bool),
            keys=keys,
        )

    def extended(self, parents: Parents, tokens: Int[Array, "prompts beams"]) -> Array:
        earlier = jnp.take_along_axis(self.tokens, parents[..., None], axis=1)
        return jnp.where(
            jnp.arange(earlier.shape[-1]) == self.length[:, None, None], tokens[..., None], earlier
        )


@struct.dataclass
class Greedy:
    def choose(self, logits: Float[Array, "prompts vocab"], search: Search) -> Array:
        return first_choice(logits)

    def advance(self, search: Search, logits: Logits, rules: Rules) -> tuple[Search, Parents]:
        chosen = self.choose(rules.allowed(logits, search)[:, 0], search)[:, None]
        parents = jnp.zeros_like(chosen)
        tokens, states = search.extended(parents, chosen), rules.stop_table[search.stop_states, chosen]
        length = search.length + 1
        done = (states[:, 0] == STOPPED) | (length >= rules.max_tokens)
        search = search._replace(
            tokens=tokens, length=length, stop_states=states, answer=tokens[:, 0], done=done
        )
        return search, parents


@struct.dataclass
class Sampling(Greedy):
    """Temperature first, then top-k, then top-p of what is left."""

    temperature: float
    top_p: float | None
    top_k: int | None = struct.field(pytree_node=False)

    def choose(self, logits: Float[Array, "prompts vocab"], search: Search) -> Array:
        def draw(logits: Array, key: Array, step: Array) -> Array:
            ids = jnp.arange(len(logits))
            if self.top_k:
                logits, ids = jax.lax.top_k(logits, self.top_k)
            logits = (logits - logits.max()) / self.temperature
            if self.top_p is not None:
                logits = jnp.where(_nucleus(jax.nn.softmax(logits), self.top_p), logits, -jnp.inf)
            key = jax.random.fold_in(jax.random.wrap_key_data(key, impl="threefry2x32"), step)
            return ids[categorical(key, logits)]

        return jax.vmap(draw)(logits, search.keys, search.length)


def categorical(key: Array, logits: Float[Array, " vocab"]) -> Array:
    """Draws a tile by its total, then a token in it. That needs a hundredth of the random numbers."""
    if len(logits) <= 8 * VOCAB_MULTIPLE:
        return jax.random.categorical(key, logits)
    tiles = jnp.pad(logits, (0, -len(logits) % VOCAB_MULTIPLE), constant_values=-jnp.inf)
    tiles = tiles.reshape(-1, VOCAB_MULTIPLE)
    first, second = jax.random.split(key)
    tile = jax.random.categorical(first, jnp.log(jnp.exp(tiles - logits.max()).sum(-1)))
    return tile * VOCAB_MULTIPLE + jax.random.categorical(second, tiles[tile])


def _nucleus(probabilities: Float[Array, " vocab"], mass: float) -> Array:
    """The fewest tokens that hold `mass`, ties kept. Bisecting on the floats' bits is faster than sorting."""
    bits = probabilities.view(jnp.int32)

    def refine(index: Array, threshold: Array) -> Array:
        higher = threshold | (1 << (29 - index))
        return jnp.where(jnp.where(bits >= higher, probabilities, 0).sum() >= mass, higher, threshold)

    return bits >= jax.lax.fori_loop(0, 30, refine, jnp.int32(0))


@struct.dataclass
class Beams:
    """Maximises log-probability / ((5 + length) / 6) ** length_penalty (Wu et al. 2016).

    A sequence may end only at a step where it ranks among the best `beams` candidates.
    """

    length_penalty: float

    def advance(self, search: Search, logits: Logits, rules: Rules) -> tuple[Search, Parents]:
        logits = logits[..., : rules.writable]
        prompts, beams, vocab = logits.shape
        length = search.length + 1
        totals = search.logprobs[..., None] + rules.allowed(jax.nn.log_softmax(logits), search)
        totals = totals.reshape(prompts, -1)
        states = rules.stop_table[search.stop_states].reshape(prompts, -1)
        ends = (states == STOPPED) | (length >= rules.max_tokens)[:, None]
        logprobs, alive = jax.lax.top_k(jnp.where(ends, -jnp.inf, totals), beams)
        ending_logprob, ending = jax.lax.top_k(jnp.where(ends, totals, -jnp.inf), 1)

        # Reductions, not slices: XLA turns a top_k whose result is sliced into a full sort.
        score = ending_logprob[:, 0] / self._penalty(length)
        better = (ending_logprob[:, 0] >= logprobs.min(1)) & (score > search.answer_score)
        answer_score = jnp.where(better, score, search.answer_score)
        # Log-probabilities only fall, so this is the most that an unfinished beam can still score.
        hope = logprobs.max(1) / jnp.maximum(self._penalty(length + 1), self._penalty(rules.max_tokens))
        parents, tokens = divmod(alive, vocab)
        search = search._replace(
            tokens=search.extended(parents, tokens),
            length=length,
            stop_states=jnp.take_along_axis(states, alive, axis=1),
            logprobs=logprobs,
            answer=jnp.where(better[:, None], search.extended(*divmod(ending, vocab))[:, 0], search.answer),
            answer_score=answer_score,
            done=answer_score >= hope,
        )
        return self._counted(search, jnp.where(ends, totals, -jnp.inf)), parents

    def _counted(self, search: Search, endings: Float[Array, "prompts candidates"]) -> Search:
        return search

    def _penalty(self, length: Array) -> Array:
        return ((5 + length) / 6) ** self.length_penalty


@struct.dataclass
class BartBeams(Beams):
    """Maximises log-probability / length ** length_penalty among the first `beams` sequences to end.

    This is transformers' search with early_stopping=True.
    """

    forced: int  # tokens after the decoder's first that were given to it, which count in the length

    def _counted(self, search: Search, endings: Float[Array, "prompts candidates"]) -> Search:
        beams = search.logprobs.shape[1]
        best, _ = jax.lax.top_k(endings, beams)
        ranks = jnp.arange(beams) + (search.logprobs[:, None] > best[..., None]).sum(-1)
        ended = search.ended + ((ranks < beams) & (best > -jnp.inf)).sum(1)
        return search._replace(ended=ended, done=search.done | (ended >= beams))

    def _penalty(self, length: Array) -> Array:
        return (length + self.forced) ** self.length_penalty


Strategy = Greedy | Beams


def choose_strategy(
    temperature: float,
    top_k: int | None,
    top_p: float,
    beams: int,
    length_penalty: float,
    vocab: int,
    beam_rule: BeamRule = "gnmt",
    forced: int = 0,
) -> Strategy:
    if not 0 <= temperature < math.inf:
        raise UserError(f"temperature must be 0 (greedy) or above, not {temperature}.")
    if top_k is not None and not (isinstance(top_k, numbers.Integral) and top_k > 0):
        raise UserError(f"top_k must be a whole number above 0, or None for every token, not {top_k!r}.")
    if not 0 <= top_p <= 1:
        raise UserError(f"top_p must be from 0 to 1, not {top_p}.")
    if not (isinstance(beams, numbers.Integral) and 1 <= beams <= MOST_BEAMS):
        raise UserError(f"beams must be a whole number from 1 to {MOST_BEAMS}, not {beams!r}.")
    if not -10 <= length_penalty <= 10:
        raise UserError(f"length_penalty must be from -10 to 10, not {length_penalty}.")
    if beam_rule != "gnmt" and (beam_rule != "bart" or beams == 1):
        raise UserError(f"beam_rule must be gnmt or, with beams above 1, bart; not {beam_rule!r}.")
    if beams > 1:
        if temperature or top_k is not None or top_p < 1:
            raise UserError(
                "Beam search does not sample: leave temperature, top_k and top_p, or set beams=1."
            )
        return (
            BartBeams(float(length_penalty), forced) if beam_rule == "bart" else Beams(float(length_penalty))
        )
    # A smaller temperature is zero in float32.
    if temperature < 1e-30 or top_k == 1 or top_p == 0:
        return Greedy()
    return Sampling(
        float(temperature), float(top_p) if top_p < 1 else None, top_k if top_k and top_k < vocab else None
    )


def sampling_keys(seed: int, sorted_prompts: Iterable[str]) -> Iterator[np.ndarray]:
    """A key comes from the seed, the prompt and how often it came before, so batching cannot change it."""
    for prompt, repeats in itertools.groupby(sorted_prompts):
        for repeat, _ in enumerate(repeats):
            digest = hashlib.blake2b(f"{seed} {repeat} {prompt}".encode(), digest_size=8).digest()
            yield np.frombuffer(digest, "<u4")
