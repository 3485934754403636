"""Weights laid out on a mesh for inference, as one argument for the jitted programs."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from lmscale.errors import UserError
from lmscale.models import transformer
from lmscale.models.attention import Visibility
from lmscale.models.settings import Execution, ModelSettings
from lmscale.models.transformer import Params, Transformer
from lmscale.models.weights import Weights
from lmscale.parallel.sharding import RULES, constrain, partition_spec, shardings_of

# A context this short is not worth compiling more than one cache size for.
SHORT_CONTEXT = 128


class NonFiniteError(UserError):
    def __init__(self) -> None:
        super().__init__(
            "The model's output is NaN or infinite: its run diverged or its weights are damaged. "
            "Use an earlier checkpoint."
        )


@struct.dataclass
class Network:
    """All but `params` is static, so networks with equal settings share their compiled programs."""

    params: Params
    model: ModelSettings = struct.field(pytree_node=False)
    execution: Execution = struct.field(pytree_node=False)
    live_vocab: int = struct.field(pytree_node=False)
    mesh: Mesh = struct.field(pytree_node=False)
    batch_tokens: int = struct.field(pytree_node=False)  # per lane

    @classmethod
    def place(cls, weights: Weights, mesh: Mesh, batch_tokens: int) -> "Network":
        execution = Execution(platform=mesh.devices.flat[0].platform, precision=weights.precision)
        with jax.set_mesh(mesh):
            params = jax.tree.map(_put, weights.params, _shardings(weights.model, mesh))
            params["layers"] = _split_layers(params["layers"], weights.precision)
        return cls(params, weights.model, execution, weights.live_vocab, mesh, batch_tokens)

    @property
    def lanes(self) -> int:
        """How many ways a batch's rows are split over devices."""
        return math.prod(self.mesh.shape.get(axis, 1) for axis in RULES["batch"])

    def __call__(self, tokens: Array, positions: Array, caches: list[Any], mask: Array | None = None) -> Any:
        module = Transformer(self.model, self.execution)
        return module.apply({"params": self.params}, tokens, positions, Visibility(mask=mask), caches)

    def logits(self, hidden: Array) -> Array:
        flat = transformer.logits(self.params, hidden.reshape(-1, hidden.shape[-1]), self.live_vocab)
        return constrain(flat.reshape(*hidden.shape[:-1], -1), "batch", None, "vocab")

    def slots_for(self, tokens: int) -> int:
        """Cache sizes are rounded up, so that few are compiled."""
        context = self.model.context
        return context if context <= SHORT_CONTEXT else min(context, power_of_two(max(tokens, 32)))

    def empty_caches(self, rows: int, slots: int) -> list[tuple[Array, Array]]:
        shape = (rows, self.model.num_kv_heads, slots, self.model.head_dim)
        return _zeros(shape, self.execution.precision, self.model.layers)

    def by_rows(self, array: np.ndarray) -> Array:
        """Every host holds the whole array, and gives its own devices their rows."""
        spec = partition_spec(array.shape[:1], ("batch",), self.mesh)
        return _put(array, NamedSharding(self.mesh, spec))

    def everywhere(self, array: np.ndarray) -> Array:
        return _put(array, NamedSharding(self.mesh, PartitionSpec()))


def power_of_two(at_least: int) -> int:
    return 1 << max(0, at_least - 1).bit_length()


def replicated(tree: Any) -> Any:
    """For a jitted program's results, which every host reads."""
    return jax.lax.with_sharding_constraint(tree, PartitionSpec())


def like_caches(tree: Any) -> Any:
    """Pins the layout of keys and values, so that a program accepts its own output without recompiling."""
    return jax.tree.map(lambda stored: constrain(stored, "batch", "heads", None, None), tree)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _zeros(shape: tuple[int, ...], dtype: str, layers: int) -> list[tuple[Array, Array]]:
    return like_caches([(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype))] * layers)


def _put(array: Any, sharding: NamedSharding) -> Array:
    if isinstance(array, jax.Array) and not (
        array.is_fully_addressable and not sharding.is_fully_addressable
    ):
        return jax.device_put(array, sharding)
    return jax.make_array_from_callback(array.shape, sharding, np.asarray(array).__getitem__)


@functools.lru_cache(maxsize=64)
def _shardings(model: ModelSettings, mesh: Mesh) -> Any:
    return shardings_of(transformer.abstract_params(model), mesh)


@functools.partial(jax.jit, static_argnums=1)
def _split_layers(layers: Params, precision: str) -> list[Params]:
    """Slices and casts the matrices once, not at every step."""
    return transformer.unstack(jax.tree.map(lambda x: x.astype(precision) if x.ndim > 2 else x, layers))
