"""The form of an architecture's table."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lmscale.models.settings import ModelSettings

ACTIVATIONS = {
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu": "gelu",
    "relu": "relu",
    "relu2": "relu_squared",
    "silu": "silu",
    "swish": "silu",
}


@dataclass(frozen=True)
class Key:
    """A key of config.json that holds one of our settings."""

    setting: str
    default: Any = None  # what transformers assumes when the key is absent
    words: Mapping[str, str] | None = None  # their name for a choice -> ours; export takes the first
    nested: str | None = None  # its name inside `rope_parameters`, where transformers 5 keeps it
    surplus: int = 0  # theirs is ours plus this


@dataclass(frozen=True)
class Module:
    """Where one of their modules lies in our parameter tree. Several paths are one fused projection."""

    paths: str
    transposed: bool = False  # torch's Linear is (outputs, inputs); GPT-2's Conv1D is as ours
    by_head: bool = False  # fused head by head, not one projection after another
    biased: bool = True  # if not, the bias that our model has there is zero
    idle_rows: int = 0  # at the start of their table, which no token reads


Modules = Mapping[str, Module]


def linear(paths: str, **options: Any) -> Module:
    return Module(paths, transposed=True, **options)


def heads_of(modules: Modules) -> set[str]:
    return {module.paths.split("/")[1] for module in modules.values() if module.paths.startswith("heads/")}


@dataclass(frozen=True)
class ModelClass:
    """One of transformers' classes: the architecture's body, and these modules on top, by their full names."""

    name: str
    modules: Modules = field(default_factory=dict)

    @property
    def heads(self) -> set[str]:
        return heads_of(self.modules)

    @property
    def predicts_text(self) -> bool:
        return any(module.paths == "unembedding" for module in self.modules.values())


@dataclass(frozen=True)
class Architecture:
    model_type: str
    classes: Sequence[ModelClass]  # the first is assumed where config.json names none of them
    keys: Mapping[str, Key]  # of several for one setting, import takes the last
    settings: Mapping[str, Any]  # what it always has, where that differs from our defaults
    assumes: Mapping[str, Any]  # keys that change the mathematics, and the one value that we can express
    prefix: str  # of the body's tensors; checkpoints of the bare model leave it out
    modules: Modules
    layers: str  # a block's name, with {} for its number
    block: Modules
    encoder: tuple[str, Modules] = ("", {})  # `layers` and `block` of an encoder-decoder's encoder
    scales_attention: bool = True
    # Other keys that must agree with the settings: their name -> attribute of ModelSettings.
    echoes: Mapping[str, str] = field(default_factory=dict)
    absent: Mapping[str, Any] = field(default_factory=dict)  # what transformers assumes for such keys
    # For what no `Key` can say: more settings from config.json and those read so far, and the way back.
    read: Callable[[Mapping[str, Any], Mapping[str, Any]], Mapping[str, Any]] = lambda config, values: {}
    write: Callable[[ModelSettings], Mapping[str, Any]] = lambda model: {}
    spare_heads: Sequence[Modules] = ()  # which a checkpoint may hold though its class has no use for them
    copies: Mapping[str, str] = field(default_factory=dict)  # other names of tied tensors -> their own
    zeros: Sequence[str] = ()  # tensors that our model lacks, so they must be zero
    unused: Sequence[str] = ()  # modules that transformers skips where the settings have no place for them
    masked_activation: str | None = None  # if the masked head does not take the blocks'
    special_ids: Mapping[str, int] = field(default_factory=dict)  # what export needs of the tokenizer
