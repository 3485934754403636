"""Requests as a prefix tree, so that each token that they share is computed once. NumPy only.

The tree is listed depth first. Each lane (a device's share of the batch) takes one stretch of that list.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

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


def build_lanes(requests: Sequence[Request], lanes: int) -> list[Lane]:
    """Lanes of about equal length. Each repeats the ancestors of its first node."""
    inputs = [request.tokens[:-1] for request in requests]
    order = np.array(sorted(range(len(inputs)), key=lambda index: inputs[index].tobytes()))
    shared = np.array([0, *(common_length(inputs[a], inputs[b]) for a, b in itertools.pairwise(order))])
    added = np.array([len(inputs[index]) for index in order]) - shared
    added[0] = 0  # every lane pays for a whole first request
    cuts = np.searchsorted(added.cumsum(), added.sum() * np.arange(1, lanes) / lanes, "right")
    parts = zip(np.split(order, cuts), np.split(shared, cuts), strict=True)
    return [_lane(requests, *part) for part in parts]


def _lane(requests: Sequence[Request], order: np.ndarray, shared: np.ndarray) -> Lane:
    nothing = np.zeros(0, np.int32)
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
