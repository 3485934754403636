"""A knowledge graph's file, read as a stream of triples."""

import array
import itertools
import logging
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from etils import epath

from lmscale.data.delimited import split_tabs, tab_rows
from lmscale.data.numbers import parse_number
from lmscale.data.reading import read_lines
from lmscale.data.tables import is_typed, read_rows
from lmscale.errors import UserError
from lmscale.kagnet.concepts import phrase

logger = logging.getLogger(__name__)

# KagNet's 17 relations, and those of ConceptNet that each takes in. A star swaps head and tail.
_GROUPS = (
    *("Antonym DistinctFrom", "AtLocation LocatedNear", "CapableOf", "Causes CausesDesire *MotivatedByGoal"),
    *("CreatedBy", "Desires", "HasContext", "HasProperty", "IsA InstanceOf DefinedAs", "MadeOf"),
    "HasSubevent HasFirstSubevent HasLastSubevent HasPrerequisite Entails MannerOf",
    *(
        "NotCapableOf",
        "NotDesires",
        "PartOf *HasA",
        "ReceivesAction",
        "RelatedTo SimilarTo Synonym",
        "UsedFor",
    ),
)
MERGED = {
    name.lstrip("*").lower(): (group.split()[0], name.startswith("*"))
    for group in _GROUPS
    for name in group.split()
}
CONCEPTNET_RELATIONS = len(_GROUPS)
COLUMNS = ("head", "relation", "tail")
_ENGLISH = "/c/en/"


class Triples(NamedTuple):
    concepts: list[str]
    relations: list[str]
    ids: np.ndarray  # int32 (n, 3): head, relation, tail. Each is there once, and none is a loop.

    def arrays(self) -> dict[str, np.ndarray]:
        names = (np.frombuffer("\n".join(names).encode(), np.uint8) for names in self[:2])
        return dict(zip(self._fields, (*names, self.ids), strict=True))

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> "Triples":
        concepts, relations = (arrays[name].tobytes().decode().split("\n") for name in cls._fields[:2])
        return cls(concepts, relations, arrays["ids"])


def read_triples(path: epath.Path) -> Triples:
    """Memory goes by the triples that are kept, not by the file's size."""
    logger.info("Reading the graph %s. Later runs reuse the result.", path)
    concepts: dict[str, int] = {}
    relations: dict[str, int] = {}
    ids = array.array("i")
    for head, relation, tail in _triples(path):
        relation = " ".join(relation.split())
        relation, swapped = MERGED.get(relation.lower(), (relation.lower(), False))
        head, tail = (phrase(tail), phrase(head)) if swapped else (phrase(head), phrase(tail))
        if head and tail and head != tail:
            ids.append(concepts.setdefault(head, len(concepts)))
            ids.append(relations.setdefault(relation, len(relations)))
            ids.append(concepts.setdefault(tail, len(concepts)))
    if not ids:
        raise UserError(f"{path} holds no triples to use. Of ConceptNet's dump only the English ones count.")
    return Triples(list(concepts), list(relations), np.unique(np.reshape(ids, (-1, 3)), axis=0))


def _triples(path: epath.Path) -> Iterator[tuple[str, str, str]]:
    opening = [] if is_typed(path) else list(itertools.islice(read_lines(path), 30))
    starts = [cells[0].strip().lower() for line in opening if len(cells := split_tabs(line)) > 2]
    if any(start.startswith("/a/[") for start in starts):
        return _dump(path)
    has_header = any(set(COLUMNS) <= set(re.findall(r"\w+", line.lower())) for line in opening)
    # A head may be a word such as "causes" by chance.
    opens_with_relations = 3 * sum(start in MERGED for start in starts) > len(starts)
    return _relation_first(path) if opens_with_relations and not has_header else _table(path)


def _dump(path: epath.Path) -> Iterator[tuple[str, str, str]]:
    for _, (_, relation, head, tail, _) in tab_rows(path, (5,)):
        yield from _from_addresses(head.strip(), relation.strip(), tail.strip())


def _from_addresses(head: str, relation: str, tail: str) -> Iterator[tuple[str, str, str]]:
    """A concept is /c/LANGUAGE/WORDS, and then perhaps its part of speech and its sense."""
    if head.startswith(_ENGLISH) and tail.startswith(_ENGLISH) and relation[3:].lower() in MERGED:
        yield head.split("/")[3], relation[3:], tail.split("/")[3]


def _relation_first(path: epath.Path) -> Iterator[tuple[str, str, str]]:
    """ConceptNet as Li et al. (2016) give it. A fourth column of 0 marks a false triple."""
    for line, (relation, head, tail, *truth) in tab_rows(path, (3, 4)):
        if not truth or parse_number(truth[0], f"{path}, line {line}") > 0:
            yield _checked([head, relation, tail], path, line)


def _table(path: epath.Path) -> Iterator[tuple[str, str, str]]:
    for line, fields in read_rows(path, COLUMNS, others=False):
        triple = _checked([fields[name] for name in COLUMNS], path, line)
        addressed = triple[0].startswith("/c/") and triple[1].startswith("/r/")
        yield from _from_addresses(*triple) if addressed else [triple]


def _checked(cells: Sequence[Any], path: epath.Path, line: int) -> tuple[str, str, str]:
    head, relation, tail = (str(cell).strip() if isinstance(cell, str | int) else "" for cell in cells)
    if not (head and relation and tail):
        raise UserError(f"{path}, line {line}: a triple needs three texts, but this is {str(cells)[:200]}.")
    return head, relation, tail
