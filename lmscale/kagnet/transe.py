"""TransE (Bordes et al., 2013): vectors in which head + relation lies near the tail."""

import functools
import logging

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from lmscale.kagnet.triples import Triples
from lmscale.word_vectors import damping

logger = logging.getLogger(__name__)

EPOCHS, MOST_UPDATES = 200, 50_000_000  # the second bounds the time for a large graph
BATCH, RATE, MARGIN = 512, 0.05, 1.0
_CHUNK = 2**16


def train_transe(triples: Triples, width: int) -> dict[str, np.ndarray]:
    """The "concepts" have length one. The seed is fixed, so every run on a graph sees the same paths."""
    logger.info("Training TransE on %s triples.", f"{len(triples.ids):,}")
    steps = -(-min(EPOCHS * len(triples.ids), MOST_UPDATES) // BATCH)
    concepts, relations = _train(triples.ids, steps, len(triples.concepts), len(triples.relations), width)
    return {"concepts": np.asarray(concepts), "relations": np.asarray(relations)}


def confidences(triples: Triples, vectors: dict[str, np.ndarray]) -> np.ndarray:
    """From 0 to 1, by the cosine between the relation and tail - head, as in KagNet's code."""
    parts = []
    for start in range(0, len(triples.ids), _CHUNK):
        heads, relations, tails = triples.ids[start : start + _CHUNK].T
        found, wanted = (
            vectors["concepts"][tails] - vectors["concepts"][heads],
            vectors["relations"][relations],
        )
        lengths = np.linalg.norm(found, axis=1) * np.linalg.norm(wanted, axis=1)
        parts.append((1 + (found * wanted).sum(1) / np.maximum(lengths, 1e-12)) / 2)
    return np.concatenate(parts)


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _train(ids: Array, steps: int, concepts: int, relations: int, width: int) -> tuple[Array, Array]:
    """One table holds the concepts and then the relations."""
    start_key, key = jax.random.split(jax.random.key(0))

    def step(number: Array, table: Array) -> Array:
        bits = jax.random.bits(jax.random.fold_in(key, number), (2, BATCH)) >> 1
        heads, kinds, tails = ids[bits[0] % len(ids)].T
        rows = jnp.stack([heads, tails, (bits[1] % concepts).astype(jnp.int32), concepts + kinds])
        gradients = jax.grad(_loss)(damping.take(table, rows))
        totals = damping.add_loads(damping.no_loads(), rows, jnp.full(rows.shape, 2 * RATE))
        return damping.add_damped(table, rows, -RATE * gradients, totals)

    table = _unit(jax.random.uniform(start_key, (concepts + relations, width), minval=-1))
    table = jax.lax.fori_loop(0, steps, step, table)
    return _unit(table[:concepts]), table[concepts:]


def _loss(rows: Array) -> Array:
    """The random concept stands in for the tail in every second triple, and for the head in the others."""
    (head, tail, other), relation = _unit(rows[:3]), rows[3]
    false = relation + jnp.where(jnp.arange(BATCH)[:, None] % 2, head - other, other - tail)
    return jax.nn.relu(MARGIN + _length(head + relation - tail) - _length(false)).sum()


def _length(x: Array) -> Array:
    return jnp.sqrt(jnp.square(x).sum(-1, keepdims=True) + 1e-12)


def _unit(x: Array) -> Array:
    return x / _length(x)
