"""The one transformer block."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Protocol, Self, runtime_checkable

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import struct
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

from lmscale.models.attention import Visibility, attend
from lmscale.models.cache import only_at
from lmscale.models.layers import ACTIVATIONS, Dense, Norm, Projection, dropout, project_together, rotate
from lmscale.models.relative import Distances, Relative
from lmscale.models.settings import Execution, ModelSettings
from lmscale.parallel.sharding import constrain


class Cache(Protocol):
    """One layer's keys and values from earlier calls, as a pytree."""

    def attend(self, query: Array, key: Array, value: Array, visibility: Visibility) -> tuple[Array, Self]:
        """Attends to what is stored and to the new keys; returns the result and the cache to keep."""


@runtime_checkable
class CacheWithSource(Cache, Protocol):
    """A decoder's cache that also holds the keys and values of what its encoder read."""

    def attend_to_source(self, query: Array) -> Array: ...


@struct.dataclass
class Source:
    """An encoder's output, and which part of it each of the decoder's tokens may see."""

    states: Float[Array, "batch source_length width"]
    visibility: Visibility


@struct.dataclass
class Surroundings:
    """What every layer is told besides its input."""

    visibility: Visibility
    rotation: tuple[Array, Array] | None = None
    source: Source | None = None
    distances: Distances | None = None
    only_asking: int = struct.field(pytree_node=False, default=0)  # states at the row's end that give no keys


class Attention(nn.Module):
    model: ModelSettings
    execution: Execution

    def setup(self) -> None:
        model, kv_width = self.model, self.model.num_kv_heads * self.model.head_dim
        self.query, self.key, self.value = (
            Projection(model, features, ("embed", "heads")) for features in (model.width, kv_width, kv_width)
        )
        self.out = Projection(model, model.width, ("heads", "embed"))
        if model.qk_norm:
            self.query_norm, self.key_norm = Norm("rms", model.norm_epsilon), Norm("rms", model.norm_epsilon)
        self.relative = Relative(model)

    def __call__(
        self,
        x: Float[Array, "batch length width"],
        around: Surroundings,
        cache: Cache | None,
        dropout_key: Array | None,
        memory: Float[Array, "batch slots width"] | None = None,
    ) -> tuple[Array, Cache | None]:
        model, visibility = self.model, around.visibility
        if memory is None and not around.only_asking:
            query, key, value = self._heads(x, self.query, self.key, self.value)
        else:
            seen = x[:, : x.shape[1] - around.only_asking]
            seen = seen if memory is None else jnp.concatenate([memory, seen], axis=1)
            query, key, value = *self._heads(x, self.query), *self._heads(seen, self.key, self.value)
        if model.qk_norm:
            query, key = self.query_norm(query), self.key_norm(key)
        if around.rotation:
            query, key = (rotate(part, *around.rotation, model.rotary_dim) for part in (query, key))
        query *= model.attention_scale
        if around.distances is not None:
            query, relative = self.relative(query, around.distances)
            visibility = replace(visibility, relative=relative)
        self.sow("trace", "queries_and_keys", (query, key))
        if cache is not None:
            mixed, cache = cache.attend(query, key, value, visibility)
            return self._output(mixed), cache
        return self._output(self._attend(query, key, value, visibility, dropout_key)), None

    def across(
        self, x: Array, source: Source | None, cache: Cache | None, dropout_key: Array | None
    ) -> Array:
        """Attention to an encoder's output."""
        (query,) = self._heads(x, self.query)
        query = (self.query_norm(query) if self.model.qk_norm else query) * self.model.attention_scale
        if isinstance(cache, CacheWithSource):
            return self._output(cache.attend_to_source(query))
        assert source is not None, "an encoder-decoder needs a source"
        key, value = self.keys_and_values(source.states)
        return self._output(self._attend(query, key, value, source.visibility, dropout_key))

    def keys_and_values(self, states: Array) -> tuple[Array, Array]:
        key, value = self._heads(states, self.key, self.value)
        return self.key_norm(key) if self.model.qk_norm else key, value

    def _heads(self, x: Array, *projections: Projection) -> list[Array]:
        # One wide product fills a GPU better. On a CPU it is slower, and it would cut across tensor shards.
        together = (
            self.execution.platform == "gpu" and jax.sharding.get_abstract_mesh().shape.get("tensor", 1) == 1
        )
        projected = (
            project_together(x, projections) if together else [projection(x) for projection in projections]
        )
        return [
            constrain(y.reshape(*x.shape[:2], -1, self.model.head_dim), "batch", None, "heads", None)
            for y in projected
        ]

    def _attend(
        self, query: Array, key: Array, value: Array, visibility: Visibility, dropout_key: Array | None
    ) -> Array:
        return attend(
            query, key, value, visibility, self.execution, self.model.attention_dropout, dropout_key
        )

    def _output(self, mixed: Float[Array, "batch length heads dim"]) -> Array:
        return self.out(checkpoint_name(mixed, "attention").reshape(*mixed.shape[:2], -1))


class Adapter(nn.Module):
    """Houlsby et al. (2019). It starts as the identity, so a model with fresh adapters is the model."""

    width: int

    @nn.compact
    def __call__(self, x: Float[Array, "batch length width"]) -> Array:
        hidden = ACTIVATIONS["gelu_tanh"](Dense(self.width, 0.01, name="down")(x))
        return x + Dense(x.shape[-1], 0, name="up")(hidden)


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
        memory: Float[Array, "batch slots width"] | None = None,
    ) -> tuple[Array, Cache | None]:
        model = self.model
        keys = [None] * 5 if dropout_key is None else jax.random.split(dropout_key, 5)
        norms = {
            part: Norm(model.norm, model.norm_epsilon, name=f"{part}_norm")
            for part in ("attention", "cross_attention", "mlp")
        }

        def entering(part: str, stream: Array) -> Array:
            return stream if model.post_norm else norms[part](stream)

        def add(part: str, stream: Array, branch: Array, key: Array | None) -> Array:
            branch = dropout(branch, model.dropout, key)
            if model.adapter_width and part != "cross_attention":
                branch = Adapter(model.adapter_width, name=f"{part}_adapter")(branch)
            stream = constrain(stream + branch, "batch", None, None)
            return norms[part](stream) if model.post_norm else stream

        mlp: Callable[[Array], Array] = FeedForward(model, name="mlp")
        if (wanted := getattr(cache, "wanted", None)) is not None:
            unbound = functools.partial(
                FeedForward(model, parent=None).apply, {"params": self.variables["params"]["mlp"]}
            )
            mlp = functools.partial(only_at, wanted, unbound)  # type: ignore[arg-type]
        attention = Attention(model, self.execution, name="attention")
        memory = None if memory is None else entering("attention", memory)
        attended, cache = attention(entering("attention", x), around, cache, keys[0], memory)
        y = add("attention", x, attended, keys[1])
        if model.encoder_layers:
            attention = Attention(model, self.execution, name="cross_attention")
            attended = attention.across(entering("cross_attention", y), around.source, cache, keys[3])
            y = add("cross_attention", y, attended, keys[4])
        widened = mlp(entering("mlp", x if model.parallel_block else y))
        return add("mlp", y, widened, keys[2]), cache
