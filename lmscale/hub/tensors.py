"""Where each tensor of a Hugging Face checkpoint lies in our parameter tree."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass

import jax
import numpy as np
from flax import linen as nn
from flax import traverse_util

from lmscale.hub.architectures.table import Architecture, Module, Modules, heads_of
from lmscale.hub.configs import LABELLED
from lmscale.models.heads import init_heads
from lmscale.models.settings import ModelSettings
from lmscale.models.transformer import TOKEN_TABLES, Params, abstract_params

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
    idle_rows: int  # which theirs has before ours

    @property
    def shape(self) -> tuple[int, ...]:
        shape = (*self.part_shape[:-1], self.part_shape[-1] * len(self.paths))
        return shape[::-1] if self.transposed else (shape[0] + self.idle_rows, *shape[1:])

    def put(self, params: FlatParams, tensor: np.ndarray) -> None:
        tensor = tensor.T if self.transposed else tensor[self.idle_rows :]
        parts = tensor.reshape(*self.part_shape[:-1], self.groups, len(self.paths), -1)
        for place, path in enumerate(self.paths):
            params[path][self.index] = parts[..., place, :].reshape(self.part_shape)
            if self.scale != 1:
                params[path][self.index] *= self.scale

    def take(self, params: FlatParams) -> np.ndarray:
        grouped = (*self.part_shape[:-1], self.groups, -1)
        parts = [params[path][self.index].reshape(grouped) for path in self.paths]
        tensor = np.concatenate(parts, axis=-1).reshape(*self.part_shape[:-1], -1) / self.scale
        if self.idle_rows:
            tensor = np.pad(tensor, ((self.idle_rows, 0), (0, 0)))
        return np.ascontiguousarray(tensor.T if self.transposed else tensor)


@functools.lru_cache(maxsize=16)
def param_shapes(model: ModelSettings) -> Mapping[str, tuple[int, ...]]:
    return _shapes(abstract_params(model))


@functools.lru_cache(maxsize=64)
def head_shapes(model: ModelSettings, heads: frozenset[str], labels: int) -> Mapping[str, tuple[int, ...]]:
    wanted = {name: labels if name in LABELLED else None for name in sorted(heads)}
    return _shapes({"heads": jax.eval_shape(lambda: init_heads(model, jax.random.key(0), wanted))})


def _shapes(tree: Params) -> dict[str, tuple[int, ...]]:
    return {path: leaf.shape for path, leaf in traverse_util.flatten_dict(nn.unbox(tree), sep="/").items()}


def all_shapes(model: ModelSettings, top: Modules, labels: int) -> dict[str, tuple[int, ...]]:
    """Of the body, and of the heads that the modules `top` hold."""
    return {**param_shapes(model), **head_shapes(model, frozenset(heads_of(top)), labels)}


def slots(architecture: Architecture, model: ModelSettings, top: Modules, labels: int) -> dict[str, Slot]:
    """Every tensor of the body and of the modules `top`, by its full name."""
    shapes = all_shapes(model, top, labels)
    found = {}

    def add(name: str, module: Module, stack: str = "") -> None:
        for theirs, ours in _leaves(module).items():
            paths = tuple(stack + path + ours for path in module.paths.split())
            if paths[0] not in shapes:
                continue
            shape = shapes[paths[0]]
            if paths[0] in (*TOKEN_TABLES, "heads/masked/bias"):
                shape = (model.vocab, *shape[1:])
            unscaled = module.paths == "attention/query" and not architecture.scales_attention
            for layer in range(shape[0] if stack else 1):
                found[f"{name.format(layer)}.{theirs}"] = Slot(
                    paths=paths,
                    index=layer if stack else slice(shape[0]),
                    part_shape=shape[1:] if stack else shape,
                    transposed=module.transposed,
                    groups=model.num_heads if module.by_head else 1,
                    scale=1 / model.attention_scale if unscaled else 1,
                    idle_rows=module.idle_rows,
                )

    for name, module in architecture.modules.items():
        add(architecture.prefix + name, module)
    stacks = {"layers/": (architecture.layers, architecture.block), "encoder/layers/": architecture.encoder}
    for stack, (layers, block) in stacks.items():
        for name, module in block.items():
            add(f"{architecture.prefix}{layers}.{name}", module, stack)
    for name, module in top.items():
        add(name, module)
    return found


def _leaves(module: Module) -> Mapping[str, str]:
    """Their name for each of a module's tensors, and the end of our path."""
    if module.paths.endswith("embedding"):
        return {"weight": ""}
    weight = {"weight": "/scale" if module.paths.endswith("norm") else "/kernel"}
    return {**weight, "bias": "/bias"} if module.biased else weight
