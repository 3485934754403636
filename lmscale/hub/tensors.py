"""Where each tensor of a Hugging Face checkpoint lies in our parameter tree."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from flax import linen as nn
from flax import traverse_util

from lmscale.hub.architectures import Architecture, Module
from lmscale.models.settings import ModelSettings
from lmscale.models.transformer import abstract_params

FlatParams = dict[str, np.ndarray]  # by path, such as "layers/mlp/up/kernel"


@dataclass(frozen=True)
class Slot:
    """The part of our parameters that one of their tensors holds."""

    paths: tuple[str, ...]
    index: int | slice  # a layer, or a table's rows without the padding
    part_shape: tuple[int, ...]  # of each path, once indexed
    transposed: bool
    groups: int  # a fused tensor holds its parts side by side within each of this many groups
    scale: float  # ours is theirs times this

    @property
    def shape(self) -> tuple[int, ...]:
        shape = (*self.part_shape[:-1], self.part_shape[-1] * len(self.paths))
        return shape[::-1] if self.transposed else shape

    def put(self, params: FlatParams, tensor: np.ndarray) -> None:
        tensor = tensor.T if self.transposed else tensor
        parts = tensor.reshape(*self.part_shape[:-1], self.groups, len(self.paths), -1)
        for place, path in enumerate(self.paths):
            params[path][self.index] = parts[..., place, :].reshape(self.part_shape)
            if self.scale != 1:
                params[path][self.index] *= self.scale

    def take(self, params: FlatParams) -> np.ndarray:
        grouped = (*self.part_shape[:-1], self.groups, -1)
        parts = [params[path][self.index].reshape(grouped) for path in self.paths]
        tensor = np.concatenate(parts, axis=-1).reshape(*self.part_shape[:-1], -1) / self.scale
        return np.ascontiguousarray(tensor.T if self.transposed else tensor)


@functools.lru_cache(maxsize=16)
def param_shapes(model: ModelSettings) -> Mapping[str, tuple[int, ...]]:
    leaves = traverse_util.flatten_dict(nn.unbox(abstract_params(model)), sep="/")
    return {path: leaf.shape for path, leaf in leaves.items()}


def slots(architecture: Architecture, model: ModelSettings) -> dict[str, Slot]:
    """Every tensor that the model has in this architecture, by its full name."""
    shapes = param_shapes(model)
    found = {}

    def add(name: str, module: Module, layer: int | None = None) -> None:
        for theirs, ours in _leaves(module).items():
            paths = tuple(("" if layer is None else "layers/") + path + ours for path in module.paths.split())
            if paths[0] not in shapes:
                continue
            shape = shapes[paths[0]]
            if paths[0] in ("embedding", "unembedding"):
                shape = (model.vocab, model.width)
            unscaled = module.paths == "attention/query" and not architecture.scales_attention
            found[f"{name}.{theirs}"] = Slot(
                paths=paths,
                index=slice(shape[0]) if layer is None else layer,
                part_shape=shape if layer is None else shape[1:],
                transposed=module.transposed,
                groups=model.num_heads if module.by_head else 1,
                scale=1 / model.attention_scale if unscaled else 1,
            )

    for name, module in architecture.modules.items():
        add(architecture.prefix + name, module)
    for layer in range(model.layers):
        for name, module in architecture.block.items():
            add(f"{architecture.prefix}{architecture.layers}.{layer}.{name}", module, layer)
    add(architecture.output, Module("unembedding"))
    return found


def _leaves(module: Module) -> Mapping[str, str]:
    """Their name for each of a module's tensors, and the end of our path."""
    if module.paths.endswith("embedding"):
        return {"weight": ""}
    weight = {"weight": "/scale" if module.paths.endswith("norm") else "/kernel"}
    return {**weight, "bias": "/bias"} if module.biased else weight
