"""Schema graphs: for each question and candidate, their concepts and the pruned paths between them.

They are arrays of fixed shapes, filled up with NONE, whose first axes are the questions and their candidates.

nodes      concepts: the question's, the candidate's, and then those that only paths visit
links      which of the question's concepts are neighbours, and which of the candidate's
steps      each path's nodes, as places in `nodes`
relations  each path's relations, as in `Paths`
pairs      each path's pair of concepts: the question's place times graph.answer_concepts plus the candidate's
scores     each path's score under TransE
"""

import functools
import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
from etils import epath

from lmscale.data import sources
from lmscale.errors import UserError
from lmscale.kagnet.cache import remembered
from lmscale.kagnet.concepts import Matcher
from lmscale.kagnet.paths import EDGES, NONE, Graph, Paths
from lmscale.kagnet.settings import GraphSettings
from lmscale.kagnet.transe import confidences, train_transe
from lmscale.kagnet.triples import Triples, read_triples

logger = logging.getLogger(__name__)

Schemas = dict[str, np.ndarray]
FEW_PATHS = 3  # a pair with fewer is not pruned


def graph_identity(name: str) -> Any:
    if not (path := epath.Path(name).expanduser()).exists() or path.is_dir():
        raise UserError(f"files.graph: there is no file {name}.")
    return sources.locate(name, None).identity


class Knowledge:
    """A graph's file, with its TransE vectors."""

    def __init__(self, name: str, width: int) -> None:
        self._identity, path = graph_identity(name), epath.Path(name).expanduser()
        self.triples = Triples.from_arrays(remembered(self._identity, lambda: read_triples(path).arrays()))
        self.vectors = remembered([self._identity, width], lambda: train_transe(self.triples, width))

    @functools.cached_property
    def graph(self) -> Graph:
        return Graph(self.triples, confidences(self.triples, self.vectors))

    def schemas(self, questions: Sequence[Sequence[str]], settings: GraphSettings) -> Schemas:
        """Each of `questions` is its text and then its candidates'."""

        def make() -> Schemas:
            logger.info("Finding paths for %s questions.", f"{len(questions):,}")
            match = Matcher(self.triples.concepts, self.graph.degrees.tolist())
            schemas = blank(settings, len(questions), max(map(len, questions)) - 1)
            for index, texts in enumerate(questions):
                asked, *candidates = map(match, texts)
                for choice, answers in enumerate(candidates):
                    own = {name: x[index, choice] for name, x in schemas.items()}
                    _fill(own, self.graph, asked, answers[: settings.answer_concepts], settings)
            return schemas

        return remembered([self._identity, asdict(settings), questions], make)

    def spell(self, schema: Mapping[str, np.ndarray], path: int) -> str:
        """Such as `glue -UsedFor-> stick <-HasProperty- tape`."""
        words = [self.triples.concepts[schema["nodes"][schema["steps"][path, 0]]]]
        for relation, node in zip(schema["relations"][path], schema["steps"][path, 1:], strict=True):
            if relation != NONE:
                arrow = "<-{}-" if relation % 2 else "-{}->"
                words += [arrow.format(self.triples.relations[relation // 2])]
                words += [self.triples.concepts[schema["nodes"][node]]]
        return " ".join(words)


def blank(settings: GraphSettings, *axes: int) -> Schemas:
    return {
        "nodes": np.full((*axes, settings.nodes), NONE, np.int32),
        "links": np.zeros((*axes, settings.matched, settings.matched), bool),
        "steps": np.full((*axes, settings.paths, EDGES + 1), NONE, np.int16),
        "relations": np.full((*axes, settings.paths, EDGES), NONE, np.int32),
        "pairs": np.full((*axes, settings.paths), NONE, np.int32),
        "scores": np.zeros((*axes, settings.paths), np.float32),
    }


def pruned(paths: Paths, threshold: float) -> Paths:
    return paths if len(paths.scores) < FEW_PATHS else paths.where(paths.scores >= threshold)


def _fill(
    schema: Schemas, graph: Graph, asked: list[int], answers: list[int], settings: GraphSettings
) -> None:
    asked = [concept for concept in asked if concept not in answers][: settings.question_concepts]
    places = {NONE: NONE}
    for first, side in (0, asked), (settings.question_concepts, answers):
        for place, concept in enumerate(side, first):
            places[concept], neighbours = place, graph.neighbours(concept)
            nearest = neighbours.take(np.searchsorted(neighbours, side), mode="clip")
            schema["links"][place, first : first + len(side)] = nearest == side
    found: list[tuple[int, float, int, Paths]] = []
    for column, answer in enumerate(answers):
        approaches = graph.approaches(answer, settings.fanout)
        for row, concept in enumerate(asked):
            paths = pruned(graph.paths_from(concept, approaches), settings.threshold)
            pair, scores = row * settings.answer_concepts + column, paths.scores[: settings.paths].tolist()
            found += [(rank, -score, pair, paths) for rank, score in enumerate(scores)]
    free = iter(range(settings.matched, settings.nodes))
    for index, (rank, _, pair, paths) in enumerate(sorted(found, key=lambda x: x[:3])[: settings.paths]):
        concepts = paths.concepts[rank].tolist()
        places |= {concept: next(free) for concept in concepts if concept not in places}
        schema["steps"][index], schema["pairs"][index] = [places[concept] for concept in concepts], pair
        schema["relations"][index], schema["scores"][index] = paths.relations[rank], paths.scores[rank]
    del places[NONE]
    schema["nodes"][list(places.values())] = list(places)
