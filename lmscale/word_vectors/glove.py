"""GloVe (Pennington et al., 2014): weighted least squares on the logarithms of co-occurrences."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from lmscale.objectives.base import Batch, Tally, Variables
from lmscale.parallel.sharding import constrain
from lmscale.word_vectors import damping
from lmscale.word_vectors.damping import take
from lmscale.word_vectors.settings import VectorSettings

# Which table each index of a cell reads. A row ends with its bias.
TABLES = {"inputs": "word", "outputs": "context"}


def weight(counts: Any, settings: VectorSettings) -> Any:
    """The paper's f, in NumPy or JAX. A count of zero is padding."""
    return (counts / settings.full_count).clip(max=1) ** settings.count_power * (counts > 0)


@dataclass(frozen=True)
class Glove:
    """A batch has the fields of `cooccurrence.CELL`."""

    settings: VectorSettings
    vocabulary: int

    def init(self, key: Array) -> Variables:
        shape = self.settings.shapes(self.vocabulary)["inputs"]
        values = (jax.random.uniform(key, (2, *shape)) - 0.5) / self.settings.width
        params = dict(zip(TABLES, values, strict=True))
        return Variables(params, carried=jax.tree.map(jnp.ones_like, params))  # AdaGrad's sums of squares

    def update(
        self, variables: Variables, batch: Batch, rate: Array, key: Array
    ) -> tuple[Variables, dict[str, Array]]:
        def in_chunks(x: Array) -> Array:
            size = min(self.settings.at_once, x.size)
            return jnp.pad(constrain(x, None, None, None).ravel(), (0, -x.size % size)).reshape(-1, size)

        chunks = jax.tree.map(in_chunks, batch)
        variables, losses = jax.lax.scan(
            lambda now, cells: self._descend(now, cells, rate), variables, chunks
        )
        return variables, {"loss": losses.sum() / jnp.maximum((chunks["count"] > 0).sum(), 1)}

    def held_out(self, variables: Variables, batch: Batch) -> dict[str, Tally]:
        errors = self._errors(self._rows(variables, batch), batch)
        losses = weight(batch["count"], self.settings) * jnp.square(errors)
        return {"val_loss": Tally(losses.sum(-1), (batch["count"] > 0).sum(-1))}

    def _rows(self, variables: Variables, cells: Batch) -> list[Array]:
        return [take(variables.params[name], cells[index]) for name, index in TABLES.items()]

    def _errors(self, rows: list[Array], cells: Batch) -> Array:
        words, contexts = rows
        predicted = (words * self._bias_as_one(contexts)).sum(-1) + contexts[..., -1]
        return predicted - jnp.log(jnp.where(cells["count"] > 0, cells["count"], 1))

    def _bias_as_one(self, rows: Array) -> Array:
        """The gradient of a prediction by the other row."""
        return jnp.where(jnp.arange(rows.shape[-1]) < self.settings.width, rows, 1)

    def _descend(self, variables: Variables, cells: Batch, rate: Array) -> tuple[Variables, Array]:
        rows = self._rows(variables, cells)
        errors, weights = self._errors(rows, cells), weight(cells["count"], self.settings)
        params, squares = {}, {}
        for (name, index), other in zip(TABLES.items(), map(self._bias_as_one, reversed(rows)), strict=True):
            ids, changes = cells[index], -(rate * weights * errors)[:, None] * other
            # A load of one corrects the whole error.
            totals = damping.add_loads(damping.no_loads(), ids, rate * weights * jnp.square(other).sum(-1))
            # As in GloVe's code, the squares are those of the gradient times the rate.
            squares[name] = variables.carried[name].at[ids].add(jnp.square(changes))
            adapted = changes * jax.lax.rsqrt(take(squares[name], ids))
            params[name] = damping.add_damped(variables.params[name], ids, adapted, totals)
        return Variables(params, carried=squares), (weights * jnp.square(errors)).sum()
