"""Runs a prefix tree through the model, and the output layer over only the nodes that are scored."""

import itertools
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from lmscale.evaluation.network import Network, NonFiniteError, first_choice, padded, replicated
from lmscale.evaluation.prefix_tree import Lane
from lmscale.models.cache import TREE_BLOCK

# The output layer waits for this many nodes, so that it runs full even when few of them are scored.
NODES_PER_GROUP = 8192

Pending = tuple[Sequence[slice], tuple[Array, Array]]  # each lane's predictions, and their results


def score_lanes(network: Network, lanes: Sequence[Lane], requests: int) -> tuple[np.ndarray, np.ndarray]:
    """Each request's log-probability, and whether all of its tokens were the model's first choice."""
    logprobs = [np.zeros(len(lane.nodes)) for lane in lanes]
    greedy = [np.zeros(len(lane.nodes), bool) for lane in lanes]
    with jax.set_mesh(network.mesh):
        # Reading one group behind keeps the devices busy and the work in flight bounded.
        for group, _ in itertools.pairwise(itertools.chain(_start_groups(network, lanes), [[]])):
            for chunks, results in group:
                new_logprobs, new_greedy = map(np.asarray, results)
                for index, chunk in enumerate(chunks):
                    logprobs[index][chunk] = new_logprobs[index, : chunk.stop - chunk.start]
                    greedy[index][chunk] = new_greedy[index, : chunk.stop - chunk.start]

    def per_request(values: list[np.ndarray]) -> np.ndarray:
        per_token = [own[lane.predictions] for own, lane in zip(values, lanes, strict=True)]
        return np.bincount(owners, np.concatenate(per_token), requests)

    owners = np.concatenate([lane.owners for lane in lanes])
    totals = per_request(logprobs)
    if not np.isfinite(totals).all():
        raise NonFiniteError
    return totals, per_request([~own for own in greedy]) == 0


def _start_groups(network: Network, lanes: Sequence[Lane]) -> Iterator[list[Pending]]:
    longest = max(len(lane.tokens) for lane in lanes)
    length = network.row_length(longest)
    size = -(-longest // length) * length
    # Padding is a run of roots.
    tokens = padded([lane.tokens for lane in lanes], size)
    positions = padded([lane.positions for lane in lanes], size)
    wanted = np.zeros(tokens.shape, bool)
    for own, lane in zip(wanted, lanes, strict=True):
        own[lane.nodes] = True
    path = network.empty_path(network.slots_for(int(positions[:, :: min(TREE_BLOCK, length)].max())))
    group = min(32, max(4, NODES_PER_GROUP // length))
    for start in range(0, size, group * length):
        rows = []
        for first in range(start, min(size, start + group * length), length):
            nodes = slice(first, first + length)
            hidden, path, _ = network.run_row(tokens[:, nodes], positions[:, nodes], wanted[:, nodes], path)
            rows.append(hidden)
        hidden = _join(rows + rows[-1:] * (group - len(rows)))
        yield list(_start_predictions(network, lanes, hidden, start, max(length // 2, 1)))


def _start_predictions(
    network: Network, lanes: Sequence[Lane], hidden: Array, start: int, most_nodes: int
) -> Iterator[Pending]:
    most_targets = 4 * most_nodes
    per_lane = (lane.chunks(start, start + hidden.shape[1], most_nodes, most_targets) for lane in lanes)
    for chunks in itertools.zip_longest(*per_lane, fillvalue=slice(0, 0)):
        parts = list(zip(lanes, chunks, strict=True))
        nodes, sources = zip(
            *(np.unique(lane.nodes[chunk] - start, return_inverse=True) for lane, chunk in parts), strict=True
        )
        targets = [lane.targets[chunk] % network.model.padded_vocab for lane, chunk in parts]
        few = max(map(len, nodes)) <= most_nodes // 4 and not network.is_small
        size = most_nodes // 4 if few else most_nodes
        arrays = padded(nodes, size), padded(sources, most_targets), padded(targets, most_targets)
        yield chunks, _predict(network, hidden, *map(network.by_rows, arrays))


@jax.jit
def _join(rows: list[Array]) -> Array:
    return jnp.concatenate(rows, axis=1)


@jax.jit
def _predict(
    network: Network,
    hidden: Float[Array, "lanes length width"],
    nodes: Int[Array, "lanes nodes"],
    sources: Int[Array, "lanes targets"],
    targets: Int[Array, "lanes targets"],
) -> tuple[Array, Array]:
    """`sources` says which of `nodes` each target follows."""
    logits = network.logits(jax.vmap(lambda states, index: states[index])(hidden, nodes))

    def lane(logits: Array, sources: Array, targets: Array) -> tuple[Array, Array]:
        logprobs = logits[sources, targets] - jax.nn.logsumexp(logits, axis=-1)[sources]
        return logprobs, first_choice(logits)[sources] == targets

    return replicated(jax.vmap(lane)(logits, sources, targets))
