"""Scoring and decoding for an encoder-decoder, a load of sources at a time.

Each lane packs its share of a load into rows, encodes them once, and keeps every decoder layer's keys and values
of them. The decoder then runs as any other does. Its tokens carry their source's number (see `Network.sources`),
so the prefix tree shares work only among the requests that have the same source.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from lmscale.evaluation.decoding import capacity, decode
from lmscale.evaluation.encoding import Request
from lmscale.evaluation.network import Network, Pair, Sources, like_caches, power_of_two
from lmscale.evaluation.prefix_tree import build_lanes
from lmscale.evaluation.scoring import score_lanes
from lmscale.evaluation.search import Rules, Search, Strategy
from lmscale.models.block import Attention
from lmscale.models.product import full_precision
from lmscale.models.transformer import encode, encoder_params, unstack
from lmscale.parallel import hosts


class _Shared(NamedTuple):
    source: np.ndarray
    members: list[int]  # the requests that have it


Share = list[list[_Shared]]  # a lane's rows


class _Load(NamedTuple):
    network: Network  # with the sources in place
    members: np.ndarray
    lane_of: np.ndarray  # per member
    tags: np.ndarray  # per member: what is added to its tokens


def score_with_sources(network: Network, requests: Sequence[Request]) -> tuple[np.ndarray, np.ndarray]:
    """As `score_lanes`."""
    logprobs, greedy = np.zeros(len(requests)), np.zeros(len(requests), bool)
    sources = [request.source for request in requests]
    for load in _loads(network, sources, most_members=len(requests), most_tokens=0):
        tagged = [
            Request(requests[index].tokens + tag, requests[index].scored)
            for index, tag in zip(load.members, load.tags, strict=True)
        ]
        lanes = build_lanes(tagged, network.lanes, load.lane_of)
        logprobs[load.members], greedy[load.members] = score_lanes(load.network, lanes, len(tagged))
    return logprobs, greedy


def decode_with_sources(
    network: Network,
    sources: Sequence[np.ndarray],
    start: Sequence[int],
    search: Search,
    strategy: Strategy,
    rules: Rules,
) -> list[list[int]]:
    """What the decoder writes after `start`, for each source."""
    answers: dict[int, list[int]] = {}
    for load in _loads(network, sources, *capacity(network, search.tokens.shape[1])):
        prompts = [np.array(start, np.int32) + tag for tag in load.tags]
        part = Search(*(field[load.members] for field in search))
        written = decode(load.network, prompts, part, strategy, rules, load.lane_of)
        answers.update(zip(load.members.tolist(), written, strict=True))
    return [answers[index] for index in range(len(sources))]


def _loads(
    network: Network, sources: Sequence[np.ndarray], most_members: int, most_tokens: int
) -> Iterator[_Load]:
    """The limits are for a lane, which always has room for one row and for all who share one source."""
    distinct: dict[bytes, _Shared] = {}
    for index, source in enumerate(sources):
        distinct.setdefault(source.tobytes(), _Shared(source, [])).members.append(index)
    # Sources of like length have outputs of like length, so a batch ends together.
    ordered = sorted(distinct.values(), key=lambda shared: len(shared.source))
    longest = network.model.context if network.is_small else len(ordered[-1].source)
    tokens = sum(len(shared.source) for shared in ordered)
    length = max(network.row_length(tokens // network.lanes), power_of_two(longest))
    most_rows = 1 if network.is_small else power_of_two(max(1, most_tokens // length) + 1) // 2
    shares = _shares(ordered, length, most_rows, most_members)
    while load := list(itertools.islice(shares, network.lanes)):
        yield _read(network, load, length)


def _shares(ordered: Sequence[_Shared], length: int, most_rows: int, most_members: int) -> Iterator[Share]:
    share: Share = [[]]
    used = members = 0
    for shared in ordered:
        overflows = used + len(shared.source) > length
        if members and (
            members + len(shared.members) > most_members or (overflows and len(share) == most_rows)
        ):
            yield share
            share, used, members = [[]], 0, 0
        elif overflows:
            share, used = [*share, []], 0
        share[-1].append(shared)
        used, members = used + len(shared.source), members + len(shared.members)
    yield share


def _read(network: Network, load: Sequence[Share], length: int) -> _Load:
    filled = max(map(len, load))
    tokens, positions = np.zeros((2, network.lanes, power_of_two(filled), length), np.int32)
    numbers, places = np.full_like(tokens, -1), []
    for lane, share in enumerate(load):
        counter = itertools.count()
        for row, contents in enumerate(share):
            start = 0
            for (source, members), number in zip(contents, counter, strict=False):
                span, start = (lane, row, slice(start, start + len(source))), start + len(source)
                tokens[span], positions[span], numbers[span] = source, np.arange(len(source)), number
                places += [(member, lane, number * network.model.padded_vocab) for member in members]
    hosts.doing("encoding sources")
    with jax.set_mesh(network.mesh):
        columns = {"tokens": tokens, "positions": positions, "segments": numbers}
        rows = [
            _keys_and_values(network, {name: network.by_rows(x[:, row]) for name, x in columns.items()})
            for row in range(filled)
        ]
        stored = _join(rows + rows[-1:] * (tokens.shape[1] - filled)) if filled > 1 else rows[0]
        sources = Sources(stored, network.by_rows(numbers.reshape(network.lanes, -1)))
    return _Load(dataclasses.replace(network, sources=sources), *np.array(places, np.int32).T)


@jax.jit
def _keys_and_values(network: Network, rows: dict[str, Array]) -> list[Pair]:
    model, params, execution = network.model, network.params, network.execution
    states, _ = encode(model.encoder, execution, encoder_params(params), rows)
    layers = (
        params["layers"] if isinstance(params["layers"], list) else unstack(params["layers"], model.layers)
    )
    with full_precision(execution.precision):
        pairs = [
            Attention(model, execution).apply(
                {"params": layer["cross_attention"]}, states, method="keys_and_values"
            )
            for layer in layers
        ]
    return like_caches(jax.tree.map(lambda x: x.swapaxes(1, 2), pairs))


@jax.jit
def _join(rows: list[list[Pair]]) -> list[Pair]:
    return like_caches(jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=2), *rows))
