"""Keys and values kept between calls: along a path of a prefix tree for scoring, in slots for decoding."""

from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from lmscale.models.attention import Visibility

# A row of tree nodes is attended this many queries at a time.
TREE_BLOCK = 64

Stored = Float[Array, "rows kv_heads slots dim"]


@struct.dataclass
class PathCache:
    """Runs a prefix tree of any size, listed depth first and cut into rows anywhere.

    A node's position is its depth, and positions alone give the tree: a node's ancestor at position p is
    the latest node before it with that position. So all that a row needs from earlier rows is the latest
    key and value at each position, and that is what slot p holds.
    """

    keys: Stored
    values: Stored
    row: tuple[Stored, Stored] | None = None  # the keys and values of the row that was run last

    def attend(self, query: Array, key: Array, value: Array, visibility: Visibility) -> tuple[Array, Self]:
        assert visibility.positions is not None
        rows, length = query.shape[:2]
        slots, block = self.keys.shape[2], min(TREE_BLOCK, length)
        positions = visibility.positions.reshape(rows, -1, block)
        paths = _paths(positions, slots)
        own = jnp.broadcast_to(slots + jnp.arange(length).reshape(-1, block), positions.shape)
        seen = jnp.concatenate([paths[:, :-1], own], axis=-1)

        row = key.swapaxes(1, 2), value.swapaxes(1, 2)
        keys = jnp.concatenate([self.keys, row[0]], axis=2)
        values = jnp.concatenate([self.values, row[1]], axis=2)
        take = jax.vmap(lambda stored, index: jnp.take(stored, index, axis=1, mode="clip"))
        query = query.reshape(rows, -1, block, key.shape[2], query.shape[2] // key.shape[2], key.shape[3])
        scores = jnp.einsum("rbqhgd,rhbkd->rhbgqk", query, take(keys, seen), preferred_element_type="float32")
        allowed = _ancestors(positions, slots, visibility.window)[:, None, :, None]
        (weights,), total = _exponentiate([jnp.where(allowed, scores, -1e30)], value.dtype)
        mixed = jnp.einsum("rhbgqk,rhbkd->rhbgqd", weights, take(values, seen)) / total
        mixed = mixed.transpose(0, 2, 4, 1, 3, 5).reshape(rows, length, -1, key.shape[3])
        kept = type(self)(take(keys, paths[:, -1]), take(values, paths[:, -1]), row)
        return mixed.astype(value.dtype), kept


@struct.dataclass
class DecodingCache:
    """Gives many sequences one more token each. No key is ever copied, for a shared prefix or for a beam.

    A row's prompts lie in one pool, as tree nodes. What a prompt's beams generate lies in slots of its own,
    one per step and beam. `seen` says which of all these each beam descends from.
    """

    pool: tuple[Stored, Stored]
    own: tuple[Float[Array, "rows prompts kv_heads slots dim"], ...]
    seen: Int[Array, "rows prompts beams pool+slots"]  # each key's position; -1 if it is hidden
    step: Int[Array, ""]

    def attend(self, query: Array, key: Array, value: Array, visibility: Visibility) -> tuple[Array, Self]:
        assert visibility.positions is not None
        leading, (kv_heads, dim) = self.seen.shape[:3], key.shape[2:]
        own = tuple(
            jax.lax.dynamic_update_slice_in_dim(
                stored, new.reshape(*leading, kv_heads, dim).swapaxes(2, 3), self.step * leading[2], axis=3
            )
            for stored, new in zip(self.own, (key, value), strict=True)
        )
        oldest = visibility.positions.reshape(*leading, 1) - visibility.window + 1 if visibility.window else 0
        allowed = (self.seen >= jnp.maximum(oldest, 0))[:, None, :, :, None]
        grouped = query.reshape(*leading, kv_heads, -1, dim)
        scores = (
            jnp.einsum("rpbhgd,rhkd->rhpbgk", grouped, self.pool[0], preferred_element_type="float32"),
            jnp.einsum("rpbhgd,rphkd->rhpbgk", grouped, own[0], preferred_element_type="float32"),
        )
        masks = jnp.split(allowed, [self.pool[0].shape[2]], axis=-1)
        weights, total = _exponentiate(
            [jnp.where(mask, part, -1e30) for mask, part in zip(masks, scores, strict=True)], value.dtype
        )
        mixed = jnp.einsum("rhpbgk,rhkd->rhpbgd", weights[0], self.pool[1], preferred_element_type="float32")
        mixed += jnp.einsum("rhpbgk,rphkd->rhpbgd", weights[1], own[1], preferred_element_type="float32")
        mixed = jnp.moveaxis(mixed / total, 1, 3).reshape(query.shape).astype(value.dtype)
        return mixed, type(self)(self.pool, own, self.seen, self.step)


def _paths(positions: Int[Array, "rows blocks block"], slots: int) -> Int[Array, "rows blocks+1 slots"]:
    """Before each block and after the last: the latest node at each position, counting the slots first."""
    rows, blocks, block = positions.shape
    nodes = slots + jnp.arange(blocks * block).reshape(blocks, block, 1)
    latest = jnp.where(positions[..., None] == jnp.arange(slots), nodes, 0).max(axis=2)
    stored = jnp.broadcast_to(jnp.arange(slots), (rows, 1, slots))
    return jax.lax.cummax(jnp.concatenate([stored, latest], axis=1), axis=1)


def _ancestors(
    positions: Int[Array, "... block"], slots: int, window: int | None
) -> Bool[Array, "... block slots+block"]:
    """A key is visible from itself until the next node that is no deeper than it."""
    block = positions.shape[-1]
    path = jnp.broadcast_to(jnp.arange(slots), (*positions.shape[:-1], slots))
    distance = positions[..., None] - jnp.concatenate([path, positions], axis=-1)[..., None, :]
    query, key = jnp.arange(block)[:, None], jnp.arange(-slots, block)
    hidden_from = jnp.where((query > key) & (distance <= 0), query, block).min(axis=-2, keepdims=True)
    allowed = (key <= query) & (query < hidden_from)
    return allowed & (distance < window) if window else allowed


def _exponentiate(scores: Sequence[Array], dtype: jnp.dtype) -> tuple[list[Array], Array]:
    """One softmax over several sets of keys. Dividing by the total is left until there are fewer numbers."""
    peak = jnp.stack([part.max(-1, keepdims=True) for part in scores]).max(0)
    weights = [jnp.exp(part - peak) for part in scores]
    total = jnp.stack([part.sum(-1, keepdims=True) for part in weights]).sum(0)
    return [part.astype(dtype) for part in weights], total
