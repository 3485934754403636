"""Weights and a tokenizer as something that scores and generates text."""

import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import jax
import numpy as np
from jax.sharding import Mesh

from lmscale import files
from lmscale.data.tokenizer import Tokenizer
from lmscale.errors import UserError
from lmscale.evaluation.encoding import Encoder, Request
from lmscale.evaluation.interface import Scored
from lmscale.evaluation.network import Network
from lmscale.evaluation.prefix_tree import Lane, build_lanes
from lmscale.evaluation.scoring import score_lanes
from lmscale.models.weights import Weights
from lmscale.parallel.sharding import MESH_AXES

logger = logging.getLogger(__name__)

T = TypeVar("T")

# Work is tokenized and packed in portions, so that memory does not grow with the number of items.
PORTION_CHARACTERS = 2**21
PORTION_TOKENS = 2**21  # per lane


class Model:
    """Implements `LanguageModel`. On many hosts, all make the same calls and all get every result.

    `start_token` puts the end-of-text token before every prompt. `batch_tokens` is how many tokens a
    device computes at once; it changes speed and memory, not results.
    """

    def __init__(
        self,
        weights: Weights,
        tokenizer: Tokenizer,
        mesh: Mesh | None = None,
        *,
        start_token: bool = False,
        batch_tokens: int | None = None,
    ) -> None:
        if tokenizer.vocab_size > weights.live_vocab:
            raise UserError(
                f"The tokenizer has {tokenizer.vocab_size} pieces but the model only {weights.live_vocab}. "
                "Use the tokenizer that it was trained with."
            )
        if batch_tokens is not None and batch_tokens < 1:
            raise UserError(f"batch_tokens must be above 0, not {batch_tokens}.")
        self.weights = weights
        self.tokenizer = tokenizer
        self._encoder = Encoder(tokenizer, weights.model.context, start_token)
        if start_token:
            self._encoder.start("start_token=True")
        if mesh is None:
            mesh = Mesh(np.array(jax.local_devices()[:1]).reshape(1, 1, 1), MESH_AXES)
        on_cpu = mesh.devices.flat[0].platform == "cpu"
        self._network = Network.place(weights, mesh, batch_tokens or (1024 if on_cpu else 4096))

    @property
    def fingerprint(self) -> str:
        weights = self.weights
        return files.fingerprint(
            [weights.fingerprint, self.tokenizer.fingerprint, weights.precision, self._encoder.start_token]
        )

    def spare_tokens(self, texts: Sequence[str]) -> list[int]:
        """How many more tokens would fit in the context after each text; negative if it does not fit."""
        context = self.weights.model.context
        return [context - (len(self._encoder.prompt(ids)) if ids else 1) for ids in self._encode(texts)]

    def score(self, pairs: Sequence[tuple[str, str]]) -> list[Scored]:
        """Each continuation given its context, in input order. Contexts too long lose their start."""
        if any(isinstance(pair, str) or len(pair) != 2 for pair in pairs):
            raise UserError('score takes a list of pairs, such as [("The sky is", " blue")].')
        # Sorted, so that requests with a common prefix fall into the same portion.
        order = sorted(range(len(pairs)), key=lambda index: pairs[index][0])
        portions = _portions(order, lambda index: sum(map(len, pairs[index])), PORTION_CHARACTERS)
        requests = (
            owned
            for portion in portions
            for owned in zip(portion, self._encoder.pairs([pairs[index] for index in portion]), strict=True)
        )
        return self._score(requests, len(pairs))

    def score_documents(self, texts: Sequence[str], stride: int | None = None) -> list[Scored]:
        """Every token of each text once, the first included, in windows `stride` apart."""
        context = self.weights.model.context
        stride = context if stride is None else stride
        if not 1 <= stride <= context:
            raise UserError(f"The stride must be from 1 to the model's context of {context}, not {stride}.")
        requests = (
            (index, window)
            for index, ids in enumerate(self._encode(texts))
            for window in self._encoder.windows(ids, stride)
        )
        return self._score(requests, len(texts))

    def _encode(self, texts: Sequence[str]) -> Iterator[list[int]]:
        if isinstance(texts, str):
            raise UserError('Pass a list of texts, such as ["Once"], not one string.')
        for portion in _portions(texts, len, PORTION_CHARACTERS):
            yield from self.tokenizer.encode(portion)

    def _score(self, requests: Iterable[tuple[int, Request]], count: int) -> list[Scored]:
        """Sums the requests, each of which comes with the index of the result that it belongs to."""
        lanes = self._network.lanes

        def packed() -> Iterator[tuple[list[int], Sequence[Request], list[Lane]]]:
            for portion in _portions(requests, lambda owned: len(owned[1].tokens), PORTION_TOKENS * lanes):
                owners, members = zip(*portion, strict=True)
                yield list(owners), members, build_lanes(members, lanes)

        logprobs, greedy, tokens = np.zeros(count), np.ones(count, bool), np.zeros(count, int)
        truncated = 0
        for owners, members, tree in _prefetched(packed()):
            new_logprobs, new_greedy = score_lanes(self._network, tree, len(members))
            np.add.at(logprobs, owners, new_logprobs)
            np.logical_and.at(greedy, owners, new_greedy)
            np.add.at(tokens, owners, [request.scored for request in members])
            truncated += sum(request.truncated for request in members)
        if truncated:
            logger.info(
                "%d of %d contexts were too long for the model and lost their start.", truncated, count
            )
        return list(
            itertools.starmap(Scored, zip(logprobs.tolist(), greedy.tolist(), tokens.tolist(), strict=True))
        )


def _portions(items: Iterable[T], size: Callable[[T], int], limit: int) -> Iterator[list[T]]:
    portion, total = [], 0
    for item in items:
        portion.append(item)
        total += size(item) + 16  # even an empty item takes memory
        if total >= limit:
            yield portion
            portion, total = [], 0
    if portion:
        yield portion


def _prefetched(items: Iterator[T]) -> Iterator[T]:
    """Prepares the next item while the caller works on this one."""
    with ThreadPoolExecutor(1) as pool:
        item = next(items, None)
        while item is not None:
            upcoming = pool.submit(next, items, None)
            yield item
            item = upcoming.result()
