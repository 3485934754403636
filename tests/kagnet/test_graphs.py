"""From a file of triples to schema graphs."""

import gzip
import math

import numpy as np
import pytest
from etils import epath

from lmscale.errors import UserError
from lmscale.kagnet.concepts import Matcher
from lmscale.kagnet.paths import NONE, Graph, Paths
from lmscale.kagnet.schemas import Knowledge, pruned
from lmscale.kagnet.settings import GraphSettings
from lmscale.kagnet.transe import confidences, train_transe
from lmscale.kagnet.triples import CONCEPTNET_RELATIONS, Triples, read_triples

DUMP = [
    ("/r/LocatedNear", "/c/en/ice_cream/n/wn/food", "/c/en/freezer"),
    ("/r/HasA", "/c/en/car", "/c/en/wheel"),
    ("/r/PartOf", "/c/en/wheel/n", "/c/en/car"),
    ("/r/Synonym", "/c/en/car", "/c/fr/voiture"),
    ("/r/FormOf", "/c/en/cars", "/c/en/car"),
    ("/r/Synonym", "/c/en/car/n", "/c/en/car"),
]


def spelt(path):
    concepts, relations, ids = read_triples(epath.Path(path))
    return {(concepts[head], relations[relation], concepts[tail]) for head, relation, tail in ids}, len(ids)


@pytest.mark.parametrize(
    "name, text",
    [
        ("assertions.csv", "".join(f"/a/[x]\t{r}\t{head}\t{tail}\t{{}}\n" for r, head, tail in DUMP)),
        ("li.txt", "AtLocation\tice cream\tfreezer\t1\nIsA\tcar\tfruit\t0\n\nHasA\tcar\twheel\t2.5\n"),
        (
            "own.csv",
            "My graph;;\r\nTail;Head;Relation\r\nFreezer;Ice Cream;atlocation\r\n;;\r\nwheel;car;HasA\r\n",
        ),
        ("own.csv", "head,relation,tail\n" + "".join(f"{head},{r},{tail}\n" for r, head, tail in DUMP)),
        ("own.tsv", "relation\thead\ttail\nAtLocation\tice_cream\tfreezer\nPartOf\twheel\tcar\n"),
    ],
)
def test_every_form_of_file_gives_the_same_graph(tmp_path, name, text):
    (path := tmp_path / f"{name}.gz").write_bytes(gzip.compress(text.encode()))
    assert spelt(path) == ({("ice cream", "AtLocation", "freezer"), ("wheel", "PartOf", "car")}, 2)


@pytest.mark.parametrize(
    "text, message",
    [
        ("car\thas\twheel\n", "needs a header row with the columns head, relation, tail"),
        ("causes\tIsA\tverb\ncar\tHasA\twheel\nbus\tHasA\tseat\n", "needs a header row"),
        ("IsA\tcar\tthing\nIsA\tbus\n", "line 2: 2 tab-separated columns"),
        ("head,relation,tail\ncar,,wheel\n", "line 2: a triple needs three texts"),
        ("head,relation,tail\n", "holds no triples"),
    ],
)
def test_bad_graphs(tmp_path, text, message):
    (path := tmp_path / "graph.txt").write_text(text)
    with pytest.raises(UserError, match=message):
        spelt(path)


def test_a_real_dump(shared_data):
    triples, _ = spelt(shared_data / "conceptnet" / "assertions_sample.csv.gz")
    assert ("hard questions", "AtLocation", "test") in triples and CONCEPTNET_RELATIONS == 17


def test_mentions():
    concepts = [
        "door",
        "revolving door",
        "run",
        "child",
        "kill animal",
        "what",
        "do",
        "city",
        "bus",
        "ride bike",
    ]
    match = Matcher(concepts, [9, 1, 5, 2, 1, 1, 1, 3, 1, 2])

    def found(text):
        return [concepts[index] for index in match(text)]

    assert found("What do Revolving doors do, or a revolving door?") == ["revolving door", "door"]
    assert found("The child's running in cities, killing animals") == ["kill animal", "child", "city", "run"]
    assert found("riding a bike") == ["ride bike"]


@pytest.fixture(scope="module")
def random_graph():
    rng = np.random.default_rng(0)
    ids = np.unique(rng.integers([12, 3, 12], size=(40, 3)), axis=0)
    ids = ids[ids[:, 0] != ids[:, 2]]
    return Triples(list("abcdefghijkl"), list("xyz"), ids), rng.uniform(0.2, 1, len(ids))


def test_paths_are_those_of_an_exhaustive_search(random_graph):
    triples, scores = random_graph
    edges = [(h, 2 * r, t, score) for (h, r, t), score in zip(triples.ids.tolist(), scores, strict=True)]
    edges += [(t, r + 1, h, score) for h, r, t, score in edges]
    walks = everything = [[edge] for edge in edges]
    for _ in range(2):
        walks = [[*w, e] for w in walks for e in edges if e[0] == w[-1][2] and all(e[2] != x[0] for x in w)]
        everything = everything + walks
    graph = Graph(triples, scores)
    for start, goal in (0, 1), (5, 2), (7, 11):
        expected = {
            (*(e[0] for e in w), goal, *(e[1] for e in w)): math.prod(e[3] for e in w)
            for w in everything
            if (w[0][0], w[-1][2]) == (start, goal)
        }
        for fanout in 100, 2:
            paths = graph.paths_from(start, graph.approaches(goal, fanout))
            found = {
                tuple(x for x in (*c, *r) if x != NONE): score for c, r, score in zip(*paths, strict=True)
            }
            assert found == pytest.approx({key: expected[key] for key in found}) and len(found) == len(
                paths.scores
            )
            assert list(paths.scores) == sorted(paths.scores, reverse=True)
            lost = expected.keys() - found.keys()
            assert all(len(key) == 7 for key in lost) and bool(lost) == (fanout == 2)


def test_a_pair_with_few_paths_is_not_pruned():
    paths = Paths(np.zeros((3, 4)), np.zeros((3, 3)), np.array([0.5, 0.1, 0.05]))
    assert list(pruned(paths, 0.15).scores) == [0.5]
    assert list(pruned(paths.where(np.arange(1, 3)), 0.15).scores) == [0.1, 0.05]


def test_transe_trusts_true_triples_that_it_has_not_seen():
    """Each thing has a kind, and lies in that kind's place."""
    things = np.arange(8, 208)
    kinds, places = (np.column_stack([things, 0 * things + r, 4 * r + things % 4]) for r in (0, 1))
    triples = Triples([""] * 208, ["IsA", "AtLocation"], np.concatenate([kinds, places[40:]]))
    vectors, false = train_transe(triples, 16), places[:40].copy()
    false[:, 2] = 4 + (false[:, 2] + 1) % 4
    true, false = (confidences(triples._replace(ids=ids), vectors) for ids in (places[:40], false))
    assert np.mean(true > false) > 0.9


def test_a_schema_has_every_pairs_best_path_first(tmp_path):
    lines = ["glue,UsedFor,work", "work,AtLocation,office", "glue,AtLocation,office", "adult,CapableOf,work"]
    lines += ["adult,Desires,glue", "sea,HasA,fish"]
    (path := tmp_path / "graph.csv").write_text("\n".join(["head,relation,tail", *lines]))
    knowledge, settings = Knowledge(str(path), 16), GraphSettings(16, 3, 1, paths=2, threshold=0)
    questions = [("Where do adults use glue?", "office", "sea", "nowhere")]
    for schemas in knowledge.schemas(questions, settings), knowledge.schemas(questions, settings):
        office = {name: x[0, 0] for name, x in schemas.items()}
        paths = sorted(knowledge.spell(office, path).split() for path in range(2))
        assert [(words[0], words[-1]) for words in paths] == [("adult", "office"), ("glue", "office")]
        assert np.argwhere(office["links"]).tolist() == [[0, 1], [1, 0]]
        assert (schemas["pairs"][0, 1:] == NONE).all()


def test_a_table_may_name_only_its_relations_by_address(tmp_path):
    path = epath.Path(tmp_path / "triples.csv")
    path.write_text("head,relation,tail\ndog,/r/IsA,animal\n/c/en/cat,/r/IsA,/c/en/pet\n")
    assert set(read_triples(path).concepts) == {"dog", "animal", "cat", "pet"}
