"""Many updates of one row at once, without the overshoot that their plain sum would have.

word2vec and GloVe update after every pair, so each update sees the one before. Computed together, those of a
frequent word all correct the same error. Each therefore brings a load, a bound on how far it moves the scores
that caused it, and a row whose loads add up to more than a limit has its updates scaled down to that.
"""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

# Rows share a slot for their loads beyond this many, so the cost does not grow with the table. That only damps more.
SLOTS = 2**17


def no_loads() -> Float[Array, " slots"]:
    return jnp.zeros(SLOTS)


def add_loads(totals: Float[Array, " slots"], rows: Int[Array, "*n"], loads: Float[Array, "*n"]) -> Array:
    return totals.at[rows & (SLOTS - 1)].add(loads, mode="promise_in_bounds", wrap_negative_indices=False)


def add_damped(
    table: Float[Array, "rows width"],
    rows: Int[Array, "*n"],
    changes: Float[Array, "*n width"],
    totals: Float[Array, " slots"],
) -> Array:
    """In place. `totals` are in units of the limit."""
    scale = 1 / jnp.maximum(take(totals, rows & (SLOTS - 1)), 1)
    return table.at[rows].add(
        changes * scale[..., None], mode="promise_in_bounds", wrap_negative_indices=False
    )


def take(table: Array, rows: Int[Array, "*n"]) -> Array:
    return table.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False)
