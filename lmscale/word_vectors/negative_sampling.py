"""Skip-gram, CBOW and fastText.

A step subsamples its text, closes the gaps and goes through what is left, `at_once` words at a time. A block of
neighbouring words shares its noise words, as in pWord2Vec (Ji et al., 2016), weighted so that the expected loss is
word2vec's. All of a block's pairs are then one small matrix product, and each row is read and written once.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from lmscale.models.product import transposed_product
from lmscale.objectives.base import Batch, Tally, Variables
from lmscale.parallel.sharding import constrain
from lmscale.word_vectors import damping
from lmscale.word_vectors.damping import take
from lmscale.word_vectors.ngrams import TILE, Spelling
from lmscale.word_vectors.settings import VectorSettings
from lmscale.word_vectors.vocabulary import END, RARE

BLOCK = 32
LOAD_LIMIT = 4.0  # in logits


class Text(NamedTuple):
    """Words after subsampling, with room for a window before and after."""

    words: Array
    passages: Array  # equal within a row's part of a document; -1 where there is no word
    size: Array


class Blocks(NamedTuple):
    inputs: Int[Array, "blocks i"]
    targets: Int[Array, "blocks t"]  # the text's words, then the noise
    true: Float[Array, "blocks BLOCK t"]  # the weight of each target as a true one
    noise: Float[Array, "blocks BLOCK t"]
    near: Float[Array, "blocks BLOCK span"]  # which words lie in each centre's window, for CBOW


def sampling_tables(counts: np.ndarray, settings: VectorSettings) -> dict[str, np.ndarray]:
    """Each word's chance to be kept, by the rule of word2vec's code, and the noise's cumulative distribution."""
    ratio = (settings.subsample or 1) * counts.sum() / counts
    cumulative = np.cumsum(counts.astype(np.float64) ** settings.noise_power)
    return {
        "keep": np.minimum(np.sqrt(ratio) + ratio, 1).astype(np.float32),
        "noise": np.round(cumulative / cumulative[-1] * (2**32 - 1)).astype(np.uint32),
    }


@dataclass(frozen=True)
class NegativeSampling:
    """A batch has "words": ids, RARE or END."""

    settings: VectorSettings
    vocabulary: int
    tiles: int = 0  # of fastText's `Spelling`

    @property
    def baseline(self) -> float:
        """The loss of giving every pair the same, best score."""
        k = self.settings.negatives
        return math.log(k + 1) + k * math.log(1 + 1 / k)

    @property
    def flops_per_word(self) -> float:
        """Of the matrix products, for a word that subsampling keeps."""
        cbow = self.settings.name == "cbow"
        return self.settings.width * (6 * (self._true_targets + self._noise_targets) + 4 * self._span * cbow)

    @property
    def _span(self) -> int:
        return BLOCK + 2 * self.settings.window

    @property
    def _true_targets(self) -> int:
        return BLOCK if self.settings.name == "cbow" else self._span

    @property
    def _noise_targets(self) -> int:
        """Enough that no one of them weighs much, and as many more as fill a vector register."""
        least = 3 * self.settings.negatives
        return least + -(self._true_targets + least) % 16

    def init(self, key: Array) -> Variables:
        words, width = self.vocabulary, self.settings.width
        shapes = self.settings.shapes(words)
        params = {
            "inputs": jax.random.uniform(key, shapes["inputs"], minval=-1 / width, maxval=1 / width),
            "outputs": jnp.zeros(shapes["outputs"]),
        }
        frozen = {"keep": jnp.ones(words), "noise": jnp.zeros(words, jnp.uint32)}
        if self.tiles:
            spelling = Spelling(
                *(jnp.zeros(shape, jnp.int32) for shape in ((self.tiles, TILE), words, words))
            )
            frozen |= spelling._asdict()
        return Variables(params, frozen)

    def update(
        self, variables: Variables, batch: Batch, rate: Array, key: Array
    ) -> tuple[Variables, dict[str, Array]]:
        frozen, count = variables.frozen, -(-self.settings.at_once // BLOCK)
        words = constrain(batch["words"], None, None, None)
        text_key, draw_key = jax.random.split(key)
        text = self._text(frozen, words.reshape(-1, words.shape[-1]), count * BLOCK, text_key)
        radii, noise = self._draw(frozen, len(text.words) // BLOCK, draw_key)

        def descend(index: Array, state: tuple[Any, Array]) -> tuple[Any, Array]:
            drawn = (jax.lax.dynamic_slice_in_dim(x, index * count, count) for x in (radii, noise))
            blocks = self._blocks(text, index * count * BLOCK, *drawn)
            params, scores = self._descend(Variables(state[0], frozen), blocks, rate)

            def loss() -> Array:
                sums, counts = _tally(blocks, scores)
                return sums / jnp.maximum(counts, 1)

            # Logarithms are dear, so the logged loss is that of the step's first words alone.
            return params, jax.lax.cond(index == 0, loss, lambda: state[1])

        rounds = -(-text.size // (count * BLOCK))
        params, loss = jax.lax.fori_loop(0, rounds, descend, (variables.params, jnp.float32(0)))
        return Variables(params, frozen), {"loss": loss}

    def held_out(self, variables: Variables, batch: Batch) -> dict[str, Tally]:
        """Subsampled and with noise as in training, but by each row's "seed"."""

        def one(words: Array, seed: Array) -> Tally:
            text_key, draw_key = jax.random.split(jax.random.key(seed))
            text = self._text(variables.frozen, words[None], BLOCK, text_key)
            drawn = self._draw(variables.frozen, -(-len(words) // BLOCK), draw_key)
            blocks = self._blocks(text, jnp.int32(0), *drawn)
            return _tally(blocks, self._forward(variables, blocks)[2])

        rows = constrain(batch["words"], None, None), constrain(batch["seed"], None)
        return {"val_loss": jax.lax.map(lambda row: one(*row), rows)}

    def _text(self, frozen: Any, rows: Int[Array, "rows length"], multiple: int, key: Array) -> Text:
        words, window = rows.ravel(), self.settings.window
        passages = jnp.cumsum((rows == END).at[:, 0].set(True).ravel())
        chances = take(frozen["keep"], jnp.maximum(words, 0))
        kept = (words != END) & (words != RARE) & (jax.random.uniform(key, words.shape) < chances)
        size = len(words) + -len(words) % multiple + 2 * window
        ranks = jnp.cumsum(kept)
        places = jnp.where(kept, ranks + window - 1, size)
        return Text(
            jnp.zeros(size, jnp.int32).at[places].set(words, mode="drop"),
            jnp.full(size, -1).at[places].set(passages, mode="drop"),
            ranks[-1],
        )

    def _draw(self, frozen: Any, blocks: int, key: Array) -> tuple[Array, Array]:
        """Each centre's radius, and each block's noise words."""
        bits = jax.random.bits(key, (blocks, BLOCK + self._noise_targets))
        radii = (bits[:, :BLOCK] % self.settings.window + 1).astype(jnp.int32)
        return radii, jnp.searchsorted(frozen["noise"], bits[:, BLOCK:]).astype(jnp.int32)

    def _blocks(self, text: Text, start: Array, radii: Array, noise: Array) -> Blocks:
        window, columns = self.settings.window, self._true_targets + self._noise_targets
        cbow = self.settings.name == "cbow"
        # Columns past the span are out of every radius. Padding the result instead would be slow.
        offsets = np.arange(self._span if cbow else columns)
        places = start + BLOCK * jnp.arange(len(radii))[:, None] + np.minimum(offsets, self._span - 1)
        words, passages = take(text.words, places[:, : self._span]), take(text.passages, places)
        centres, own = words[:, window:-window], passages[:, window : window + BLOCK, None]
        distances = np.abs(offsets - window - np.arange(BLOCK)[:, None])
        near = (distances > 0) & (distances <= radii[..., None]) & (passages[:, None] == own) & (own >= 0)
        near = near.astype(jnp.float32)
        pairs = near.sum(-1, keepdims=True)
        if cbow:
            pairs = jnp.minimum(pairs, 1)
            inputs, targets, true = words, centres, np.eye(BLOCK, columns) * pairs
        else:
            inputs, targets, true = centres, words, near
        shares = (np.arange(columns) >= self._true_targets) * self.settings.negatives / self._noise_targets
        return Blocks(inputs, jnp.concatenate([targets, noise], 1), jnp.asarray(true), pairs * shares, near)

    def _forward(self, variables: Variables, blocks: Blocks) -> tuple[Array, Array, Array]:
        """What predicts, what is predicted, and the scores of all their pairs."""
        table, inputs = variables.params["inputs"], blocks.inputs
        if self.tiles:
            hidden = _spelling(variables).means(table, inputs.ravel()).reshape(*inputs.shape, -1)
        else:
            hidden = take(table, inputs)
        if self.settings.name == "cbow":
            hidden = blocks.near / jnp.maximum(blocks.near.sum(-1, keepdims=True), 1) @ hidden
        outputs = take(variables.params["outputs"], blocks.targets)
        return hidden, outputs, jnp.einsum("bid,btd->bit", hidden, outputs)

    def _descend(self, variables: Variables, blocks: Blocks, rate: Array) -> tuple[dict[str, Array], Array]:
        """The new tables, and the scores before."""
        hidden, outputs, scores = self._forward(variables, blocks)
        errors = rate * (blocks.true - (blocks.true + blocks.noise) * jax.nn.sigmoid(scores))
        changes, output_changes = errors @ outputs, transposed_product(errors, hidden)
        # An error's size also bounds its curvature, σ(1 - σ).
        sizes = jnp.abs(errors) / LOAD_LIMIT
        loads = (sizes * jnp.square(outputs).sum(-1)[:, None]).sum(2)
        output_loads = (sizes * jnp.square(hidden).sum(-1)[..., None]).sum(1)
        if self.settings.name == "cbow":
            # As in word2vec's code, each word of the context gets the whole change of their mean.
            changes = transposed_product(blocks.near, changes)
            loads = (blocks.near * loads[..., None]).sum(1)

        def add(name: str, rows: Array, changes: Array, loads: Array) -> Array:
            table, rows, loads = variables.params[name], rows.ravel(), loads.ravel()
            changes = changes.reshape(len(rows), -1)
            if self.tiles and name == "inputs":
                return _spelling(variables).add(table, rows, changes, loads)
            return damping.add_damped(
                table, rows, changes, damping.add_loads(damping.no_loads(), rows, loads)
            )

        return {
            "inputs": add("inputs", blocks.inputs, changes, loads),
            "outputs": add("outputs", blocks.targets, output_changes, output_loads),
        }, scores


def _tally(blocks: Blocks, scores: Array) -> Tally:
    losses = (blocks.true + blocks.noise) * jax.nn.softplus(scores) - blocks.true * scores
    return Tally(losses.sum(), blocks.true.sum())


def _spelling(variables: Variables) -> Spelling:
    return Spelling(*(variables.frozen[name] for name in Spelling._fields))
