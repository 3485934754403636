"""Finds the Hugging Face architecture that computes exactly what a model does, and its parameters there."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from lmscale.errors import UserError
from lmscale.hub import configs, tensors
from lmscale.hub.architectures import ARCHITECTURES
from lmscale.hub.architectures.table import Architecture, ModelClass, Modules, heads_of
from lmscale.hub.tensors import FlatParams
from lmscale.models.heads import POOLED
from lmscale.models.settings import ModelSettings

# These choose how a model is trained or how a size is derived, not what given weights compute.
NOT_MATHEMATICS = ("dropout", "attention_dropout", "init", "head_width")
PRETRAINING_HEADS = ("replaced", "masked", "pair")  # the first that a model has is what it is for


class Equivalent(NamedTuple):
    architecture: Architecture
    model_class: ModelClass
    top: Modules  # the modules on the body
    model: ModelSettings
    obstacles: list[str]  # what the class cannot express
    dropped: list[str]  # the pre-training heads that it has no place for
    rewrites: int  # how many settings it can express only with more parameters, or has no use for

    @property
    def distance(self) -> tuple[int, int, int]:
        return len(self.obstacles), len(self.dropped), self.rewrites


def find_equivalent(
    model: ModelSettings, params: FlatParams, specials: Mapping[str, int]
) -> tuple[Equivalent, FlatParams]:
    """`params` includes the heads, and `specials` are the tokenizer's."""
    heads = {path.split("/")[1] for path in params if path.startswith("heads/")}
    unknown = [f"model.{name}={getattr(model, name)}" for name in ("body", "input") if _is_set(model, name)]
    unknown += [f"the {name} head" for name in heads - {*configs.TASK_HEADS, *PRETRAINING_HEADS, "pooler"}]
    if len(tasks := sorted(heads & configs.TASK_HEADS)) > 1:
        unknown.append(f"the heads {' and '.join(tasks)} together")
    if unknown:
        raise UserError(f"No architecture that export knows has {' or '.join(unknown)}.")
    purpose = next((name for name in (*tasks, *PRETRAINING_HEADS) if name in heads), None)
    candidates = [
        min(_candidates(architecture, model, params, heads, purpose), key=lambda each: each.distance)
        for architecture in ARCHITECTURES.values()
        if architecture.special_ids.items() <= specials.items()
    ]
    best = min(candidates, key=lambda each: each.distance)
    if best.obstacles:
        nearest = [each for each in candidates if len(each.obstacles) == len(best.obstacles)]
        lacks = (f"{each.model_class.name} cannot have {' or '.join(each.obstacles)}" for each in nearest)
        raise UserError(
            f"No architecture that export knows computes exactly this. Nearest: {'; '.join(lacks)}."
        )
    params = _rewrite(model, best.model, params)
    return best, _without_class_bias(best.model, params) if _loses_class_bias(best.top, params) else params


def _is_set(model: ModelSettings, name: str) -> bool:
    return getattr(model, name) != getattr(ModelSettings, name)


def _candidates(
    architecture: Architecture, model: ModelSettings, params: FlatParams, heads: set[str], purpose: str | None
) -> Iterator[Equivalent]:
    ours, differences, rewrites = _nearest(architecture, model)
    fitting = [
        each for each in architecture.classes if purpose in each.heads and each.heads <= {*heads, "pooler"}
    ]
    for model_class in fitting or architecture.classes[:1]:
        top = dict(model_class.modules)
        if not top and "pooler" in heads and "pooler" not in differences:  # a bare model keeps its pooler
            top = next((dict(spare) for spare in architecture.spare_heads if "pooler" in heads_of(spare)), {})
        held, idle = heads_of(top), set()
        if not held & set(POOLED):
            idle.add("pooler")
        if not (model_class.predicts_text or "masked" in held):
            idle.add("tied")
        names = [name for name in differences if name not in idle]
        if "masked" in held and architecture.masked_activation not in (None, model.activation):
            names.append("activation")
        unbiased = [f"layers/{each.paths}/bias" for each in architecture.block.values() if not each.biased]
        if any(path in params and params[path].any() for path in unbiased):
            names.append("bias")
        obstacles = [f"model.{name}={getattr(model, name)}" for name in dict.fromkeys(names)]
        if purpose and not fitting:
            obstacles.append(f"a {purpose} head")
        if _loses_class_bias(top, params) and model.norm != "layer":
            obstacles.append(f"a bias in its classes head with model.norm={model.norm}")
        dropped = sorted(heads - held - {"pooler"})
        yield Equivalent(
            architecture, model_class, top, ours, obstacles, dropped, rewrites + len(idle & set(differences))
        )


def _nearest(architecture: Architecture, model: ModelSettings) -> tuple[ModelSettings, list[str], int]:
    """The same function in settings as near to the architecture's as can be, those that differ, and the changes."""
    plain = _plain(model)
    try:
        theirs = configs.explicit(configs.read_config(configs.write_config(architecture, plain)))
    except UserError:  # its rotary positions cannot pair up a head of odd size
        return plain, ["positions", "width", "heads"], 0
    rewritten: dict[str, Any] = {}
    if theirs.bias and not plain.bias:
        rewritten["bias"] = True
    if theirs.num_kv_heads == plain.num_heads != plain.num_kv_heads:
        rewritten["kv_heads"] = plain.num_heads
    if theirs.shared == "none" != plain.shared:
        rewritten["shared"] = "none"
    if theirs.segment_types and not plain.segment_types:
        rewritten["segment_types"] = theirs.segment_types
    if theirs.gated and not plain.gated and plain.activation == "relu_squared":
        rewritten |= {"gated": True, "activation": "relu"}  # relu(x)² = relu(x) · x
        theirs = dataclasses.replace(theirs, activation="relu")
    ours = dataclasses.replace(plain, **rewritten)
    # Every field is compared, so one that no table mentions must be at its default.
    differences = [
        field.name
        for field in dataclasses.fields(ours)
        if field.name not in NOT_MATHEMATICS
        and getattr(ours, field.name) != getattr(theirs, field.name, field.default)
    ]
    return ours, differences, len(rewritten)


def _plain(model: ModelSettings) -> ModelSettings:
    """Without µP, whose multipliers go into the weights, and without settings that have no effect."""
    idle: dict[str, Any] = {} if model.lora_rank else {"lora_scale": ModelSettings.lora_scale}
    if model.mup_base_width and not model.encoder_layers:
        idle |= {"mup_base_width": None, "shared": "none"}  # one multiplier is the last layer's alone
    if model.positions != "rotary":
        idle |= {"rotary_base": ModelSettings.rotary_base, "rotary_fraction": ModelSettings.rotary_fraction}
    if model.window and (model.window >= model.context or model.layers == 1):
        idle["window"] = None
    return dataclasses.replace(configs.explicit(model), **idle)


def _rewrite(old: ModelSettings, new: ModelSettings, params: FlatParams) -> FlatParams:
    """Parameters with which `new` computes what `old` does. The given arrays are left as they are."""
    params, shapes = dict(params), tensors.param_shapes(new)

    def paths(module: str) -> list[str]:
        return [path for path in params if f"{module}/" in path]

    if new.shared != old.shared:
        for path in paths("layers"):
            params[path] = np.repeat(params[path], shapes[path][0] // len(params[path]), axis=0)
    if old.mup_base_width:
        for path in paths("layers/attention/query_norm" if old.qk_norm else "layers/attention/query"):
            params[path] = params[path] * (old.attention_scale / new.attention_scale)
        for path in paths("layers/mlp_norm" if old.post_norm else "final_norm"):
            params[path] = params[path].copy()
            params[path][-1 if old.post_norm else ...] /= old.mup_ratio
    if new.num_kv_heads != old.num_kv_heads:
        for path in paths("attention/key") + paths("attention/value"):
            rest = params[path].shape[:-1]
            heads = params[path].reshape(*rest, old.num_kv_heads, old.head_dim)
            params[path] = np.repeat(heads, new.num_kv_heads // old.num_kv_heads, axis=-2).reshape(*rest, -1)
    if new.gated and not old.gated:
        params |= {path.replace("/up/", "/gate/"): params[path] for path in paths("layers/mlp/up")}
    return params | {path: np.zeros(shapes[path], np.float32) for path in shapes.keys() - params.keys()}


def _loses_class_bias(top: Modules, params: FlatParams) -> bool:
    unbiased = any(module.paths == "heads/classes" and not module.biased for module in top.values())
    return unbiased and bool(params["heads/classes/bias"].any())


def _without_class_bias(model: ModelSettings, params: FlatParams) -> FlatParams:
    """A decoder's classifier has no bias there. A shift of the last norm's bias gives the same logits."""
    kernel, bias = (params[f"heads/classes/{name}"].astype(np.float64) for name in ("kernel", "bias"))
    shift = np.linalg.lstsq(kernel.T, bias, rcond=1e-4)[0]
    if not np.allclose(shift @ kernel, bias, rtol=0, atol=1e-6):
        raise UserError(
            "A decoder's classifier has no bias in transformers, and no other weight can hold it."
        )
    path = "layers/mlp_norm/bias" if model.post_norm else "final_norm/bias"
    shifted = params[path].copy()
    shifted[-1 if model.post_norm else ...] += shift.astype(np.float32)
    return params | {path: shifted}
