"""The model that a run starts from, or learns from: any MODEL, read once however many runs use it."""

import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from etils import epath

from lmscale.data.tokenizer import Tokenizer
from lmscale.jobs.configuring.fields import Flat, flatten
from lmscale.loading import Source, find_model
from lmscale.models.parts import Trained, split
from lmscale.models.settings import ModelSettings
from lmscale.models.transformer import Params
from lmscale.models.weights import Weights
from lmscale.objectives.base import Variables
from lmscale.training.checkpoints import checksum


@dataclass(frozen=True, eq=False)
class Base:
    source: Source

    @property
    def model(self) -> ModelSettings:
        return self.source.model

    @property
    def tokenizer(self) -> Tokenizer:
        return self.source.tokenizer

    @property
    def defaults(self) -> Flat:
        """Its shape, as the lowest layer of a run's settings."""
        return flatten({"model": dataclasses.asdict(self.model)})

    @property
    def weights(self) -> Weights:
        """In host memory."""
        return _read(self)

    @functools.cached_property
    def record(self) -> dict[str, Any]:
        """By which a run that leaves it frozen finds it again, and knows it."""
        return {"origin": self.source.origin, "checksum": checksum(self.weights.params)}

    @functools.cached_property
    def fingerprint(self) -> list[Any]:
        """The same wherever it lies, and in every release."""
        return [self.record["checksum"], checksum(self.weights.heads), self.tokenizer.vocab_size]

    def starting_values(self, trained: Trained, heads: Mapping[str, Params]) -> Variables:
        """Its body, cut as `parts.split` cuts it, with those of its heads that the run keeps."""
        return Variables(*split({**self.weights.params, "heads": dict(heads)}, trained))


def find_base(model: str) -> Base:
    # A run's folder may gain a checkpoint while this process lives, as the stages of a chain do.
    folder = epath.Path(model).expanduser()
    patterns = ("*.safetensors", "checkpoints/*", "best/*", "*/checkpoints/*")
    paths = (
        [path for pattern in patterns for path in folder.glob(pattern)] if model and folder.is_dir() else []
    )
    return _found(model, tuple(sorted((str(path), path.stat().mtime) for path in paths)))


@functools.lru_cache(maxsize=64)
def _found(model: str, state: tuple[Any, ...]) -> Base:
    return Base(find_model(model))


@functools.lru_cache(maxsize=2)
def _read(base: Base) -> Weights:
    weights = base.source.read_weights(None)
    params, heads = jax.tree.map(np.asarray, (weights.params, weights.heads))
    return dataclasses.replace(weights, params=params, heads=heads)
