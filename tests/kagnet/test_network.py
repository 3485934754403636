import jax
import numpy as np
import pytest

from lmscale.kagnet.network import KagNet
from lmscale.kagnet.paths import NONE
from lmscale.kagnet.schemas import blank
from lmscale.kagnet.settings import GraphSettings, NetworkSettings

GRAPH = GraphSettings(concept_width=4, question_concepts=2, answer_concepts=1, paths=4)
KAGNET = KagNet(NetworkSettings((6, 5), 4, 8), GRAPH, relations=3, encoder_width=7)


def test_the_order_of_paths_is_irrelevant_but_not_what_they_say():
    """Candidate 0 has three paths, 1 the same in another order, 2 another relation and 3 no concept."""
    rng, rows = np.random.default_rng(0), blank(GRAPH, 1, 4)
    rows["nodes"][0, :3, :5] = range(5)
    rows["steps"][0, :3, :3] = [[0, 2, NONE, NONE], [0, 3, 2, NONE], [1, 3, 4, 2]]
    rows["relations"][0, :3, :3] = [[0, NONE, NONE], [1, 2, NONE], [3, 4, 5]]
    rows["pairs"][0, :3, :3] = [0, 0, 1]
    order = [2, 3, 1, 0]
    for name in "steps", "relations", "pairs":
        rows[name][0, 1] = rows[name][0, 1, order]
    rows["relations"][0, 2, 2, 1] = 0
    rows["vectors"] = np.tile(rng.normal(size=(GRAPH.nodes, 4)), (1, 4, 1, 1))
    rows["statement"] = np.tile(rng.normal(size=7), (1, 4, 1))
    rows |= {"candidates": np.ones((1, 4), bool), "label": np.zeros(1, int)}
    shapes = jax.eval_shape(KAGNET.init, jax.random.key(0))
    variables = jax.tree.map(lambda x: rng.normal(0, 0.4, x.shape), shapes)
    answer = jax.device_get(jax.jit(KAGNET.answer)(variables, rows))
    (logits,), (attention,) = answer["logits"], answer["attention"]
    assert logits[1] == pytest.approx(logits[0], abs=1e-6) and abs(logits[2] - logits[0]) > 1e-4
    assert attention[1] == pytest.approx(attention[0, order], abs=1e-6)
    assert attention.sum(1) == pytest.approx([1, 1, 1, 0]) and attention[0, 3] == 0
    assert np.isfinite(logits).all()
