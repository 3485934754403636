"""Requests as a prefix tree, so that each token that they share is computed once. NumPy only.

The tree is listed depth first. Each lane (a device's share of the batch) takes one stretch of that list.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from lmscale.evaluation.encoding import Request


@dataclass(frozen=True)
class Lane:
    tokens: np.ndarray  # per node
    positions: np.ndarray  # per node: its depth
    nodes: np.ndarray  # per prediction, ascending: the node that makes it
    targets: np.ndarray  # per prediction: the token that it is asked about
    owners: np.ndarray  # per scored token of every request: the request's index
    predictions: np.ndarray  # per scored token of every request: the prediction that scores it

    def chunks(self, start: int, stop: int, most_nodes: int, most_targets: int) -> Iterator[slice]:
        """The predictions of nodes `start` to `stop`, in runs of bounded size."""
        first, last = np.searchsorted(self.nodes, (start, stop))
        while first < last:
            nodes = self.nodes[first : min(last, first + most_targets)]
            count = np.searchsorted(np.cumsum(np.diff(nodes, prepend=-1) > 0), most_nodes, "right")
            yield slice(first, first + count)
            first += count


def common_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differences = (first[:length] != second[:length]).nonzero()[0]
    return int(differences[0]) if len(differences) else length


def build_lanes(requests: Sequence[Request], lanes: int, lane_of: np.ndarray | None = None) -> list[Lane]:
    """Lanes of about equal length, unless each request's is given. Each repeats the ancestors of its first node."""
    inputs = [request.tokens[:-1] for request in requests]
    order = np.array(sorted(range(len(inputs)), key=lambda index: inputs[index].tobytes()))
    if lane_of is not None:
        order = order[np.argsort(lane_of[order], kind="stable")]
    shared = np.array([0, *(common_length(inputs[a], inputs[b]) for a, b in itertools.pairwise(order))])
    added = np.array([len(inputs[index]) for index in order]) - shared
    added[0] = 0  # every lane pays for a whole first request
    cuts = np.searchsorted(added.cumsum(), added.sum() * np.arange(1, lanes) / lanes, "right")
    if lane_of is not None:
        cuts = np.searchsorted(lane_of[order], np.arange(1, lanes))
    parts = zip(np.split(order, cuts), np.split(shared, cuts), strict=True)
    return [_lane(requests, *part) for part in parts]


def _lane(requests: Sequence[Request], order: np.ndarray, shared: np.ndarray) -> Lane:
    nothing: np.ndarray = np.zeros(0, np.int32)
    tokens, positions, nodes, targets = [nothing], [nothing], [nothing], [nothing]
    depths = np.arange(max((len(requests[index].tokens) for index in order), default=0), dtype=np.int32)
    path = np.zeros(len(depths), np.int64)  # the latest node at each position
    size = 0
    for index, known in zip(order.tolist(), shared.tolist(), strict=True):
        request = requests[index]
        length, known = len(request.tokens) - 1, known if size else 0
        tokens.append(request.tokens[known:length])
        positions.append(depths[known:length])
        path[known:length] = depths[: length - known] + size
        size += length - known
        nodes.append(path[length - request.scored : length].copy())
        targets.append(request.tokens[-request.scored :])
    pairs = np.concatenate(nodes).astype(np.int64) << 32 | np.concatenate(targets)
    distinct, predictions = np.unique(pairs, return_inverse=True)
    return Lane(
        tokens=np.concatenate(tokens),
        positions=np.concatenate(positions),
        nodes=distinct >> 32,
        targets=distinct & 0xFFFFFFFF,
        owners=np.repeat(order, [requests[index].scored for index in order]),
        predictions=predictions,
    )


@dataclass
class Stretch:
    """The nodes that a batch of prompts adds to the tree. Their pool is the path so far, then these nodes."""

    prompts: list[int] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    ancestors: list[np.ndarray] = field(default_factory=list)  # per beam and position: a place in the pool


def shared_lengths(beams: Sequence[Sequence[np.ndarray]]) -> np.ndarray:
    """Per prompt and beam: how many tokens it has in common with the sequence listed before it."""
    sequences = [np.zeros(0, np.int32), *itertools.chain.from_iterable(beams)]
    lengths = [common_length(first, second) for first, second in itertools.pairwise(sequences)]
    return np.array(lengths).reshape(len(beams), -1)


def stretches(
    beams: Sequence[Sequence[np.ndarray]], shared: np.ndarray, slots: int, most_prompts: int, most_nodes: int
) -> Iterator[Stretch]:
    """Cuts one lane's tree into batches. `beams` holds each prompt's sequences."""
    stretch, path = Stretch(), np.arange(slots)
    for index, (sequences, known_lengths) in enumerate(zip(beams, shared.tolist(), strict=True)):
        added = sum(map(len, sequences)) - sum(known_lengths)
        if len(stretch.prompts) == most_prompts or len(stretch.tokens) + added > most_nodes:
            yield stretch
            stretch, path = Stretch(), np.arange(slots)
        stretch.prompts.append(index)
        for sequence, known in zip(sequences, known_lengths, strict=True):
            path[known : len(sequence)] = slots + len(stretch.tokens) + np.arange(len(sequence) - known)
            stretch.tokens += sequence[known:].tolist()
            stretch.positions += range(known, len(sequence))
            stretch.ancestors.append(path[: len(sequence)].copy())
    yield stretch
