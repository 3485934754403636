"""Tokens to vectors: rows of a table, or what a CNN reads in each token's written form.

A form is a row of bytes: a spelling, or a glyph's pixels. The forms lie among the parameters, under "forms", so that
a run needs nothing else to be opened. They take no gradient, and so never change.
"""

from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jaxtyping import Array, Bool, Float, Int

from lmscale.models.layers import Named, weight
from lmscale.models.readers import CharacterCNN, GlyphCNN
from lmscale.models.settings import ModelSettings
from lmscale.parallel.sharding import constrain

# What an encoder-decoder's two halves share.
TOKEN_TABLES = ("embedding", "forms", "reader", "unembedding")
# A spelling is BEGIN, a token's bytes, END and then FILL. No UTF-8 text has these bytes.
SPECIAL, CONTINUES, BEGIN, END, FILL = range(0xFB, 0x100)

_SHIFTS = np.array([0, 8, 16])  # a float32 holds three bytes exactly


class Words(NamedTuple):
    vectors: Float[Array, "batch length width"]
    starts: Bool[Array, "batch length"]  # false where a token only continues a word


def pack_forms(model: ModelSettings, forms: Int[np.ndarray, "tokens bytes"]) -> np.ndarray:
    """As the parameter tree holds them."""
    padded = np.pad(forms, ((0, model.padded_vocab - len(forms)), (0, -model.form_bytes % 3)))
    return (padded.reshape(len(padded), -1, 3) @ (1 << _SHIFTS)).astype(np.float32)


def embed_tokens(
    stack: nn.Module, model: ModelSettings, tokens: Array, std: float, dtype: str, edges: Array | None = None
) -> Words:
    """Also makes the stack's output layer. A table starts at the size `std`; what is read has size 1.

    Given the `edges` at which texts start, a run of bytes is read as one word, and each of them has its vector.
    That shows a token the rest of its word, so only a stack that steps by words may ask for it.
    """
    if model.input == "table":
        table = weight(stack, "embedding", (model.padded_vocab, model.embedding_dim), ("vocab", "embed"), std)
    else:
        table = cast(Array, stack.variable("params", "forms", _random_forms, stack, model).value)
    if not model.tied:
        output_std = 0 if model.init == "zero_outputs" else 0.02
        weight(stack, "unembedding", (model.padded_vocab, model.output_dim), ("vocab", "embed"), output_std)
    rows, starts = constrain(table, "vocab", None)[tokens], jnp.ones(tokens.shape, bool)
    if model.input == "table":
        return Words(rows, starts)
    forms = (rows.astype(jnp.int32)[..., None] >> _SHIFTS & 0xFF).reshape(*tokens.shape, -1)[
        ..., : model.form_bytes
    ]
    if model.input == "characters" and edges is not None:
        starts = edges | (forms[..., 0] != CONTINUES)
        forms = _joined(forms, starts)
    reader = (CharacterCNN if model.input == "characters" else GlyphCNN)(model, name="reader")
    read = reader(forms.reshape(tokens.size, -1), dtype).reshape(*tokens.shape, -1)
    # Otherwise Adam grows the part that all tokens share a hundredfold, and it drowns what tells them apart.
    return Words(jax.nn.standardize(read.astype(jnp.float32), algorithm="stable"), starts)  # type: ignore[call-arg]


def _random_forms(stack: nn.Module, model: ModelSettings) -> Named:
    """They only tell tokens apart. A run starts with those of `data.forms` in their place."""
    shape = (model.padded_vocab, -(-model.form_bytes // 3))
    ascii_only = jax.random.bits(stack.make_rng("params"), shape, jnp.uint32) & 0x7F7F7F
    return Named(ascii_only.astype(jnp.float32), ("vocab", None))


def _joined(spellings: Int[Array, "batch length bytes"], starts: Bool[Array, "batch length"]) -> Array:
    place, column = jnp.arange(starts.shape[1]), jnp.arange(spellings.shape[-1])
    first = jax.lax.cummax(jnp.where(starts, place, 0), axis=1)[..., None]
    last = jax.lax.cummin(jnp.where(jnp.roll(starts, -1, 1), place, len(place)), axis=1, reverse=True)[
        ..., None
    ]
    size = jnp.minimum(last - first + 1, len(column) - 2)
    letters = jax.vmap(lambda row, places: row.take(places, mode="clip"))(
        spellings[..., 1], first + column - 1
    )
    after_begin = jnp.where(column <= size, letters, jnp.where(column == size + 1, END, FILL))
    return jnp.where(last > first, jnp.where(column == 0, BEGIN, after_begin), spellings)
