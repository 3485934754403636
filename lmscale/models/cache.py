"""Keys and values kept between calls: along a path of a prefix tree for scoring, in slots for decoding."""

import functools
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from lmscale.models.attention import Visibility

# A row of tree nodes is attended this many queries at a time.
TREE_BLOCK = 64

Stored = Float[Array, "rows kv_heads slots dim"]

_product = functools.partial(jnp.einsum, preferred_element_type="float32")


@struct.dataclass
class PathCache:
    """Runs a prefix tree of any size, listed depth first and cut into rows anywhere.

    A node's position is its depth, and positions alone give the tree: a node's ancestor at position p is
    the latest node before it with that position. So all that a row needs from earlier rows is the latest
    key and value at each position, and that is what slot p holds. A node at position `slots` is
    padding: it leaves the path alone.
    """

    keys: Stored
    values: Stored
    row: tuple[Stored, Stored] | None = None  # the keys and values of the row that was run last
    wanted: Bool[Array, "rows length"] | None = None  # the nodes whose output is read; by default all

    def attend(self, query: Array, key: Array, value: Array, visibility: Visibility) -> tuple[Array, Self]:
        assert visibility.positions is not None
        rows, length, kv_heads, dim = key.shape
        slots, block = self.keys.shape[2], min(TREE_BLOCK, length)
        positions = visibility.positions.reshape(rows, -1, block)
        paths = _paths(positions, slots)
        # A block's node descends from the path as far down as the shallowest node up to it.
        reach = jax.lax.cummin(positions, axis=2)[..., None]
        row = key.swapaxes(1, 2), value.swapaxes(1, 2)
        stored = [jnp.concatenate(parts, axis=2) for parts in zip((self.keys, self.values), row, strict=True)]
        grouped = query.reshape(rows, -1, block, kv_heads, query.shape[2] // kv_heads, dim)
        grouped = grouped.transpose(0, 3, 1, 4, 2, 5)

        # Each block's keys: its own nodes, then the path to it.
        depths = jnp.arange(slots)
        own = slots + jnp.arange(length).reshape(-1, block)
        nodes = jnp.concatenate([jnp.broadcast_to(own, positions.shape), paths[:, :-1]], axis=-1)
        in_block, on_path = _ancestors(positions), depths < reach
        if visibility.window:
            in_block &= positions[..., None] - positions[:, :, None] < visibility.window
            on_path &= positions[..., None] - depths < visibility.window
        bias = jnp.where(jnp.concatenate([in_block, on_path], axis=-1), 0, -1e30)
        bias = jnp.tile(bias, (1, 1, grouped.shape[3], 1))
        queries = grouped.reshape(*grouped.shape[:3], -1, dim)

        def down_to(depth: int) -> Array:
            keys, values = (_take(part, nodes[..., : block + depth]) for part in stored)
            # On a CPU this runs as one kernel on all cores. A `where` or a second result would split it.
            scores = _product("rhbqd,rhbkd->rhbqk", queries, keys) + bias[:, None, ..., : block + depth]
            if visibility.relative is not None:
                theirs = jnp.dstack([positions, jnp.tile(depths[:depth], (*positions.shape[:2], 1))])
                terms = visibility.relative.at(
                    (positions[..., None] - theirs[:, :, None]).reshape(rows, length, -1)
                )
                terms = terms.reshape(rows, kv_heads, -1, length // block, block, block + depth)
                scores += terms.swapaxes(2, 3).reshape(scores.shape)
            weights = jnp.exp(scores - scores.max(-1, keepdims=True))
            mixed = _product("rhbqk,rhbkd->rhbqd", weights.astype(values.dtype), values)
            return mixed / weights.sum(-1, keepdims=True)

        # The path is read only about as deep as this row needs.
        choices = [slots * quarters // 4 for quarters in (1, 2, 3, 4)]
        deepest = jnp.where(reach < slots, reach, 0).max()
        mixed = _smallest_that_holds(deepest, choices, down_to).reshape(grouped.shape)
        mixed = mixed.transpose(0, 2, 4, 1, 3, 5).reshape(query.shape).astype(value.dtype)
        return mixed, type(self)(_take(stored[0], paths[:, -1]), _take(stored[1], paths[:, -1]), row)


@struct.dataclass
class DecodingCache:
    """Gives many sequences one more token each. No key is ever copied, for a shared prefix or for a beam.

    A row's prompts lie in one pool, as tree nodes. What a prompt's beams generate lies in slots of its own,
    one per step and beam. `seen` says which of all these each beam descends from.
    """

    pool: tuple[Stored, Stored]
    # Laid out as the two products read them, or XLA would transpose them at every step.
    own: tuple[
        Float[Array, "rows kv_heads prompts dim slots"], Float[Array, "rows kv_heads prompts slots dim"]
    ]
    seen: Int[Array, "rows prompts beams pool+slots"]  # each key's position; -1 if it is hidden
    step: Int[Array, ""]

    def attend(self, query: Array, key: Array, value: Array, visibility: Visibility) -> tuple[Array, Self]:
        assert visibility.positions is not None
        leading, (kv_heads, dim) = self.seen.shape[:3], key.shape[2:]
        key, value = (jnp.moveaxis(new.reshape(*leading, kv_heads, dim), 3, 1) for new in (key, value))
        own = (
            jax.lax.dynamic_update_slice_in_dim(self.own[0], key.swapaxes(3, 4), self.step * leading[2], 4),
            jax.lax.dynamic_update_slice_in_dim(self.own[1], value, self.step * leading[2], 3),
        )
        oldest = visibility.positions.reshape(*leading, 1) - visibility.window + 1 if visibility.window else 0
        allowed = (self.seen >= jnp.maximum(oldest, 0))[:, None, :, :, None]
        in_pool, in_own = jnp.split(allowed, [self.pool[0].shape[2]], axis=-1)
        grouped = jnp.moveaxis(query.reshape(*leading, kv_heads, -1, dim), 3, 1)
        of_pool = _product("rhpbgd,rhkd->rhpbgk", grouped, self.pool[0])
        of_own = _product("rhpbgd,rhpdk->rhpbgk", grouped, own[0])
        if visibility.relative is not None:
            terms = visibility.relative.at(
                visibility.positions[..., None] - self.seen.reshape(*query.shape[:2], -1)
            )
            terms = jnp.moveaxis(terms.reshape(leading[0], kv_heads, -1, *self.seen.shape[1:]), 2, 4)
            of_pool, of_own = (
                of_pool + terms[..., : of_pool.shape[-1]],
                of_own + terms[..., of_pool.shape[-1] :],
            )
        partial = _Partial.of(of_pool, in_pool, "rhpbgk,rhkd->rhpbgd", self.pool[1])
        mixed = partial.merge(_Partial.of(of_own, in_own, "rhpbgk,rhpkd->rhpbgd", own[1])).result()
        mixed = jnp.moveaxis(mixed, 1, 3).reshape(query.shape).astype(value.dtype)
        return mixed, type(self)(self.pool, own, self.seen, self.step)


def only_at(wanted: Bool[Array, "rows length"], per_token: Callable[[Array], Array], x: Array) -> Array:
    """`per_token(x)` where it is wanted, and rubbish elsewhere."""
    order = jnp.argsort(~wanted, axis=1)
    ranks = jnp.cumsum(wanted, axis=1) - 1
    take = jax.vmap(functools.partial(jnp.take, axis=0, mode="clip"))

    def on_first(count: int) -> Array:
        return take(per_token(take(x, order[:, :count])), ranks)

    counts = [-(-x.shape[1] // parts) for parts in (8, 2, 1)]
    return _smallest_that_holds(wanted.sum(1).max(), counts, on_first)


def _smallest_that_holds(needed: Array, sizes: list[int], run: Callable[[int], Array]) -> Array:
    """Shapes are static, so one program holds a branch for each size."""
    branches = [functools.partial(run, size) for size in sizes]
    return jax.lax.switch((needed > jnp.array(sizes)).sum(), branches)


class _Partial(NamedTuple):
    """Attention over some of the keys, before it is divided by the softmax's total."""

    peak: Array
    total: Array
    mixed: Array

    @classmethod
    def of(cls, scores: Array, allowed: Array, mixing: str, values: Array) -> "_Partial":
        # Finite, so that a part in which a query sees nothing gets no weight when merged, and is not NaN.
        scores = jnp.where(allowed, scores, -1e30)
        peak = scores.max(-1, keepdims=True)
        weights = jnp.exp(scores - peak)
        mixed = _product(mixing, weights.astype(values.dtype), values)
        return cls(peak, weights.sum(-1, keepdims=True), mixed)

    def merge(self, other: "_Partial") -> "_Partial":
        peak = jnp.maximum(self.peak, other.peak)
        own, others = jnp.exp(self.peak - peak), jnp.exp(other.peak - peak)
        return _Partial(
            peak, own * self.total + others * other.total, own * self.mixed + others * other.mixed
        )

    def result(self) -> Array:
        return self.mixed / self.total


def _take(stored: Stored, slots: Int[Array, "rows ..."]) -> Float[Array, "rows kv_heads ... dim"]:
    # With one index per head, XLA writes the result in place instead of transposing it afterwards.
    per_head = jnp.broadcast_to(slots[:, None], (*stored.shape[:2], *slots.shape[1:]))
    return jax.vmap(jax.vmap(lambda head, index: jnp.take(head, index, axis=0, mode="clip")))(
        stored, per_head
    )


def _paths(positions: Int[Array, "rows blocks block"], slots: int) -> Int[Array, "rows blocks+1 slots"]:
    """Before each block and after the last: the latest node at each position, counting the slots first."""
    rows, blocks, block = positions.shape
    nodes = slots + jnp.arange(blocks * block).reshape(blocks, block, 1)
    latest = jnp.where(positions[..., None] == jnp.arange(slots), nodes, 0).max(axis=2)
    stored = jnp.broadcast_to(jnp.arange(slots), (rows, 1, slots))
    return jax.lax.cummax(jnp.concatenate([stored, latest], axis=1), axis=1)


def _ancestors(positions: Int[Array, "... block"]) -> Bool[Array, "... block block"]:
    """Within a block, a key is visible from itself until the next node that is no deeper than it."""
    block = positions.shape[-1]
    query, key = jnp.arange(block)[:, None], jnp.arange(block)
    closes = (query > key) & (positions[..., None] <= positions[..., None, :])
    return (key <= query) & (query < jnp.where(closes, query, block).min(axis=-2, keepdims=True))
