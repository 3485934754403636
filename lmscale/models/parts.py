"""Parameter trees cut into what is trained and what is frozen."""

from collections.abc import Callable
from typing import Literal

import jax.numpy as jnp
from flax import traverse_util

from lmscale.models.settings import ModelSettings
from lmscale.models.transformer import Params

Trained = Literal["all", "head", "adapters", "lora"]

_TRAINS: dict[str, Callable[[str], bool]] = {
    "all": lambda name: True,
    "head": lambda name: False,
    "adapters": lambda name: name.endswith(("_adapter", "_norm")),
    "lora": lambda name: name.startswith("lora_"),
}


def body(params: Params) -> Params:
    """The model itself, without what a run trains beside it."""
    return {name: tree for name, tree in params.items() if name not in ("heads", "aides")}


def split(params: Params, trained: Trained) -> tuple[Params, Params | None]:
    """The trained part, which always has the heads, and the rest if there is any."""
    flat = traverse_util.flatten_dict(params)
    chosen = {path for path in flat if path[0] == "heads" or any(map(_TRAINS[trained], path))}
    parts = ({path: flat[path] for path in flat if (path in chosen) == wanted} for wanted in (True, False))
    own, rest = map(traverse_util.unflatten_dict, parts)
    return own, rest or None


def fold_lora(model: ModelSettings, params: Params) -> Params:
    """The same function without LoRA: each update is added to its matrix."""
    if "lora_up" not in params:
        return {name: fold_lora(model, x) if isinstance(x, dict) else x for name, x in params.items()}
    update = model.lora_scale * jnp.matmul(params["lora_down"], params["lora_up"], precision="highest")
    kept = {name: x for name, x in params.items() if not name.startswith("lora_")}
    return kept | {"kernel": params["kernel"] + update}
