"""The (data, fsdp, tensor) mesh, and how its sizes are chosen when the user gives none."""

import math
import os
import pathlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import jax
import psutil
from jax.experimental import mesh_utils
from jax.sharding import AbstractMesh, AxisType, Mesh

from lmscale.errors import UserError, require_positive
from lmscale.models.settings import ModelSettings
from lmscale.parallel.sharding import MESH_AXES
from lmscale.scaling.accounting import count_params

_AUTO = (AxisType.Auto,) * len(MESH_AXES)
# Weights are split further until they take no more than this share of a device.
WEIGHT_SHARE = 0.1


@dataclass(frozen=True)
class MeshSettings:
    data: Annotated[int | None, "Replicas of the weights; by default the devices that are left."] = None
    fsdp: Annotated[int | None, "Ways to split both weights and batch; by default as few as fit."] = None
    tensor: Annotated[int | None, "Ways to split heads, feed-forward units and vocabulary."] = None

    def __post_init__(self) -> None:
        require_positive("mesh", self, "data fsdp tensor")


class MeshShape(NamedTuple):
    data: int
    fsdp: int
    tensor: int

    @property
    def batch_shards(self) -> int:
        return self.data * self.fsdp

    @property
    def devices(self) -> int:
        return math.prod(self)

    def __str__(self) -> str:
        return "×".join(map(str, self))


@dataclass(frozen=True)
class Machine:
    """The devices that a run gets, real or only planned for."""

    platform: str
    kind: str
    devices: int
    memory_bytes: int  # that one device can use
    hopper: bool = True
    bfloat16: bool = True


def this_machine() -> Machine:
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        memory = _host_memory() // jax.local_device_count()
        return Machine("cpu", "CPU", jax.device_count(), memory, bfloat16=False)
    generation = float(device.compute_capability) if device.platform == "gpu" else math.inf
    memory = device.memory_stats()["bytes_limit"]
    return Machine(
        device.platform, device.device_kind, jax.device_count(), memory, generation >= 9, generation >= 8
    )


def _host_memory() -> int:
    """A container's limit counts, since the system kills at that and not at the machine's size."""
    limit = pathlib.Path("/sys/fs/cgroup/memory.max")
    text = limit.read_text().strip() if os.access(limit, os.R_OK) else ""
    return min(psutil.virtual_memory().total, int(text) if text.isdigit() else 2**63)


def choose_shape(
    model: ModelSettings,
    settings: MeshSettings,
    machine: Machine,
    rows: int | None = None,
    weight_share: float = WEIGHT_SHARE,
) -> MeshShape:
    """Data parallelism is cheapest; fsdp is added to fit the weights, and tensor if `rows` do not go round."""
    devices = machine.devices
    divisors = [n for n in range(1, devices + 1) if devices % n == 0]
    shapes = [
        MeshShape(devices // (f * t), f, t) for t in divisors for f in divisors if devices % (f * t) == 0
    ]
    wanted = (settings.data, settings.fsdp, settings.tensor)
    shapes = [
        shape for shape in shapes if all(size in (None, got) for size, got in zip(wanted, shape, strict=True))
    ]
    if not shapes:
        given = ", ".join(f"mesh.{axis}={size}" for axis, size in zip(MESH_AXES, wanted, strict=True) if size)
        raise UserError(
            f"data × fsdp × tensor must equal the {devices} device(s), which {given} rules out. "
            "Change that, or plan for other hardware with --plan and --target."
        )
    usable = [
        shape for shape in shapes if model.num_kv_heads % shape.tensor == 0 == model.mlp_dim % shape.tensor
    ]
    if not usable:
        raise UserError(
            f"mesh.tensor={shapes[0].tensor} must divide the model's {model.num_kv_heads} key heads "
            f"and its feed-forward width of {model.mlp_dim}."
        )
    weight_bytes = 4 * count_params(model).total

    def cost(shape: MeshShape) -> tuple[float, ...]:
        # Each matrix is split along its width, so only the part of fsdp that divides the width helps.
        pieces = shape.tensor * (shape.fsdp if model.width % shape.fsdp == 0 else 1)
        crowding = max(weight_bytes / pieces / machine.memory_bytes, weight_share)
        idle = max(shape.batch_shards - rows, 0) if rows else 0
        return shape.tensor > 8, crowding, idle, shape.tensor, shape.fsdp

    return min(usable, key=cost)


def build_mesh(shape: MeshShape, devices: Sequence[jax.Device] | None = None) -> Mesh:
    # Not jax.make_mesh, which refuses several GPU nodes, and shapes that cut across a TPU slice's own axes.
    grid = mesh_utils.create_device_mesh(tuple(shape), devices, allow_split_physical_axes=True)
    return Mesh(grid, MESH_AXES, axis_types=_AUTO)


def abstract_mesh(shape: MeshShape) -> AbstractMesh:
    return AbstractMesh(tuple(shape), MESH_AXES, axis_types=_AUTO)


def inference_mesh(model: ModelSettings, settings: MeshSettings = MeshSettings()) -> Mesh:
    return build_mesh(choose_shape(model, settings, this_machine()))
