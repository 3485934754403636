"""ELMo's body: one stack of projected LSTMs that reads forwards, and one that reads backwards."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Bool, Float, Int

from lmscale.models.inputs import embed_tokens
from lmscale.models.layers import dropout, weight
from lmscale.models.product import full_precision, product, transposed_product
from lmscale.models.settings import Execution, ModelSettings
from lmscale.parallel.sharding import constrain

CLIP = 3.0  # of cells and of their projection


class Steps(NamedTuple):
    """What happens at each place, for one direction."""

    resets: Bool[Array, "length batch 1"]  # a text begins here
    reads: Bool[Array, "length batch 1"]  # a word begins here; elsewhere the state stays as it is


def master_gates(logits: Float[Array, "... 2*levels"]) -> tuple[Array, Array]:
    """ON-LSTM's (Shen et al., 2019). The higher a level, the more of it is kept and the less is written."""
    keep, spare = (jax.nn.softmax(half).cumsum(-1) for half in jnp.split(logits, 2, axis=-1))
    return keep, 1 - spare


def _cell(gates: Float[Array, "batch gates"], cells: Float[Array, "batch cells"]) -> tuple[Array, Array]:
    """The new cells, and what they show. Gates beyond the usual four are master gates."""
    count = cells.shape[-1]
    write, keep, new, show, masters = jnp.split(gates, [count, 2 * count, 3 * count, 4 * count], axis=-1)
    write, keep = jax.nn.sigmoid(write), jax.nn.sigmoid(keep + 1)
    if masters.size:
        kept, written = (gate.repeat(count // gate.shape[-1], axis=-1) for gate in master_gates(masters))
        both = kept * written
        write, keep = written - both * (1 - write), kept - both * (1 - keep)
    cells = jnp.clip(keep * cells + write * jnp.tanh(new), -CLIP, CLIP)
    return cells, jax.nn.sigmoid(show) * jnp.tanh(cells)


def _scan(
    backward: bool, gates: Array, offsets: Array, recurrent: Array, projection: Array, steps: Steps
) -> tuple[Array, tuple[Array, Array]]:
    """The states, and what each of the two matrices was multiplied by. `offsets` are added to the projections."""

    def step(before: tuple[Array, Array], inputs: Any) -> tuple[tuple[Array, Array], Any]:
        gates, offset, (resets, reads) = inputs
        state, cells = (jnp.where(resets, 0, x) for x in before)
        new_cells, shown = _cell((gates + state @ recurrent).astype(jnp.float32), cells)
        shown = shown.astype(state.dtype)
        new_state = jnp.where(reads, jnp.clip(shown @ projection + offset, -CLIP, CLIP), state)
        return (new_state, jnp.where(reads, new_cells, cells)), (new_state, (state, shown))

    start = jnp.zeros_like(offsets[0]), jnp.zeros((gates.shape[1], len(projection)), jnp.float32)
    return jax.lax.scan(step, start, (gates, offsets, steps), reverse=backward)[1]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def recur(
    backward: bool,
    gates: Float[Array, "length batch gates"],
    recurrent: Array,
    projection: Array,
    steps: Steps,
) -> Float[Array, "length batch half"]:
    """Each matrix's gradient is one large product after the loop, not a small one at each of its steps."""
    return _forward(backward, gates, recurrent, projection, steps)[0]


def _forward(
    backward: bool, gates: Array, recurrent: Array, projection: Array, steps: Steps
) -> tuple[Array, Any]:
    zeros = jnp.zeros((*gates.shape[:2], len(recurrent)), gates.dtype)
    run = functools.partial(_scan, backward, recurrent=recurrent, projection=projection, steps=steps)
    states, pull, factors = jax.vjp(run, gates, zeros, has_aux=True)
    return states, (pull, factors)


def _backward(_: bool, kept: Any, gradient: Array) -> tuple[Any, ...]:
    pull, factors = kept
    with full_precision(gradient.dtype):
        of_results = pull(gradient)
        of_matrices = [
            transposed_product(*(x.reshape(-1, x.shape[-1]) for x in pair))
            for pair in zip(factors, of_results, strict=True)
        ]
    return of_results[0], *of_matrices, None


recur.defvjp(_forward, _backward)


class Kernels(nn.Module):
    """One matrix of every layer, stacked as a transformer's are, so that the optimizers treat them alike."""

    shape: tuple[int, int, int]
    axes: tuple[str, str]

    @nn.compact
    def __call__(self) -> Array:
        return weight(self, "kernel", self.shape, ("layers", *self.axes), self.shape[1] ** -0.5)


class Direction(nn.Module):
    model: ModelSettings
    execution: Execution
    backward: bool

    @nn.compact
    def __call__(self, x: Float[Array, "length batch half"], steps: Steps, key: Array | None) -> list[Array]:
        model, half = self.model, self.model.embedding_dim
        widening = (model.layers, half, model.lstm_gates)
        stacks = (
            Kernels(widening, ("embed", "mlp"), name="input")(),
            Kernels(widening, ("embed", "mlp"), name="recurrent")(),
            Kernels((model.layers, model.mlp_dim, half), ("mlp", "embed"), name="projection")(),
            weight(self, "bias", (model.layers, model.lstm_gates), ("layers", "mlp"), 0),
        )

        def layer(x: Array, kernel: Array, recurrent: Array, projection: Array, bias: Array) -> Array:
            gates = product(x.reshape(-1, half), kernel).reshape(*x.shape[:2], -1) + bias
            return recur(self.backward, constrain(gates, None, "batch", None), recurrent, projection, steps)

        run = layer if self.execution.remat == "none" else jax.checkpoint(layer)
        states = []
        for index, weights in enumerate(
            zip(*(jnp.unstack(stack.astype(x.dtype)) for stack in stacks), strict=True)
        ):
            dropped = dropout(x, model.dropout, None if key is None else jax.random.fold_in(key, index))
            x = run(dropped, *weights) + (x if index else 0)  # the first layer has no residual connection
            states.append(x)
        return states


class Directions(nn.Module):
    model: ModelSettings
    execution: Execution

    @nn.compact
    def __call__(self, x: Array, edges: Array, starts: Array, key: Array | None) -> list[Array]:
        forward = Steps(edges.T[..., None], starts.T[..., None])
        # Backwards, a text or word begins at the place before the next one's start.
        backward = Steps(*(jnp.roll(flags, -1, axis=0) for flags in forward))
        keys = [None] * 2 if key is None else jax.random.split(key)
        halves = (
            Direction(self.model, self.execution, False, name="forward")(x.swapaxes(0, 1), forward, keys[0]),
            Direction(self.model, self.execution, True, name="backward")(x.swapaxes(0, 1), backward, keys[1]),
        )
        return [jnp.dstack(pair).swapaxes(0, 1) for pair in zip(*halves, strict=True)]


class TwoWayLSTM(nn.Module):
    """Gives each layer's states, the tokens' own vectors first. A state's first half has read forwards.

    It steps by words, so all bytes of a rare word (see `data.whole_units`) have that word's states.
    """

    model: ModelSettings
    execution: Execution = Execution()

    @nn.compact
    def __call__(
        self,
        tokens: Int[Array, "batch length"],
        segments: Int[Array, "batch length"] | None = None,
        dropout_key: Array | None = None,
    ) -> list[Float[Array, "batch length width"]]:
        precision = self.execution.precision
        edges = jnp.diff(jnp.zeros_like(tokens) if segments is None else segments, axis=1) != 0
        edges = jnp.pad(edges, ((0, 0), (1, 0)), constant_values=True)
        vectors, starts = embed_tokens(self, self.model, tokens, 1.0, precision, edges)
        x = constrain(vectors.astype(precision), "batch", None, None)
        with full_precision(precision):
            states = Directions(self.model, self.execution, name="layers")(x, edges, starts, dropout_key)
        return [jnp.dstack([x, x]), *states]
