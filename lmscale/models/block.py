"""The one transformer block."""

from typing import Protocol, Self

import jax
from flax import linen as nn
from flax import struct
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

from lmscale.models.attention import Visibility, attend
from lmscale.models.layers import ACTIVATIONS, Norm, Projection, dropout, project_together, rotate
from lmscale.models.settings import Execution, ModelSettings
from lmscale.parallel.sharding import constrain


class Cache(Protocol):
    """One layer's keys and values from earlier calls, as a pytree."""

    def attend(self, query: Array, key: Array, value: Array, visibility: Visibility) -> tuple[Array, Self]:
        """Attends to what is stored and to the new keys; returns the result and the cache to keep."""


@struct.dataclass
class Surroundings:
    """What every layer is told besides its input."""

    visibility: Visibility
    rotation: tuple[Array, Array] | None = None


class Attention(nn.Module):
    model: ModelSettings
    execution: Execution

    @nn.compact
    def __call__(
        self,
        x: Float[Array, "batch length width"],
        around: Surroundings,
        cache: Cache | None,
        dropout_key: Array | None,
    ) -> tuple[Array, Cache | None]:
        model = self.model

        counts = {"query": model.num_heads, "key": model.num_kv_heads, "value": model.num_kv_heads}
        projections = [
            Projection(model, n * model.head_dim, ("embed", "heads"), name=name) for name, n in counts.items()
        ]
        # One wide product fills a GPU better. On a CPU it is slower, and it would cut across tensor shards.
        together = (
            self.execution.platform == "gpu" and jax.sharding.get_abstract_mesh().shape.get("tensor", 1) == 1
        )
        projected = (
            project_together(x, projections) if together else [projection(x) for projection in projections]
        )
        query, key, value = (
            constrain(y.reshape(*x.shape[:2], -1, model.head_dim), "batch", None, "heads", None)
            for y in projected
        )
        if model.qk_norm:
            query = Norm("rms", model.norm_epsilon, name="query_norm")(query)
            key = Norm("rms", model.norm_epsilon, name="key_norm")(key)
        if around.rotation:
            query, key = (rotate(part, *around.rotation, model.rotary_dim) for part in (query, key))
        query *= model.attention_scale
        if cache is None:
            mixed = attend(
                query, key, value, around.visibility, self.execution, model.attention_dropout, dropout_key
            )
        else:
            mixed, cache = cache.attend(query, key, value, around.visibility)
        mixed = checkpoint_name(mixed, "attention")
        return Projection(model, model.width, ("heads", "embed"), name="out")(mixed.reshape(x.shape)), cache


class FeedForward(nn.Module):
    model: ModelSettings

    @nn.compact
    def __call__(self, x: Float[Array, "batch length width"]) -> Array:
        model = self.model

        def widen(name: str) -> Array:
            return constrain(
                Projection(model, model.mlp_dim, ("embed", "mlp"), name=name)(x), "batch", None, "mlp"
            )

        # Redoing the activation in the backward pass is cheaper than storing and reading its intermediates.
        activate = jax.checkpoint(ACTIVATIONS[model.activation])
        hidden = activate(widen("gate")) * widen("up") if model.gated else activate(widen("up"))
        return Projection(model, model.width, ("mlp", "embed"), name="down")(hidden)


class Block(nn.Module):
    model: ModelSettings
    execution: Execution

    @nn.compact
    def __call__(
        self,
        x: Float[Array, "batch length width"],
        around: Surroundings,
        cache: Cache | None = None,
        dropout_key: Array | None = None,
    ) -> tuple[Array, Cache | None]:
        model = self.model
        keys = [None] * 3 if dropout_key is None else jax.random.split(dropout_key, 3)
        attention_norm = Norm(model.norm, model.norm_epsilon, name="attention_norm")
        mlp_norm = Norm(model.norm, model.norm_epsilon, name="mlp_norm")
        attention = Attention(model, self.execution, name="attention")
        mlp = FeedForward(model, name="mlp")

        def add(stream: Array, branch: Array, key: Array | None) -> Array:
            return constrain(stream + dropout(branch, model.dropout, key), "batch", None, None)

        attended, cache = attention(x if model.post_norm else attention_norm(x), around, cache, keys[0])
        y = add(x, attended, keys[1])
        if model.post_norm:
            y = attention_norm(y)
            return mlp_norm(add(y, mlp(y), keys[2])), cache
        return add(y, mlp(mlp_norm(x if model.parallel_block else y)), keys[2]), cache
