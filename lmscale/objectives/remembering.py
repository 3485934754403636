"""What objectives with Transformer-XL's memory share: each layer also attends to its inputs from earlier rows."""

import abc
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from lmscale.models.attention import Visibility
from lmscale.models.layers import Named
from lmscale.models.settings import Execution, ModelSettings
from lmscale.models.transformer import Params, QueryStream, Transformer
from lmscale.objectives.base import Batch, Tally, Term, Variables
from lmscale.objectives.cross_entropy import IGNORED, chunk_tokens, row_losses, summed_cross_entropy
from lmscale.parallel.sharding import constrain


class Memory(NamedTuple):
    states: Float[Array, "rows layers slots width"]  # the latest last
    filled: Bool[Array, "rows slots"]  # the slots that the next row may see


class Prediction(NamedTuple):
    hidden: Float[Array, "rows targets width"]
    table: Float[Array, "padded_vocab width"]
    memory: Memory | None


@dataclass(frozen=True)
class Remembering(abc.ABC):
    """A batch has "tokens", "targets" and "segments", of which segment 0 continues what is remembered.

    The carried tree has a memory for each lane (see `Stretches`), so it is the same however a step's rows are cut
    into passes and devices. A memory is used only at the place where it left off: not by a new stretch, nor after an
    update that was skipped. Held-out batches have a further axis, the rows of a stretch.
    """

    model: ModelSettings
    execution: Execution
    live_vocab: int
    lanes: int

    @abc.abstractmethod
    def init_params(self, key: Array) -> Params: ...

    @abc.abstractmethod
    def predict(
        self, params: Params, batch: Batch, memory: Memory | None, key: Array | None
    ) -> Prediction: ...

    def init(self, key: Array) -> Variables:
        if not (memory := self._empty(self.lanes)):
            return Variables(self.init_params(key))
        # Every device holds a slice of every lane, so fetching any lanes is one exchange of just their size.
        states = Named(memory.states.reshape(*memory.states.shape[:2], -1), (None, None, "batch"))
        carried = {"states": states, "filled": memory.filled, "place": jnp.zeros(self.lanes, jnp.int32)}
        return Variables(self.init_params(key), carried=carried)

    def terms(self, variables: Variables, batch: Batch, key: Array) -> tuple[dict[str, Term], Any]:
        carried = variables.carried
        hidden, table, memory = self.predict(
            variables.params, batch, carried and self._recall(carried, batch), key
        )
        loss = summed_cross_entropy(hidden, table, batch["targets"], self.live_vocab, self._chunk)
        term = Term(loss, jnp.sum(batch["targets"] != IGNORED))
        return {"token": term}, memory and self._store(carried, batch, memory)

    def held_out(self, variables: Variables, batch: Batch) -> dict[str, Tally]:
        def one_row(memory: Memory | None, rows: Batch) -> tuple[Memory | None, Array]:
            hidden, table, memory = self.predict(variables.params, rows, memory, None)
            return memory, row_losses(
                hidden.astype(jnp.float32), table, rows["targets"], self.live_vocab, self._chunk
            )

        in_turn = jax.tree.map(lambda x: x.swapaxes(0, 1), batch)
        _, losses = jax.lax.scan(one_row, self._empty(len(batch["tokens"])), in_turn)
        return {"val_loss": Tally(losses.sum(0), jnp.sum(batch["targets"] != IGNORED, axis=(1, 2)))}

    def key_segments(self, batch: Batch, memory: Memory | None) -> Array:
        return (
            jnp.hstack([jnp.where(memory.filled, 0, -1), batch["segments"]]) if memory else batch["segments"]
        )

    def run(
        self,
        params: Params,
        batch: Batch,
        memory: Memory | None,
        key: Array | None,
        visibility: Visibility,
        kept: int,
        queries: QueryStream | None = None,
    ) -> tuple[Array, Memory | None]:
        """The final states, and the memory once the first `kept` tokens have entered it."""
        hidden, trace = Transformer(self.model, self.execution).apply(
            {"params": params},
            batch["tokens"],
            visibility=visibility,
            dropout_key=key,
            types=batch.get("types"),
            memory=memory and memory.states.swapaxes(0, 1),
            queries=queries,
            trace=bool(memory),
        )
        if not memory:
            return hidden, None
        inputs = jnp.stack([trace.embedded, *trace.states[:-1]], axis=1)[:, :, :kept]  # type: ignore[union-attr]
        states = jnp.concatenate([memory.states, jax.lax.stop_gradient(inputs)], axis=2)[:, :, kept:]
        segments = self.key_segments(batch, memory)[:, kept : kept + memory.filled.shape[1]]
        return hidden, Memory(states, segments == segments[:, -1:])

    @property
    def _chunk(self) -> int:
        return chunk_tokens(self.execution.platform, self.model.padded_vocab)

    def _empty(self, rows: int) -> Memory | None:
        if not (slots := self.model.memory):
            return None
        states = jnp.zeros((rows, self.model.layers, slots, self.model.width), self.execution.precision)
        return Memory(states, jnp.zeros((rows, slots), bool))

    def _recall(self, carried: Any, batch: Batch) -> Memory:
        own = jax.tree.map(
            lambda x: jnp.take(x, constrain(batch["lane"], None), axis=0, mode="clip"), carried
        )
        states = constrain(constrain(own["states"], None, None, "batch"), "batch", None, None)
        filled = own["filled"] & (own["place"] == batch["place"])[:, None]
        return Memory(states.reshape(*states.shape[:2], -1, self.model.width), filled)

    def _store(self, carried: Any, batch: Batch, memory: Memory) -> Any:
        """A row of padding has a lane past the last, and so stores nothing."""
        states = constrain(memory.states.reshape(*memory.states.shape[:2], -1), "batch", None, None)
        own = {
            "states": constrain(states, None, None, "batch"),
            "filled": memory.filled,
            "place": batch["next_place"],
        }
        return jax.tree.map(
            lambda old, new: old.at[constrain(batch["lane"], None)].set(new, mode="drop"), carried, own
        )
