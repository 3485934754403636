"""The one table from logical axis names to the mesh. Models name axes and know nothing else of devices."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from flax import linen as nn
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

MESH_AXES = ("data", "fsdp", "tensor")

Rules = Mapping[str, tuple[str, ...]]
RULES: Rules = {
    "batch": ("data", "fsdp"),
    "embed": ("fsdp",),
    "heads": ("tensor",),
    "mlp": ("tensor",),
    "vocab": ("tensor",),
}
# Only the update reads gradients and moments, so they are split over data-parallel replicas too.
OPTIMIZER_RULES: Rules = {**RULES, "embed": ("fsdp", "data")}


def partition_spec(
    shape: Sequence[int], names: Sequence[str | None], mesh: Mesh | AbstractMesh, rules: Rules = RULES
) -> PartitionSpec:
    """Each dimension is split over as many of its rule's mesh axes as divide it evenly."""
    spec = []
    for size, name in zip(shape, names, strict=True):
        axes = [axis for axis in rules.get(name or "", ()) if mesh.shape.get(axis, 1) > 1]
        while size % math.prod(mesh.shape[axis] for axis in axes):
            axes.pop()
        spec.append(tuple(axes) or None)
    return PartitionSpec(*spec)


def constrain(x: jax.Array, *names: str | None) -> jax.Array:
    """Pins an activation's layout on the mesh set by `jax.set_mesh`, if there is one."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.size <= 1:
        return x
    return jax.lax.with_sharding_constraint(x, partition_spec(x.shape, names, mesh))


def shardings_of(boxed: Any, mesh: Mesh | AbstractMesh, rules: Rules = RULES) -> Any:
    """A sharding for each leaf of a tree from `init`. Leaves without logical names are replicated."""

    def sharding(leaf: Any) -> NamedSharding:
        if not isinstance(leaf, nn.Partitioned):
            return NamedSharding(mesh, PartitionSpec())
        return NamedSharding(mesh, partition_spec(leaf.value.shape, leaf.names, mesh, rules))

    return jax.tree.map(sharding, boxed, is_leaf=lambda leaf: isinstance(leaf, nn.Partitioned))
