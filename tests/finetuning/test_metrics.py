import numpy as np
import pytest
from scipy import stats

from lmscale.evaluation.metrics import value
from lmscale.finetuning import metrics


def values(measures):
    return {
        metric.name: value(metric, np.asarray(own, float).reshape(len(own), -1), np.arange(len(own)))
        for metric, own in measures.items()
    }


@pytest.mark.parametrize("classes", [2, 4])
def test_classes_agree_with_scikit_learn(classes):
    peer = pytest.importorskip("sklearn.metrics", reason="compares with scikit-learn")
    true, noise = np.random.default_rng(0).integers(classes, size=(2, 200))
    said = np.where(np.arange(200) % 3, true, noise)
    f1 = (
        {"f1": peer.f1_score(true, said)}
        if classes == 2
        else {"macro_f1": peer.f1_score(true, said, average="macro")}
    )
    wanted = {"acc": peer.accuracy_score(true, said), "mcc": peer.matthews_corrcoef(true, said), **f1}
    assert values(metrics.of_classes(said, true, classes, 1 if classes == 2 else None)) == pytest.approx(
        wanted
    )


def test_correlations_agree_with_scipy_at_any_scale_and_with_ties():
    rng = np.random.default_rng(0)
    true = rng.integers(6, size=100) * 1e-7
    said = true + rng.normal(0, 1e-7, 100)
    found = values(metrics.of_numbers(said, true))
    assert found["pearson"] == pytest.approx(stats.pearsonr(said, true)[0])
    assert found["spearman"] == pytest.approx(stats.spearmanr(said, true)[0])
    assert values(metrics.of_numbers([0.3] * 100, true))["pearson"] == 0


@pytest.mark.parametrize(
    "tags",
    ["B-A I-A B-A O B-B B-A", "I-A I-A B-A O I-B I-A", "B-A E-A S-A O S-B S-A", "B-A L-A U-A O U-B U-A"],
)
def test_every_scheme_gives_the_same_entities(tags):
    assert metrics.entities(tags.split()) == {("A", 0, 2), ("A", 2, 3), ("B", 4, 5), ("A", 5, 6)}


def test_an_entity_counts_only_if_kind_and_both_ends_are_right():
    true = [["B-creative-work", "I-creative-work", "O"], ["B-person", "O", "B-person"]]
    said = [["B-creative-work", "O", "O"], ["B-person", "B-group", "B-group"]]
    found = values(metrics.of_tags(said, true, chunked=True))
    assert found == pytest.approx({"precision": 1 / 4, "recall": 1 / 3, "f1": 2 / 7, "acc": 3 / 6})
