"""The loss of every encoder-decoder: predict each target token from its source and the tokens before it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from numpy.typing import ArrayLike

from lmscale.data.framing import Frame
from lmscale.models.attention import Visibility
from lmscale.models.block import Source
from lmscale.models.settings import Execution, ModelSettings
from lmscale.models.transformer import Params, encode, encoder_params, init_params, output_table
from lmscale.objectives.base import Batch, Tally, Term, Variables
from lmscale.objectives.cross_entropy import IGNORED, chunk_tokens, row_losses, summed_cross_entropy
from lmscale.parallel.sharding import constrain


class Pair(NamedTuple):
    source: np.ndarray
    inputs: np.ndarray  # of the decoder
    targets: np.ndarray  # one for each input, or IGNORED
    first_position: int = 0  # of the inputs

    @classmethod
    def of(cls, frame: Frame, source: ArrayLike, target: ArrayLike) -> "Pair":
        """From the ids of two plain texts. Each side grows by at most `frame.overhead`."""
        written = frame.target(target)
        targets = written[1:].copy()
        targets[: len(frame.decoder_start) - 1] = IGNORED
        return cls(frame.source(source), written[:-1], targets)


def pair_rows(packs: Sequence[Sequence[Pair]], source_length: int, target_length: int) -> Batch:
    """A row for each pack, in which a pair sees only itself. Segment 0 is padding; an empty pack scores nothing."""

    def side(length: int) -> dict[str, np.ndarray]:
        return {
            name: np.zeros((len(packs), length), np.int32) for name in ("tokens", "positions", "segments")
        }

    def place(
        rows: dict[str, np.ndarray], row: int, start: int, segment: int, ids: np.ndarray, first: int
    ) -> int:
        span = row, slice(start, start + len(ids))
        rows["tokens"][span], rows["segments"][span] = ids, segment
        rows["positions"][span] = np.arange(first, first + len(ids))
        return start + len(ids)

    source, decoder = side(source_length), side(target_length)
    targets = np.full((len(packs), target_length), IGNORED, np.int32)
    for row, pack in enumerate(packs):
        read = written = 0
        for segment, pair in enumerate(pack, 1):
            targets[row, written : written + len(pair.targets)] = pair.targets
            read = place(source, row, read, segment, pair.source, 0)
            written = place(decoder, row, written, segment, pair.inputs, pair.first_position)
    return {"source": source, **decoder, "targets": targets}


def decoder_states(
    model: ModelSettings, execution: Execution, params: Params, rows: Batch, key: Array | None = None
) -> Float[Array, "batch target_length width"]:
    """Of rows from `pair_rows`. `key` turns dropout on."""
    keys = (None, None) if key is None else jax.random.split(key)
    states, _ = encode(model.encoder, execution, encoder_params(params), rows["source"], keys[0])
    own = Visibility(causal=False, segments=rows["segments"], key_segments=rows["source"]["segments"])
    return encode(model, execution, params, rows, keys[1], source=Source(states, own))[0]


@dataclass(frozen=True)
class Seq2Seq:
    model: ModelSettings
    execution: Execution
    live_vocab: int
    label_smoothing: float = 0.0  # the share of each target that is spread evenly over the vocabulary

    def init(self, key: Array) -> Variables:
        return Variables(init_params(self.model, key))

    def terms(self, variables: Variables, batch: Batch, key: Array) -> tuple[dict[str, Term], None]:
        hidden = decoder_states(self.model, self.execution, variables.params, batch, key)
        count = jnp.sum(batch["targets"] != IGNORED)
        terms = {"target": Term(summed_cross_entropy(hidden, *self._output(variables, batch)), count)}
        if self.label_smoothing:
            terms["smoothing"] = Term(self._margin(hidden, variables, batch), count, self.label_smoothing)
        return terms, None

    def held_out(self, variables: Variables, batch: Batch) -> dict[str, Tally]:
        hidden = decoder_states(self.model, self.execution, variables.params, batch).astype(jnp.float32)
        losses = row_losses(hidden, *self._output(variables, batch))
        return {"val_loss": Tally(losses, jnp.sum(batch["targets"] != IGNORED, axis=1))}

    def _margin(self, hidden: Array, variables: Variables, batch: Batch) -> Array:
        """The targets' logits less the mean logit: all that smoothing adds to the loss. It needs no softmax."""
        table, targets = output_table(variables.params), batch["targets"]
        mean = jnp.mean(table, axis=0, where=(jnp.arange(len(table)) < self.live_vocab)[:, None])
        margins = (hidden * (constrain(table, "vocab", None)[jnp.maximum(targets, 0)] - mean)).sum(-1)
        return jnp.where(targets != IGNORED, margins, 0).sum()

    def _output(self, variables: Variables, batch: Batch) -> tuple[Array, Array, int, int]:
        chunk = chunk_tokens(self.execution.platform, self.model.padded_vocab)
        return output_table(variables.params), batch["targets"], self.live_vocab, chunk
