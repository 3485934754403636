"""A decoder's cache, with the keys and values of what its encoder read."""

from typing import Any, Self

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float

from lmscale.models.attention import Visibility
from lmscale.models.cache import Stored


@struct.dataclass
class SourceCache:
    """A `CacheWithSource`. A row's sources lie end to end, and however many tokens read one, it is never copied."""

    own: Any  # the cache of the decoder's attention to itself
    keys: Stored
    values: Stored
    bias: Float[Array, "rows queries slots"]  # zero where a query may see a key, and far below it elsewhere

    @property
    def wanted(self) -> Array | None:
        return getattr(self.own, "wanted", None)

    def attend(self, query: Array, key: Array, value: Array, visibility: Visibility) -> tuple[Array, Self]:
        mixed, own = self.own.attend(query, key, value, visibility)
        return mixed, type(self)(own, self.keys, self.values, self.bias)

    def attend_to_source(self, query: Float[Array, "rows queries heads dim"]) -> Array:
        rows, _, heads, dim = query.shape
        kv_heads = self.keys.shape[1]
        grouped = query.swapaxes(1, 2).reshape(rows, kv_heads, -1, dim)
        scores = jnp.einsum("rhqd,rhkd->rhqk", grouped, self.keys, preferred_element_type="float32")
        scores += jnp.tile(self.bias, (1, heads // kv_heads, 1))[:, None]
        weights = jnp.exp(scores - scores.max(-1, keepdims=True))
        mixed = jnp.einsum(
            "rhqk,rhkd->rhqd", weights.astype(query.dtype), self.values, preferred_element_type="float32"
        )
        mixed /= weights.sum(-1, keepdims=True)
        return mixed.reshape(rows, heads, -1, dim).swapaxes(1, 2).astype(query.dtype)
