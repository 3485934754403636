import pytest
from hypothesis import given
from hypothesis import strategies as st

from lmscale.evaluation import matching
from lmscale.evaluation.task import Item
from tests.evaluation.fakes import FakeModel, by_metric, suite_of, write_jsonl

CASES = [
    ("7.5", "7.5\n\nQuestion: and then?", 1),
    ("7.5", "75", 0),
    ("7.5", "7", 0),
    ("75", "7.5", 0),
    ("Oslo", "not Oslo", 0),
    ("Oslo", " Oslo ", 1),
    ("-3", "3", 0),
    (".5", "5", 0),
    ("1/2", "12", 0),
    ("A", "the", 0),
    ("A", "", 0),
    ("?", "", 0),
]


@pytest.mark.parametrize(("gold", "output", "right"), CASES)
def test_exact_match_on_a_built_in_task_and_on_a_user_s(tmp_path, gold, output, right):
    task = write_jsonl(tmp_path / "nq_open/NQ-open.dev.jsonl", [{"question": "what", "answer": [gold]}])
    scores = suite_of("nq_open", task, data_dir=str(tmp_path)).evaluate(
        FakeModel(write=lambda _: output), None
    )
    assert [score.value for score in scores if score.metric.startswith("exact_match")] == [right] * 3


@pytest.mark.parametrize(
    ("gold", "output"),
    [("The U.S.", "us"), ("1,000", "1000."), ("7.5", "7.5."), ("B-52", "b52"), ("No.5", "no5")],
)
def test_case_articles_and_other_punctuation_do_not_matter(gold, output):
    assert matching.EXACT_MATCH.measure(output, Item("", (gold,))) == 1


def test_a_user_s_headline_metric_keeps_case_and_symbols(tmp_path):
    task = write_jsonl(tmp_path / "task.jsonl", [{"question": "which", "answer": "C++"}])
    scores = by_metric(suite_of(task).evaluate(FakeModel(write=lambda _: " c"), None))
    assert scores["exact_match"].primary
    assert (scores["exact_match"].value, scores["exact_match_normalized"].value) == (0, 1)


def test_f1_counts_shared_words_against_the_best_answer():
    assert matching.F1.measure("not Oslo", Item("", ("Bergen", "Oslo"))) == pytest.approx(2 / 3)


SPAN = st.lists(
    st.sampled_from(["the", "12", "12.0", "1,200", "40-yard", "Bo's", "(3)", "a.m.", "pass", "1e3"]),
    min_size=1,
    max_size=4,
).map(" ".join)


@given(SPAN, st.lists(SPAN, min_size=1, max_size=3))
def test_drop_s_metrics_equal_the_harness_s(prediction, spans):
    peer = pytest.importorskip("lm_eval.tasks.drop.utils", reason="compares with lm-evaluation-harness")
    item = Item("", (matching.SPAN_SEPARATOR.join(spans),))
    f1, exact = (metric.measure(prediction, item) for metric in matching.DROP_METRICS)
    assert (exact, f1) == pytest.approx(peer.get_metrics([prediction], spans))
