"""Weights laid out on a mesh for inference, as one argument for the jitted programs."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from lmscale.errors import UserError
from lmscale.models import transformer
from lmscale.models.cache import TREE_BLOCK, PathCache
from lmscale.models.settings import VOCAB_MULTIPLE, Execution, ModelSettings
from lmscale.models.source_cache import SourceCache
from lmscale.models.transformer import Params, Transformer
from lmscale.models.weights import Weights
from lmscale.parallel import hosts
from lmscale.parallel.sharding import RULES, constrain, partition_spec, shardings_of

FEWEST_SLOTS = 128
SHORT_ROW = 256
SMALL_MODEL = 2**19  # layers × width²: about six million parameters

Pair = tuple[Array, Array]  # one layer's keys and values


class Row(NamedTuple):
    hidden: Array
    path: list[Pair]  # for the next row
    stored: list[Pair]  # of this row's nodes


class Sources(NamedTuple):
    """What an encoder has read, end to end in each lane."""

    stored: list[Pair]  # for each of the decoder's layers
    numbers: Array  # (lanes, slots): the source that each slot belongs to, or -1


class NonFiniteError(UserError):
    def __init__(self) -> None:
        super().__init__(
            "The model's output is NaN or infinite: its run diverged or its weights are damaged. "
            "Use an earlier checkpoint."
        )


@struct.dataclass
class Network:
    """All but the arrays is static, so networks with equal settings share their compiled programs."""

    params: Params
    model: ModelSettings = struct.field(pytree_node=False)
    execution: Execution = struct.field(pytree_node=False)
    live_vocab: int = struct.field(pytree_node=False)
    mesh: Mesh = struct.field(pytree_node=False)
    batch_tokens: int = struct.field(pytree_node=False)  # per lane
    # With these, a token is its id plus `model.padded_vocab` times the number of the source that it reads.
    sources: Sources | None = None

    @classmethod
    def place(cls, weights: Weights, mesh: Mesh, batch_tokens: int) -> "Network":
        execution = Execution(platform=mesh.devices.flat[0].platform, precision=weights.precision)
        with jax.set_mesh(mesh):
            params = jax.tree.map(_put, weights.params, _shardings(weights.model, mesh))
            network = cls(params, weights.model, execution, weights.live_vocab, mesh, batch_tokens)
            if not network.is_small:
                model, precision = weights.model, weights.precision
                for stack, count in (params, model.layers), (params.get("encoder"), model.encoder_layers):
                    if stack:
                        stack["layers"] = _split_layers(stack["layers"], count, precision)
        return network

    @property
    def lanes(self) -> int:
        """How many ways a batch's rows are split over devices."""
        return math.prod(self.mesh.shape.get(axis, 1) for axis in RULES["batch"])

    @property
    def is_small(self) -> bool:
        """Whether compiling one more shape would take longer than the padding that it saves."""
        return self.model.layers * self.model.width**2 < SMALL_MODEL

    def __call__(self, tokens: Array, positions: Array, caches: list[Any]) -> Any:
        module = Transformer(self.model, self.execution)
        if self.sources is None:
            return module.apply({"params": self.params}, tokens, positions, caches=caches)
        numbers, ids = jnp.divmod(tokens, self.model.padded_vocab)
        bias = jnp.where(numbers[..., None] == self.sources.numbers[:, None], 0, -1e30)
        caches = [
            SourceCache(own, *pair, bias) for own, pair in zip(caches, self.sources.stored, strict=True)
        ]
        hidden, kept = module.apply({"params": self.params}, ids, positions, caches=caches)
        return hidden, [cache.own for cache in cast(list[SourceCache], kept)]

    def tag_of(self, tokens: Any) -> Any:
        """The part of each token that names its source; zero for a model without an encoder."""
        return tokens - tokens % self.model.padded_vocab

    def row_length(self, nodes: int) -> int:
        """How many tree nodes to run at once when `nodes` are waiting. There are at most two answers."""
        few = nodes <= max(SHORT_ROW, self.batch_tokens // 4) and not self.is_small
        length = min(self.batch_tokens, SHORT_ROW) if few else self.batch_tokens
        return length - length % min(TREE_BLOCK, length)

    def run_row(
        self, tokens: np.ndarray, positions: np.ndarray, wanted: np.ndarray, path: list[Pair]
    ) -> "Row":
        """Each lane's next nodes of a prefix tree, given the path to them. Only `wanted` states are valid."""
        hosts.doing("running prompts through the model")
        return _run_row(self, self.by_rows(tokens), self.by_rows(positions), self.by_rows(wanted), path)

    def logits(self, hidden: Array) -> Array:
        flat = transformer.logits(self.params, hidden.reshape(-1, hidden.shape[-1]), self.live_vocab)
        return constrain(flat.reshape(*hidden.shape[:-1], -1), "batch", None, "vocab")

    def slots_for(self, tokens: int) -> int:
        """A path that reaches past `tokens`. Its size is rounded up, so that few are compiled."""
        context = self.model.context
        return context if self.is_small else min(context, power_of_two(max(tokens + 1, FEWEST_SLOTS)))

    def empty_path(self, slots: int) -> list[Pair]:
        shape = (self.lanes, self.model.num_kv_heads, slots, self.model.head_dim)
        return _zeros(shape, self.execution.precision, self.model.layers)

    def by_rows(self, array: np.ndarray) -> Array:
        """Every host holds the whole array, and gives its own devices their rows."""
        spec = partition_spec(array.shape[:1], ("batch",), self.mesh)
        return _put(array, NamedSharding(self.mesh, spec))

    def everywhere(self, array: np.ndarray | float) -> Array:
        return _put(np.asarray(array), NamedSharding(self.mesh, PartitionSpec()))


def power_of_two(at_least: int) -> int:
    return 1 << max(0, at_least - 1).bit_length()


def padded(rows: Sequence[np.ndarray | list[int]], length: int, fill: int = 0) -> np.ndarray:
    table = np.full((len(rows), length), fill, np.int32)
    for index, row in enumerate(rows):
        table[index, : len(row)] = row
    return table


def first_choice(logits: Array) -> Array:
    """`argmax` over the padded vocabulary. Finding the best tile first is several times faster on a CPU."""
    tiles = logits.reshape(*logits.shape[:-1], -1, VOCAB_MULTIPLE)
    best = tiles.max(-1).argmax(-1)
    within = jnp.take_along_axis(tiles, best[..., None, None], axis=-2)[..., 0, :]
    return best * VOCAB_MULTIPLE + within.argmax(-1)


def replicated(tree: Any) -> Any:
    """For a jitted program's results, which every host reads."""
    return jax.lax.with_sharding_constraint(tree, PartitionSpec())


def like_caches(tree: Any) -> Any:
    """Pins the layout of keys and values, so that a program accepts its own output without recompiling."""
    return jax.tree.map(lambda stored: constrain(stored, "batch", "heads", None, None), tree)


@jax.jit
def _run_row(network: Network, tokens: Array, positions: Array, wanted: Array, path: list[Pair]) -> Row:
    # No other node reads a node's output of the last layer.
    caches = [*(PathCache(*pair) for pair in path[:-1]), PathCache(*path[-1], wanted=wanted)]
    hidden, caches = network(tokens, positions, caches)
    kept = [(cache.keys, cache.values) for cache in caches], [cache.row for cache in caches]
    return Row(constrain(hidden, "batch", None, None), *like_caches(kept))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _zeros(shape: tuple[int, ...], dtype: str, layers: int) -> list[Pair]:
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


@functools.partial(jax.jit, static_argnums=(1, 2))
def _split_layers(layers: Params, count: int, precision: str) -> list[Params]:
    """Slices and casts the matrices once, not at every step."""
    return transformer.unstack(
        jax.tree.map(lambda x: x.astype(precision) if x.ndim > 2 else x, layers), count
    )
