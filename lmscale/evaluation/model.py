"""Weights and a tokenizer as something that scores and generates text."""

import itertools
import logging
import numbers
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import jax
import numpy as np
from jax.sharding import Mesh

from lmscale import files
from lmscale.data.framing import Frame
from lmscale.data.tokenizer import Tokenizer
from lmscale.errors import UserError
from lmscale.evaluation.bans import choose_bans
from lmscale.evaluation.decoding import decode
from lmscale.evaluation.encoder_decoder import decode_with_sources, score_with_sources
from lmscale.evaluation.encoding import Encoder, Request, Side, SourceEncoder
from lmscale.evaluation.interface import Scored
from lmscale.evaluation.network import Network
from lmscale.evaluation.prefix_tree import Lane, build_lanes
from lmscale.evaluation.scoring import score_lanes
from lmscale.evaluation.search import BeamRule, Rules, Search, Strategy, choose_strategy, sampling_keys
from lmscale.evaluation.stops import cut, stop_table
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

    To an encoder-decoder, a context or prompt is the source and a continuation is the target.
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
        self._decoder_start: tuple[int, ...] = ()
        if weights.model.encoder_layers:
            if start_token:
                raise UserError(
                    "An encoder-decoder frames its own source and target: set start_token to False."
                )
            frame = Frame.of(tokenizer, weights.decoder_start)
            self._encoder = SourceEncoder(tokenizer, weights.model.context, False, frame)
            self._decoder_start = frame.decoder_start
        if start_token:
            self._encoder.start("start_token=True")
        if mesh is None:
            mesh = Mesh(np.array(jax.local_devices()[:1]).reshape(1, 1, 1), MESH_AXES)
        on_cpu = mesh.devices.flat[0].platform == "cpu"
        self._network = Network.place(weights, mesh, batch_tokens or (512 if on_cpu else 4096))

    @property
    def fingerprint(self) -> str:
        weights, start = self.weights, self._decoder_start or self._encoder.start_token
        return files.fingerprint([weights.fingerprint, self.tokenizer.fingerprint, weights.precision, start])

    @property
    def most_new_tokens(self) -> int:
        """The largest `max_tokens` that `generate` takes."""
        return self._encoder.most_new_tokens

    def spare_tokens(self, texts: Sequence[str]) -> list[int]:
        """How many more tokens would fit in the context after each text; negative if it does not fit."""
        return list(map(self._encoder.spare, self._encode(texts)))

    def score(self, pairs: Sequence[tuple[str, str]]) -> list[Scored]:
        """Each continuation given its context, in input order. Contexts too long lose their start."""
        if not isinstance(pairs, Collection) or not all(
            _are_texts(pair) and len(pair) == 2 for pair in pairs
        ):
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

    def generate(
        self,
        prompts: Sequence[str],
        max_tokens: int = 64,
        stop: Sequence[str] = (),
        *,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        beams: int = 1,
        length_penalty: float = 0.6,
        seed: int = 0,
        beam_rule: BeamRule = "gnmt",
        min_tokens: int = 0,
        no_repeat_ngram: int | None = None,
        truncate: Side = "start",
    ) -> list[str]:
        """Each prompt's continuation, cut before the earliest stop string or the end-of-text token.

        A sample depends on the seed and its prompt, not on the other prompts; repeats of a prompt differ.
        The end-of-text token waits for `min_tokens`, and no `no_repeat_ngram` tokens in a row are written twice.
        `truncate` is the side that a prompt loses if it is too long.
        """
        _require_texts(prompts)
        tokenizer, encoder = self.tokenizer, self._encoder
        if not (isinstance(max_tokens, numbers.Integral) and 0 < max_tokens <= self.most_new_tokens):
            raise UserError(
                f"max_tokens must be a whole number from 1 to {self.most_new_tokens}, not {max_tokens!r}: an output "
                f"and what it continues share the model's context of {self.weights.model.context} tokens."
            )
        if truncate not in ("start", "end"):
            raise UserError(f"truncate must be start or end, not {truncate!r}.")
        forced = len(self._decoder_start[1:])
        strategy = choose_strategy(
            temperature, top_k, top_p, beams, length_penalty, tokenizer.vocab_size, beam_rule, forced
        )
        bans = choose_bans(min_tokens, max_tokens, no_repeat_ngram, tokenizer.end_id)
        stops = (stop,) if isinstance(stop, str) else tuple(stop or ())
        rules = Rules(stop_table(tokenizer, stops), max_tokens, bans)
        outputs, truncated = [""] * len(prompts), 0
        order = sorted(range(len(prompts)), key=prompts.__getitem__)
        keys = sampling_keys(seed, (prompts[index] for index in order))
        limit = PORTION_CHARACTERS * self._network.lanes
        for portion in _portions(order, lambda index: len(prompts[index]) + beams * max_tokens, limit):
            fitted = []
            for ids in self._encode([prompts[index] for index in portion]):
                fitted.append(encoder.fitted(ids, max_tokens, truncate))
                truncated += encoder.spare(ids) < max_tokens
            search = Search.start(np.stack([next(keys) for _ in portion]), beams, max_tokens)
            answers = self._decode(fitted, search, strategy, rules)
            for index, prompt, answer in zip(portion, fitted, answers, strict=True):
                outputs[index] = cut(encoder.continuation(prompt[-1:].tolist(), answer), stops)
        if truncated:
            logger.warning(
                "%d of %d prompts left no room for %d new tokens and lost their %s.",
                *(truncated, len(prompts), max_tokens, truncate),
            )
        return outputs

    def sample_tokens(
        self, prompts: Sequence[Sequence[int]], keys: np.ndarray, max_tokens: int, temperature: float
    ) -> list[list[int]]:
        """The ids drawn after each prompt's ids, with the end token if it came. All must fit the context.

        `keys` has two uint32 for each prompt, which decide its sample.
        """
        order = sorted(range(len(prompts)), key=lambda index: list(prompts[index]))
        answers = self._decode(
            [np.array(prompts[index], np.int32) for index in order],
            Search.start(keys[order], 1, max_tokens),
            choose_strategy(temperature, None, 1.0, 1, 0.0, self.tokenizer.vocab_size),
            Rules(stop_table(self.tokenizer, ()), max_tokens),
        )
        return [answers[place] for place in np.argsort(order)]

    def _decode(
        self, prompts: Sequence[np.ndarray], search: Search, strategy: Strategy, rules: Rules
    ) -> list[list[int]]:
        if self._decoder_start:
            return decode_with_sources(self._network, prompts, self._decoder_start, search, strategy, rules)
        return decode(self._network, prompts, search, strategy, rules)

    def _encode(self, texts: Sequence[str]) -> Iterator[list[int]]:
        _require_texts(texts)
        for portion in _portions(texts, len, PORTION_CHARACTERS):
            yield from self.tokenizer.encode(portion)

    def _score(self, requests: Iterable[tuple[int, Request]], count: int) -> list[Scored]:
        """Sums the requests, each of which comes with the index of the result that it belongs to."""
        lanes = self._network.lanes

        def packed() -> Iterator[tuple[list[int], Sequence[Request], list[Lane]]]:
            for portion in _portions(requests, lambda owned: owned[1].size, PORTION_TOKENS * lanes):
                owners, members = zip(*portion, strict=True)
                yield list(owners), members, [] if self._decoder_start else build_lanes(members, lanes)

        logprobs, greedy, tokens = np.zeros(count), np.ones(count, bool), np.zeros(count, int)
        truncated = 0
        for owners, members, tree in _prefetched(packed()):
            new_logprobs, new_greedy = (
                score_lanes(self._network, tree, len(members))
                if tree
                else score_with_sources(self._network, members)
            )
            np.add.at(logprobs, owners, new_logprobs)
            np.logical_and.at(greedy, owners, new_greedy)
            np.add.at(tokens, owners, [request.scored for request in members])
            truncated += sum(request.truncated for request in members)
        if truncated:
            logger.warning(
                "%d of %d contexts were too long for the model and lost their start.", truncated, count
            )
        return list(
            itertools.starmap(Scored, zip(logprobs.tolist(), greedy.tolist(), tokens.tolist(), strict=True))
        )


def _are_texts(texts: Sequence[str]) -> bool:
    is_list = isinstance(texts, Collection) and not isinstance(texts, str)
    return is_list and all(isinstance(text, str) for text in texts)


def _require_texts(texts: Sequence[str]) -> None:
    if not _are_texts(texts):
        raise UserError('Pass a list of texts, such as ["Once"].')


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
