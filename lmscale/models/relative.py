"""Relative positions: what a key's distance, and the text of a pair that it lies in, add to its score.

A score is (q + u)·k + (q + v)·R(i − j) + (q + b)·s, as in Transformer-XL and XLNet. R projects sinusoids, and s is
one of two vectors: for a key in the query's own text, or in another.
"""

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from lmscale.models.layers import Projection, sinusoids, weight
from lmscale.models.product import product, transposed_copy
from lmscale.models.settings import ModelSettings


@struct.dataclass
class Distances:
    """How far apart a row's queries and keys lie, for all layers.

    The keys are the memory and then the tokens. The queries are the tokens and then one for each of `targets`.
    """

    sinusoids: Float[Array, "distances width"]  # from the farthest key behind a query to the farthest ahead
    farthest: int = struct.field(pytree_node=False)
    length: int = struct.field(pytree_node=False)
    remembered: int = struct.field(pytree_node=False)
    targets: Int[Array, "batch targets"] | None = None  # places in the row
    other_text: Bool[Array, "batch queries keys"] | None = None

    @classmethod
    def along_row(
        cls, model: ModelSettings, length: int, remembered: int, types: Array | None, targets: Array | None
    ) -> "Distances":
        farthest, nearest = remembered + length - 1, 0 if model.causal else 1 - length
        other_text = None
        if types is not None and model.segment_types:
            asking = [types] if targets is None else [types, jnp.take_along_axis(types, targets, axis=1)]
            other_text = jnp.hstack(asking)[..., None] != jnp.pad(types, ((0, 0), (remembered, 0)))[:, None]
        table = sinusoids(jnp.arange(farthest, nearest - 1, -1), model.width)
        return cls(table, farthest, length, remembered, targets, other_text)


@struct.dataclass
class RelativeScores:
    """One layer's terms, kept as factors until it is known which queries and keys meet."""

    distances: Distances
    query: Float[Array, "batch heads queries dim"]
    table: Float[Array, "heads dim distances"]
    other_text: Float[Array, "batch heads queries 1"] | None = None  # what a key there gains

    def between(self, queries: slice, keys: slice) -> Float[Array, "batch heads queries keys"]:
        length = self.distances.length
        of_tokens = slice(queries.start, min(queries.stop, length))
        of_targets = slice(max(queries.start, length), queries.stop)
        parts = ((self._of_tokens, of_tokens), (self._of_targets, of_targets))
        scores = jnp.concatenate([of(own, keys) for of, own in parts if own.start < own.stop], axis=2)
        if self.other_text is None or self.distances.other_text is None:
            return scores
        return scores + self.other_text[:, :, queries] * self.distances.other_text[:, None, queries, keys]

    def at(self, distances: Int[Array, "batch queries keys"]) -> Float[Array, "batch heads queries keys"]:
        """For keys that lie anywhere behind their queries."""
        scores = self._by_distance(slice(None), self.table)
        columns = jnp.clip(self.distances.farthest - distances, 0, scores.shape[-1] - 1)
        return jnp.take_along_axis(scores, columns[:, None], axis=-1)

    def _of_tokens(self, queries: slice, keys: slice) -> Array:
        count, span = queries.stop - queries.start, keys.stop - keys.start
        first, columns = self.distances.length - queries.stop + keys.start, count + span
        table = self.table[..., first : first + columns]
        scores = self._by_distance(queries, jnp.pad(table, ((0, 0), (0, 0), (0, columns - table.shape[-1]))))
        # Each query's keys start one column before the last one's, so rows that are one shorter line them up.
        flat = scores.reshape(*scores.shape[:2], -1)[..., count - 1 : -1]
        return flat.reshape(*scores.shape[:3], columns - 1)[..., :span]

    def _of_targets(self, queries: slice, keys: slice) -> Array:
        length, targets = self.distances.length, self.distances.targets
        assert targets is not None

        def line_up(scores: Float[Array, "heads distances"], place: Array) -> Array:
            return jax.lax.dynamic_slice_in_dim(
                scores, length - 1 - place + keys.start, keys.stop - keys.start, 1
            )

        places = targets[:, queries.start - length : queries.stop - length]
        return jax.vmap(jax.vmap(line_up, (1, 0), 1))(self._by_distance(queries, self.table), places)

    def _by_distance(self, queries: slice, table: Array) -> Array:
        return product(
            self.query[:, :, queries], jnp.broadcast_to(table, (len(self.query), *table.shape)), "float32"
        )


class Relative(nn.Module):
    model: ModelSettings

    @nn.compact
    def __call__(
        self, query: Float[Array, "batch queries heads dim"], distances: Distances
    ) -> tuple[Array, RelativeScores]:
        """Takes scaled queries. Returns those that meet the keys' content, and the other terms."""
        model = self.model

        def vectors(name: str, *count: int) -> Array:
            shape, axes = (*count, *query.shape[2:]), (*[None] * len(count), "heads", None)
            return weight(self, name, shape, axes, 0.02).astype(query.dtype)

        def biased(name: str) -> Array:
            return query + model.attention_scale * vectors(f"{name}_bias")

        project = Projection(model, model.width, ("embed", "heads"), name="position")
        table = transposed_copy(project(distances.sinusoids.astype(query.dtype)), 0, 1)
        other_text = None
        if model.segment_types:
            same, other = vectors("segments", 2)
            # The softmax minds only the difference.
            other_text = (biased("segment") * (other - same)).sum(-1, jnp.float32).swapaxes(1, 2)[..., None]
        return biased("content"), RelativeScores(
            distances,
            transposed_copy(biased("position"), 1, 2),
            table.reshape(*query.shape[2:], -1),
            other_text,
        )
