"""A model ready for inference, however it was obtained."""

from dataclasses import dataclass, field
from typing import Any, Literal

from lmscale.models.settings import ModelSettings


@dataclass(frozen=True)
class Weights:
    model: ModelSettings
    params: dict[str, Any]  # float32, layers stacked, vocabulary padded
    live_vocab: int  # the first rows of the output layer, over which the softmax runs
    precision: Literal["float32", "bfloat16"]  # what it was trained in; float32 for an import
    fingerprint: str  # changes whenever the parameters do
    heads: dict[str, Any] = field(default_factory=dict)  # by name, as in `heads.py`
    labels: tuple[str, ...] = ()  # what the outputs of its "classes" or "tokens" head are called
    decoder_start: tuple[int, ...] = ()  # what an imported decoder is given first; see `Frame`
