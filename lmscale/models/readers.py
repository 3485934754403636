"""Convolutional networks that read a token's written form: ELMo's over its spelling, and Liu's over its glyph."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jaxtyping import Array, Float, Int

from lmscale.models.layers import Dense, weight
from lmscale.models.product import full_precision, product
from lmscale.models.settings import (
    CHARACTER_DIM,
    GLYPH_CHANNELS,
    GLYPH_DIM,
    GLYPH_SIDE,
    HIGHWAYS,
    ModelSettings,
)


def _dense(x: Array, features: int, name: str, gain: float = 1.0) -> Array:
    return Dense(features, (gain / x.shape[-1]) ** 0.5, name=name)(x)


class CharacterCNN(nn.Module):
    model: ModelSettings

    @nn.compact
    def __call__(
        self, spellings: Int[Array, "tokens word_length"], dtype: str
    ) -> Float[Array, "tokens width"]:
        table = weight(self, "embedding", (256, CHARACTER_DIM), (None, None), 0.5)
        characters, features = table.astype(dtype)[spellings], []
        for span, count in enumerate(self.model.filter_counts, 1):
            places = spellings.shape[1] - span + 1
            windows = jnp.dstack([characters[:, start : start + places] for start in range(span)])
            features.append(_dense(windows, count, f"filters_{span}").max(1))
        x = jax.nn.relu(jnp.hstack(features))
        for index in range(HIGHWAYS):
            # A highway starts by mostly carrying its input through.
            gate = jax.nn.sigmoid(_dense(x, x.shape[-1], f"gate_{index}") - 2)
            x += gate * (jax.nn.relu(_dense(x, x.shape[-1], f"highway_{index}")) - x)
        return _dense(x, self.model.embedding_dim, "projection")


class Convolution(nn.Module):
    inputs: int
    pooled: bool

    @nn.compact
    def __call__(self, x: Float[Array, "tokens side side channels"]) -> Array:
        std = (2 / (9 * self.inputs)) ** 0.5
        kernel = weight(self, "kernel", (3, 3, self.inputs, GLYPH_CHANNELS), (None,) * 4, std)
        bias = weight(self, "bias", (GLYPH_CHANNELS,), (None,), 0)
        # A grey image stands for three equal colours.
        kernel = kernel.sum(2, keepdims=True) if x.shape[-1] == 1 else kernel
        with full_precision(x.dtype):
            y = (_convolve_and_pool if self.pooled else _convolve)(x, kernel.astype(x.dtype))
        return jax.nn.relu(y + bias.astype(x.dtype))


def _convolve(x: Float[Array, "tokens side side channels"], kernel: Array) -> Array:
    span = len(kernel)
    side = x.shape[1] - span + 1
    windows = jnp.concatenate([x[:, i : i + side, j : j + side] for i, j in np.ndindex(span, span)], axis=-1)
    y = product(windows.reshape(-1, windows.shape[-1]), kernel.reshape(windows.shape[-1], -1))
    return y.reshape(len(x), side, side, -1)


def _convolve_and_pool(x: Float[Array, "tokens side side channels"], kernel: Array) -> Array:
    """A pool's four convolutions lie within 2×2 squares of 2×2 pixels. As one over those, they take half the time."""

    def by_squares(grid: Array) -> Array:
        count, half = len(grid), grid.shape[1] // 2
        rows = grid[:, : 2 * half, : 2 * half].reshape(count, half, 2, half, -1)
        return jnp.concatenate(jnp.unstack(rows, axis=2), axis=-1)

    shifted = [jnp.pad(kernel, ((i, 1 - i), (j, 1 - j), (0, 0), (0, 0))) for i, j in np.ndindex(2, 2)]
    kernel = by_squares(jnp.concatenate(shifted, axis=-1)[None]).reshape(2, 2, -1, 4 * GLYPH_CHANNELS)
    y = _convolve(by_squares(x), kernel)
    for _ in range(2):
        first, second = jnp.split(y, 2, axis=-1)
        y = jnp.where(first > second, first, second)
    return y


class GlyphCNN(nn.Module):
    model: ModelSettings

    @nn.compact
    def __call__(self, glyphs: Int[Array, "tokens pixels"], dtype: str) -> Float[Array, "tokens width"]:
        x = (glyphs / 255).astype(dtype).reshape(-1, GLYPH_SIDE, GLYPH_SIDE, 1)
        for index, inputs in enumerate((3, GLYPH_CHANNELS, GLYPH_CHANNELS), 1):
            x = Convolution(inputs, pooled=index < 3, name=f"convolution_{index}")(x)
        x = x.reshape(len(x), -1)
        for name in ("dense_1", "dense_2"):
            x = jax.nn.relu(_dense(x, GLYPH_DIM, name, gain=2))
        return (
            x if self.model.embedding_dim == GLYPH_DIM else _dense(x, self.model.embedding_dim, "projection")
        )
