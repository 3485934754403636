"""SpanBERT's second head: each token of a span, from the states just outside it and its own offset."""

import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Float, Int

from lmscale.models.heads import Masked
from lmscale.models.layers import ACTIVATIONS, Dense, Norm, weight
from lmscale.models.settings import ModelSettings

OFFSETS = 64  # later tokens of a span share the last embedding
OFFSET_WIDTH = 200


class SpanBoundary(nn.Module):
    model: ModelSettings

    @nn.compact
    def __call__(
        self, left: Float[Array, "... width"], right: Float[Array, "... width"], offsets: Int[Array, "..."]
    ) -> tuple[Array, Array]:
        """States for the output layer, and its bias."""
        model = self.model
        table = weight(self, "offset_embedding", (OFFSETS, OFFSET_WIDTH), (None, None), 0.02)
        x = jnp.concatenate([left, right, table[jnp.minimum(offsets, OFFSETS - 1)].astype(left.dtype)], -1)
        x = ACTIVATIONS[model.activation](Dense(model.width, name="dense")(x))
        return Masked(model, name="masked")(Norm(model.norm, model.norm_epsilon, name="norm")(x))
