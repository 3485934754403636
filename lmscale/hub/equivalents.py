"""Finds the Hugging Face architecture that computes exactly what a model does, and its parameters there."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from lmscale.errors import UserError
from lmscale.hub import configs, tensors
from lmscale.hub.architectures import ARCHITECTURES, Architecture
from lmscale.hub.tensors import FlatParams
from lmscale.models.settings import ModelSettings

# These choose how a model is trained or how a size is derived, not what given weights compute.
NOT_MATHEMATICS = ("dropout", "attention_dropout", "init", "head_width")


class Equivalent(NamedTuple):
    architecture: Architecture
    model: ModelSettings
    obstacles: list[str]  # the settings that the architecture cannot express
    rewrites: int  # how many others it can express only with more parameters


def find_equivalent(
    model: ModelSettings, params: FlatParams
) -> tuple[Architecture, ModelSettings, FlatParams]:
    candidates = [_nearest(architecture, model, params) for architecture in list(ARCHITECTURES.values())[:6]]
    best = min(candidates, key=lambda each: (len(each.obstacles), each.rewrites))
    if best.obstacles:
        nearest = [each for each in candidates if len(each.obstacles) == len(best.obstacles)]
        lacks = (
            f"{each.architecture.classes[0].name} cannot have "
            + " or ".join(f"model.{name}={getattr(model, name)}" for name in each.obstacles)
            for each in nearest
        )
        raise UserError(
            f"No architecture that export knows computes exactly this. Nearest: {'; '.join(lacks)}."
        )
    return best.architecture, best.model, _rewrite(model, best.model, params)


def _nearest(architecture: Architecture, model: ModelSettings, params: FlatParams) -> Equivalent:
    plain = _plain(model)
    try:
        theirs = configs.explicit(configs.read_config(configs.write_config(architecture, plain)))
    except UserError:  # its rotary positions cannot pair up a head of odd size
        return Equivalent(architecture, plain, ["positions", "width", "heads"], 0)
    rewritten: dict[str, Any] = {}
    if theirs.bias and not plain.bias:
        rewritten["bias"] = True
    if theirs.num_kv_heads == plain.num_heads != plain.num_kv_heads:
        rewritten["kv_heads"] = plain.num_heads
    if theirs.gated and not plain.gated and plain.activation == "relu_squared":
        rewritten |= {"gated": True, "activation": "relu"}  # relu(x)² = relu(x) · x
        theirs = dataclasses.replace(theirs, activation="relu")
    ours = dataclasses.replace(plain, **rewritten)
    # Every field is compared, so one that no table mentions must be at its default.
    obstacles = [
        field.name
        for field in dataclasses.fields(ours)
        if field.name not in NOT_MATHEMATICS
        and getattr(ours, field.name) != getattr(theirs, field.name, field.default)
    ]
    unbiased = [f"layers/{module.paths}/bias" for module in architecture.block.values() if not module.biased]
    if any(path in params and params[path].any() for path in unbiased):
        obstacles.append("bias")
    return Equivalent(architecture, ours, obstacles, len(rewritten))


def _plain(model: ModelSettings) -> ModelSettings:
    """Without µP, whose multipliers go into the weights, and without settings that have no effect."""
    idle: dict[str, Any] = {"mup_base_width": None}
    if model.positions != "rotary":
        idle |= {"rotary_base": ModelSettings.rotary_base, "rotary_fraction": ModelSettings.rotary_fraction}
    if model.window and (model.window >= model.context or model.layers == 1):
        idle["window"] = None
    return dataclasses.replace(configs.explicit(model), **idle)


def _rewrite(old: ModelSettings, new: ModelSettings, params: FlatParams) -> FlatParams:
    """Parameters with which `new` computes what `old` does. The given arrays are left as they are."""
    params = dict(params)

    def paths(module: str) -> list[str]:
        return [path for path in params if path.startswith(f"{module}/")]

    if old.mup_base_width:
        for path in paths("layers/attention/query_norm" if old.qk_norm else "layers/attention/query"):
            params[path] = params[path] * (old.attention_scale / new.attention_scale)
        for path in paths("layers/mlp_norm" if old.post_norm else "final_norm"):
            params[path] = params[path].copy()
            params[path][-1 if old.post_norm else ...] /= old.mup_ratio
    if new.num_kv_heads != old.num_kv_heads:
        for path in paths("layers/attention/key") + paths("layers/attention/value"):
            rest = params[path].shape[:-1]
            heads = params[path].reshape(*rest, old.num_kv_heads, old.head_dim)
            params[path] = np.repeat(heads, new.num_kv_heads // old.num_kv_heads, axis=-2).reshape(*rest, -1)
    if new.gated and not old.gated:
        params |= {path.replace("/up/", "/gate/"): params[path] for path in paths("layers/mlp/up")}
    shapes = tensors.param_shapes(new)
    return params | {path: np.zeros(shapes[path], np.float32) for path in shapes.keys() - params.keys()}
