"""Generation: prompts run as a prefix tree, then one jitted loop extends a batch of them.

A few long answers would keep a whole batch running. So the loop pauses once most of its prompts are done,
and the rest are batched again, with what they have written as part of their prompt.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from lmscale.evaluation.network import Network, NonFiniteError, Pair, padded, power_of_two, replicated
from lmscale.evaluation.prefix_tree import Stretch, shared_lengths, stretches
from lmscale.evaluation.search import Rules, Search, Strategy
from lmscale.models.cache import DecodingCache
from lmscale.parallel import hosts
from lmscale.parallel.sharding import constrain

MOST_SEQUENCES = 256  # per lane
# For each sequence of its widest batch, a lane may hold the keys of this many tokens, in this many bytes.
POOL_TOKENS, POOL_BYTES = 128, 2**23
FIRST_STEPS_AFTER_A_SOURCE = 64


class Plan(NamedTuple):
    """The shape of one lane's batches."""

    prompts: int
    slots: int  # for the path to the batch's first node
    row_length: int
    nodes: int  # whole rows
    steps: int
    pauses: bool


def decode(
    network: Network,
    prompts: Sequence[np.ndarray],
    search: Search,
    strategy: Strategy,
    rules: Rules,
    lane_of: np.ndarray | None = None,
) -> list[list[int]]:
    """Finishes `search` in place and gives each answer. Prompts with a common start must be neighbours.

    They are spread evenly over the lanes, unless `lane_of` gives each its own.
    """
    with jax.set_mesh(network.mesh):
        strategy, rules = jax.tree.map(network.everywhere, (strategy, rules))
        while len(waiting := np.flatnonzero(~search.done)):
            if lane_of is None:
                lanes = np.array_split(waiting, network.lanes)
            else:
                lanes = [waiting[lane_of[waiting] == lane] for lane in range(network.lanes)]
            _advance_all(network, prompts, lanes, search, strategy, rules)
    return [answer[answer >= 0].tolist() for answer in search.answer]


def _advance_all(
    network: Network,
    prompts: Sequence[np.ndarray],
    lanes: Sequence[np.ndarray],
    search: Search,
    strategy: Strategy,
    rules: Rules,
) -> None:
    def sequences(index: int) -> list[np.ndarray]:
        written = search.tokens[index, :, : search.length[index]] + network.tag_of(prompts[index][0])
        return [np.concatenate([prompts[index], beam]) for beam in written]

    beams = search.tokens.shape[1]
    # The loop itself feeds each sequence's last token.
    fed = [
        [[sequence[:-1] for sequence in sequences(index)] for index in lane] for lane in lanes if len(lane)
    ]
    shared = [shared_lengths(lane) for lane in fed]
    lengths = [np.array([len(prompt[0]) for prompt in lane]) for lane in fed]
    added = [beams * length - known.sum(1) for length, known in zip(lengths, shared, strict=True)]
    plan = _plan(network, added, int(max(map(max, lengths))), beams, search.tokens.shape[2])

    path = network.empty_path(plan.slots)
    busy = (stretches(*lane, plan.slots, plan.prompts, plan.nodes) for lane in zip(fed, shared, strict=True))
    per_lane = [next(busy) if len(lane) else () for lane in lanes]
    for batch in itertools.zip_longest(*per_lane, fillvalue=Stretch()):
        members = [lane[stretch.prompts] for lane, stretch in zip(lanes, batch, strict=True)]
        indices = padded(members, plan.prompts, fill=-1).ravel()
        real = indices >= 0
        part = Search(*(field[indices] for field in search))._replace(done=~real)
        last = np.zeros((len(indices), beams), np.int32)
        last[real] = [[sequence[-1] for sequence in sequences(index)] for index in indices[real]]
        pool, path = _run_prompts(network, batch, path, plan)
        hosts.doing("generating")
        inputs = jax.tree.map(network.by_rows, (_seen(batch, plan, beams), last, part))
        pause_at = network.everywhere(int(real.sum()) // 4 if plan.pauses else 0)
        part, finite = jax.device_get(_loop(network, pool, *inputs, strategy, rules, pause_at, plan.steps))
        if not finite:
            raise NonFiniteError
        for field, values in zip(search, part, strict=True):
            field[indices[real]] = values[real]


def capacity(network: Network, beams: int) -> tuple[int, int]:
    """The prompts of a lane's widest batch, and the tokens whose keys it may hold."""
    model = network.model
    token_bytes = 2 * model.layers * model.num_kv_heads * model.head_dim
    token_bytes *= jnp.dtype(network.execution.precision).itemsize / network.mesh.shape.get("tensor", 1)
    sequences = min(MOST_SEQUENCES, max(1, network.batch_tokens // 8))
    return max(1, sequences // beams), int(sequences * min(POOL_TOKENS, POOL_BYTES / token_bytes))


def _plan(network: Network, added: Sequence[np.ndarray], longest: int, beams: int, width: int) -> Plan:
    """`added` is how many nodes each prompt of each lane adds to the tree; `width` bounds the steps."""
    model, (most, room) = network.model, capacity(network, beams)
    fewest = max(1, most // 8)
    waiting = max(map(len, added))
    if network.is_small:
        prompts, nodes, steps = max(1, most // 2), max(room // 8, model.context), width
    else:
        typical = max(1, int(np.concatenate([lane[1:] if len(lane) > 1 else lane for lane in added]).mean()))
        prompts = most if waiting > 2 * fewest else fewest
        while prompts > fewest and prompts * typical > room:
            prompts //= 2
        nodes = min(room, min(prompts, waiting) * typical)
        # A wide batch is given about as many slots for answers as its prompts take.
        steps = min(
            width, power_of_two(max(16, (nodes if prompts > fewest else room // 2) // (prompts * beams)))
        )
    nodes = max(nodes, *(int(lane.max()) for lane in added))
    length = network.row_length(nodes)
    rows = power_of_two(-(-nodes // length))
    # A pause pays only if what is left can join other prompts or move to a narrower batch.
    pauses = waiting > prompts if network.is_small else prompts > fewest
    if network.sources is not None:
        # An output is all that the decoder has, and those of one load end at about the same time.
        steps, pauses = max(steps, min(width, FIRST_STEPS_AFTER_A_SOURCE)), False
    return Plan(prompts, network.slots_for(longest), length, rows * length, steps, pauses)


def _run_prompts(
    network: Network, batch: Sequence[Stretch], path: list[Pair], plan: Plan
) -> tuple[list[list[Pair]], list[Pair]]:
    """The parts of the batch's pool, and the path that the next batch starts from."""
    tokens = padded([stretch.tokens for stretch in batch], plan.nodes)
    # Padding lies deeper than the path reaches, so it leaves the path alone.
    positions = padded([stretch.positions for stretch in batch], plan.nodes, fill=plan.slots)
    pool, wanted = [path], np.zeros((len(batch), plan.row_length), bool)
    for start in range(0, max(1, *(len(stretch.tokens) for stretch in batch)), plan.row_length):
        nodes = slice(start, start + plan.row_length)
        _, path, stored = network.run_row(tokens[:, nodes], positions[:, nodes], wanted, path)
        pool.append(stored)
    return pool + pool[-1:] * (1 + plan.nodes // plan.row_length - len(pool)), path


def _seen(batch: Sequence[Stretch], plan: Plan, beams: int) -> np.ndarray:
    """Per beam: the position of each key that it descends from, and -1 for the other keys."""
    seen = np.full(
        (len(batch), plan.prompts * beams, plan.slots + plan.nodes + plan.steps * beams), -1, np.int32
    )
    for lane, stretch in zip(seen, batch, strict=True):
        for beam, ancestors in zip(lane, stretch.ancestors, strict=False):
            beam[ancestors] = np.arange(len(ancestors))
    return seen.reshape(len(batch) * plan.prompts, beams, -1)


class _Carry(NamedTuple):
    step: Array
    search: Search
    last: Array
    seen: Array
    own: list[Pair]
    finite: Array


@functools.partial(jax.jit, static_argnames="steps")
def _loop(
    network: Network,
    pool_parts: list[list[Pair]],
    seen: Int[Array, "prompts beams keys"],
    last: Int[Array, "prompts beams"],
    search: Search,
    strategy: Strategy,
    rules: Rules,
    pause_at: Array,
    steps: int,
) -> tuple[Search, Array]:
    """Runs until at most `pause_at` prompts are unfinished. Also says whether all logits were numbers."""
    pool = jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=2), *pool_parts)
    lanes, kv_heads, pool_size, dim = pool[0][0].shape
    prompts, beams = last.shape
    first_positions = seen.max(-1) + 1

    def by_lane(array: Array) -> Array:
        return array.reshape(lanes, prompts // lanes, *array.shape[1:])

    def step(carry: _Carry) -> _Carry:
        positions, before = first_positions + carry.step, carry.search
        slots = pool_size + carry.step * beams + jnp.arange(beams)
        seen = jnp.where(jnp.arange(carry.seen.shape[-1]) == slots[:, None], positions[..., None], carry.seen)
        caches = [
            DecodingCache(*layer, by_lane(seen), carry.step) for layer in zip(pool, carry.own, strict=True)
        ]
        hidden, caches = network(carry.last.reshape(lanes, -1), positions.reshape(lanes, -1), caches)
        logits = network.logits(hidden).reshape(prompts, beams, -1)
        logits = jnp.where(jnp.arange(logits.shape[-1]) < rules.writable, logits, -jnp.inf)
        after, parents = strategy.advance(before, logits, rules)

        def unless_done(old: Array, new: Array) -> Array:
            return jnp.where(before.done.reshape(-1, *[1] * (old.ndim - 1)), old, new)

        chosen = jnp.take_along_axis(after.tokens, before.length[:, None, None], axis=2, mode="clip")[..., 0]
        return _Carry(
            carry.step + 1,
            jax.tree.map(unless_done, before, after),
            chosen + network.tag_of(last),
            jnp.take_along_axis(seen, parents[..., None], axis=1) if beams > 1 else seen,
            [cache.own for cache in caches],
            carry.finite & (jnp.isfinite(logits.max((1, 2))) | before.done).all(),
        )

    def unfinished(carry: _Carry) -> Any:
        return (carry.step < steps) & ((~carry.search.done).sum() > pause_at) & carry.finite

    values = jnp.zeros((lanes, kv_heads, prompts // lanes, steps * beams, dim), pool[0][0].dtype)
    values = constrain(values, "batch", "heads", None, None, None)
    own = [(values.swapaxes(3, 4), values)] * len(pool)
    start = _Carry(jnp.int32(0), search, last, seen, own, jnp.bool_(True))
    end = jax.lax.while_loop(unfinished, step, start)
    return replicated((end.search, end.finite))
