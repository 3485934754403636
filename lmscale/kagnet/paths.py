"""Paths of up to three edges between two concepts, at a cost that hubs cannot blow up."""

from typing import NamedTuple

import numpy as np

from lmscale.kagnet.triples import Triples

EDGES = 3
NONE = -1  # fills a shorter path up at its end


class Paths(NamedTuple):
    concepts: np.ndarray  # (n, EDGES + 1)
    relations: np.ndarray  # (n, EDGES): twice the relation's id, and one more against its direction
    scores: np.ndarray  # the product of the triples' confidences

    def where(self, chosen: np.ndarray) -> "Paths":
        return Paths(*(x[chosen] for x in self))

    @classmethod
    def joined(cls, parts: list["Paths"]) -> "Paths":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


class Graph:
    """Every triple is an edge in both directions. A concept's edges lie together, ordered by their far end."""

    def __init__(self, triples: Triples, confidences: np.ndarray) -> None:
        heads, relations, tails = triples.ids.T
        starts, ends = np.concatenate([heads, tails]), np.concatenate([tails, heads])
        order = np.lexsort([ends, starts])
        self._ends, self._confidences = ends[order], np.tile(confidences, 2)[order]
        self._relations = np.concatenate([2 * relations, 2 * relations + 1])[order]
        self.degrees = np.bincount(starts, minlength=len(triples.concepts))
        self._first = np.cumsum(self.degrees) - self.degrees
        self._best_first = np.lexsort([-self._confidences, starts[order]])

    def neighbours(self, concept: int) -> np.ndarray:
        return self._ends[self._first[concept] :][: self.degrees[concept]]

    def approaches(self, goal: int, fanout: int) -> Paths:
        """The paths of no edge and of one that end at `goal`, and at most fanout² of two, by where they start."""
        there = Paths(np.array([[goal] + [NONE] * EDGES]), np.full((1, EDGES), NONE), np.ones(1))
        near = self._longer(there, len(self._ends))
        far = self._longer(near.where(np.arange(len(near.scores)) < fanout), fanout)
        paths = Paths.joined([there, near, far.where(far.concepts[:, 0] != goal)])
        return paths.where(np.argsort(paths.concepts[:, 0], kind="stable"))

    def paths_from(self, start: int, approaches: Paths) -> Paths:
        """Those that go on with one of the approaches and visit no concept twice, best first."""
        starts, neighbours = approaches.concepts[:, 0], self.neighbours(start)
        first = np.searchsorted(starts, neighbours)
        edges, which = _ranges(first, np.searchsorted(starts, neighbours, "right") - first)
        rest, edges = approaches.where(which), self._first[start] + edges
        paths = _prepended(rest, np.full(len(edges), start), self._relations[edges], self._confidences[edges])
        paths = paths.where((rest.concepts != start).all(1))
        return paths.where(np.argsort(-paths.scores, kind="stable"))

    def _longer(self, paths: Paths, fanout: int) -> Paths:
        """By an edge at the front, most confident first."""
        starts = paths.concepts[:, 0]
        which, places = _ranges(self._first[starts], np.minimum(self.degrees[starts], fanout))
        edges = self._best_first[places]
        return _prepended(
            paths.where(which), self._ends[edges], self._relations[edges] ^ 1, self._confidences[edges]
        )


def _prepended(paths: Paths, concepts: np.ndarray, relations: np.ndarray, confidences: np.ndarray) -> Paths:
    return Paths(
        np.column_stack([concepts, paths.concepts[:, :-1]]),
        np.column_stack([relations, paths.relations[:, :-1]]),
        paths.scores * confidences,
    )


def _ranges(starts: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For all the ranges' members: which range it is in, and its value."""
    which = np.repeat(np.arange(len(starts)), sizes)
    return which, np.arange(len(which)) + (starts - np.cumsum(sizes) + sizes)[which]
