"""Numbered rows to arrays on the devices. Each host reads only the rows that its own devices compute."""

import collections
import functools
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from lmscale.data.corpus import PADDING
from lmscale.objectives.base import Batch, Variables
from lmscale.training.step import COMPILER_OPTIONS

T = TypeVar("T")


@dataclass(frozen=True)
class Feeder:
    make: Callable[[np.ndarray], Batch]  # row numbers to rows; those numbered PADDING must count for nothing
    sharding: NamedSharding  # of (passes, rows, ...)

    def __call__(self, rows: range, layout: tuple[int, int]) -> Batch:
        numbers = np.full(layout, PADDING, np.int64)
        numbers.flat[: len(rows)] = np.arange(rows.start, rows.stop)
        places = _places(self.sharding, layout)
        parts = {span: self._part(numbers[:, slice(*span)]) for span in set(places.values())}

        def assemble(*pieces: np.ndarray) -> jax.Array:
            shape = (*layout, *pieces[0].shape[2:])
            return jax.make_array_from_single_device_arrays(
                shape, self.sharding, jax.device_put(pieces, tuple(places))
            )

        return jax.tree.map(assemble, *(parts[span] for span in places.values()))

    def _part(self, numbers: np.ndarray) -> Batch:
        return jax.tree.map(lambda x: x.reshape(*numbers.shape, *x.shape[1:]), self.make(numbers.ravel()))


@functools.lru_cache(maxsize=64)
def _places(sharding: NamedSharding, layout: tuple[int, int]) -> dict[jax.Device, tuple[int, int]]:
    """The span of rows that each of this host's devices holds."""
    indices = sharding.addressable_devices_indices_map(layout)
    return {device: index[1].indices(layout[1])[:2] for device, index in indices.items() if index}


def over_rows(
    function: Callable[[Any, Variables, Batch], Any],
    objective: Any,
    variables: Variables,
    feeder: Feeder,
    count: int,
    rows_per_call: int,
    between_calls: Callable[[], None],
) -> Any:
    """`function(objective, variables, batch)` over that many rows, compiled once. Every host gets all results.

    It returns a tree of arrays whose first axis is the rows. Call this under the mesh.
    """
    parts = []
    for start in range(0, count, rows_per_call):
        between_calls()
        batch = feeder(range(start, min(start + rows_per_call, count)), (1, rows_per_call))
        parts.append(
            _compiled(function, feeder.sharding.mesh.devices.flat[0].platform)(objective, variables, batch)
        )
        # One call behind, so that the devices stay busy but never hold more than two results.
        parts[-2:-1] = jax.device_get(parts[-2:-1])
    return jax.tree.map(lambda *pieces: np.concatenate(pieces)[:count], *jax.device_get(parts))


@functools.lru_cache(maxsize=64)
def _compiled(function: Callable[[Any, Variables, Batch], Any], platform: str) -> Callable[..., Any]:
    def on_one_pass(objective: Any, variables: Variables, batch: Batch) -> Any:
        results = function(objective, variables, jax.tree.map(lambda x: x[0], batch))
        return jax.lax.with_sharding_constraint(results, PartitionSpec())

    return jax.jit(on_one_pass, static_argnums=0, compiler_options=COMPILER_OPTIONS.get(platform))


def prefetched(make: Callable[[int], T], steps: Iterable[int], ahead: int = 2) -> Generator[tuple[int, T]]:
    with ThreadPoolExecutor(1, "lmscale-input") as pool:
        queue: collections.deque = collections.deque()
        for step in steps:
            queue.append((step, pool.submit(make, step)))
            if len(queue) > ahead:
                number, batch = queue.popleft()
                yield number, batch.result()
        for number, batch in queue:
            yield number, batch.result()
