"""The small parts of a block. Weights are float32 and are cast to the input's type where they are used."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jaxtyping import Array, Float, Int

from lmscale.models.product import full_precision, product
from lmscale.models.settings import ModelSettings

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "relu": jax.nn.relu,
    "relu_squared": lambda x: jnp.square(jax.nn.relu(x)),
    "silu": jax.nn.silu,
    "tanh": jnp.tanh,
}


class Named(nn.Partitioned):
    """A parameter with logical axis names. Unlike Flax's box, opening it places nothing on a mesh."""

    def unbox(self, apply_constraint: bool = False) -> Array:
        return self.value


def weight(
    module: nn.Module,
    name: str,
    shape: tuple[int, ...],
    axes: tuple[str | None, ...],
    std: float,
    mean: float = 0,
) -> Array:
    def draw() -> Named:
        value = jnp.full(shape, mean, jnp.float32)
        return Named(
            value + std * jax.random.normal(module.make_rng("params"), shape) if std else value, axes
        )

    return cast(Array, module.variable("params", name, draw).value)


def matrix_std(model: ModelSettings, fan_in: int, residual_output: bool) -> float:
    if model.init == "zero_outputs":
        return 0.0 if residual_output else fan_in**-0.5
    depth = 2 * model.layers if residual_output and model.init == "gpt2" else 1
    return 0.02 / (depth * model.mup_ratio) ** 0.5


class Projection(nn.Module):
    model: ModelSettings
    features: int
    axes: tuple[str, str]

    def __call__(self, x: Float[Array, "... inputs"]) -> Float[Array, "... features"]:
        return project_together(x, [self])[0]

    @nn.compact
    def weights(self, inputs: int) -> tuple[Array, Array | None, tuple[Array, Array] | None]:
        std = matrix_std(self.model, inputs, residual_output=self.axes[1] == "embed")
        kernel = weight(self, "kernel", (inputs, self.features), self.axes, std)
        biased = self.model.attention_bias if "heads" in self.axes else self.model.bias
        bias = weight(self, "bias", (self.features,), self.axes[1:], 0) if biased else None
        if not (rank := self.model.lora_rank):
            return kernel, bias, None
        down = weight(self, "lora_down", (inputs, rank), (self.axes[0], None), (3 * inputs) ** -0.5)
        up = weight(self, "lora_up", (rank, self.features), (None, self.axes[1]), 0)
        return kernel, bias, (down, up * self.model.lora_scale)


def project_together(x: Float[Array, "... inputs"], projections: Sequence[Projection]) -> list[Array]:
    """As one matrix product."""
    kernels, biases, updates = zip(
        *(projection.weights(x.shape[-1]) for projection in projections), strict=True
    )
    flat = x.reshape(-1, x.shape[-1])
    y = product(flat, jnp.concatenate([kernel.astype(x.dtype) for kernel in kernels], axis=1))
    if biases[0] is not None:
        y += jnp.concatenate(biases).astype(x.dtype)
    if updates[0] is not None:
        low_rank = [product(product(flat, a.astype(x.dtype)), b.astype(x.dtype)) for a, b in updates]
        y += jnp.concatenate(low_rank, axis=1)
    ends = np.cumsum([projection.features for projection in projections])
    return jnp.split(y.reshape(*x.shape[:-1], -1), ends[:-1], axis=-1)


class Dense(nn.Module):
    """A small layer outside the blocks' projections: always biased, never adapted or sharded."""

    features: int
    std: float = 0.02

    @nn.compact
    def __call__(self, x: Float[Array, "... inputs"]) -> Float[Array, "... features"]:
        kernel = weight(self, "kernel", (x.shape[-1], self.features), (None, None), self.std)
        bias = weight(self, "bias", (self.features,), (None,), 0)
        with full_precision(x.dtype):
            y = product(x.reshape(-1, x.shape[-1]), kernel.astype(x.dtype)) + bias.astype(x.dtype)
        return y.reshape(*x.shape[:-1], self.features)


class Norm(nn.Module):
    kind: str
    epsilon: float

    @nn.compact
    def __call__(self, x: Float[Array, "... width"]) -> Float[Array, "... width"]:
        y = x.astype(jnp.float32)
        if self.kind == "layer":
            y -= y.mean(-1, keepdims=True)
        y *= jax.lax.rsqrt(jnp.square(y).mean(-1, keepdims=True) + self.epsilon)
        y *= weight(self, "scale", x.shape[-1:], (None,), 0, mean=1)
        if self.kind == "layer":
            y += weight(self, "bias", x.shape[-1:], (None,), 0)
        return y.astype(x.dtype)


def rotary_angles(model: ModelSettings, positions: Int[Array, "batch length"]) -> tuple[Array, Array]:
    """Cosines and sines, shaped to multiply (batch, length, heads, dim). Unrotated values have angle zero."""
    half, index = model.rotary_dim // 2, np.arange(model.head_dim)
    frequencies = jnp.append(1 / model.rotary_base ** (jnp.arange(half) / half), 0)
    angles = positions[:, :, None, None] * frequencies
    # Spread by a product, which XLA computes once. After a tiling it redoes the trigonometry wherever it is used.
    spread = np.eye(half + 1, dtype=np.float32)[:, np.where(index < 2 * half, index % half, half)]
    cos, sin = jnp.matmul(jnp.stack([jnp.cos(angles), jnp.sin(angles)]), spread, precision="highest")
    return cos, sin


def rotate(x: Float[Array, "batch length heads dim"], cos: Array, sin: Array, rotary_dim: int) -> Array:
    """Pairs value i with value i + rotary_dim / 2, as GPT-NeoX and Llama do."""
    dim, half = x.shape[-1], rotary_dim // 2
    # A product with a signed permutation is exact, and several times faster than slicing and joining halves.
    partner = np.eye(dim, k=half) * (np.arange(dim) < rotary_dim)
    partners = x @ (partner - partner.T).astype(x.dtype)
    return (x * cos + partners * sin).astype(x.dtype)


def sinusoids(positions: Int[Array, "..."], width: int) -> Float[Array, "... width"]:
    """All the sines, then all the cosines."""
    angles = positions[..., None] * 10_000 ** (-np.arange(0, width, 2, dtype=np.float32) / width)
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)


def dropout(x: Array, rate: float, key: Array | None) -> Array:
    if key is None or not rate:
        return x
    return jnp.where(_random_bits(key, x.shape) >= np.uint32(rate * 2**32), x / (1 - rate), 0)


def _random_bits(key: Array, shape: tuple[int, ...]) -> Array:
    """A keyed hash of each element's index, with MurmurHash3's constants: a tenth of the work of JAX's generator."""
    offset, salt = jax.random.bits(key, (2,), jnp.uint32)
    bits = offset
    for axis in range(len(shape)):
        stride = math.prod(shape[axis + 1 :]) * 0x9E3779B1 % 2**32
        bits += jax.lax.broadcasted_iota(jnp.uint32, shape, axis) * np.uint32(stride)
    bits = (bits ^ bits >> 16 ^ salt) * np.uint32(0x85EBCA6B)
    bits = (bits ^ bits >> 13) * np.uint32(0xC2B2AE35)
    return bits ^ bits >> 16
