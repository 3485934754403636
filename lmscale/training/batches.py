"""Numbered rows to arrays on the devices. Each host reads only the rows that its own devices compute."""

import collections
import functools
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import jax
import numpy as np
from jax.sharding import NamedSharding

from lmscale.data.corpus import PADDING
from lmscale.objectives.base import Batch

T = TypeVar("T")


@dataclass(frozen=True)
class Feeder:
    read: Callable[[np.ndarray], np.ndarray]  # row numbers to rows of tokens
    make_batch: Callable[[np.ndarray], Batch]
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
        flat = numbers.ravel()
        rows = self.read(np.maximum(flat, 0))
        rows[flat == PADDING] = PADDING
        return {name: array.reshape(*numbers.shape, -1) for name, array in self.make_batch(rows).items()}


@functools.lru_cache(maxsize=64)
def _places(sharding: NamedSharding, layout: tuple[int, int]) -> dict[jax.Device, tuple[int, int]]:
    """The span of rows that each of this host's devices holds."""
    indices = sharding.addressable_devices_indices_map(layout)
    return {device: index[1].indices(layout[1])[:2] for device, index in indices.items() if index}


def most_documents_in_a_row(offsets: np.ndarray, length: int) -> int:
    """An upper bound, rounded to a power of two, given where a stream's documents start."""
    block, most = 2**22, 1
    for start in range(0, len(offsets), block):
        rows = offsets[start : start + block + length] // length
        most = max(most, int(np.unique(rows, return_counts=True)[1].max()) + 1)
    return min(length, 1 << (most - 1).bit_length())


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
