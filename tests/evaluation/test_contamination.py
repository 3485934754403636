import pytest
from hypothesis import given
from hypothesis import strategies as st

from lmscale.evaluation import contamination
from lmscale.evaluation.contamination import Benchmark, find_clean, gram_length
from tests.evaluation.fakes import FakeModel, by_metric, suite_of, write_jsonl


def words(count, stem="w"):
    return " ".join(f"{stem}{n}" for n in range(count))


@pytest.mark.parametrize(
    ("short", "generated", "n"), [(3, False, 8), (3, True, 3), (10, False, 10), (40, False, 13)]
)
def test_n_is_the_fifth_percentile_of_the_lengths_within_bounds(short, generated, n):
    assert gram_length([words(1)] * 4 + [words(short)] * 2 + [words(50)] * 94, generated) == n


@pytest.mark.parametrize(
    ("corpus", "clean"),
    [
        (["so w2 w3 w4 w5 w6 w7 w8 w9 ends"], False),
        (["W2, “w3” w4!\nw5  w6 — w7 w8 (w9)"], False),
        (["so w2 w3 w4 w5 w6 w7 w8 ends"], True),
        (["w2 w3 w4 w5", "w6 w7 w8 w9"], True),
        ([], True),
    ],
)
def test_an_item_is_dirty_if_one_document_has_n_of_its_words_in_a_row(corpus, clean):
    assert find_clean({"task": Benchmark([words(12)], 8)}, corpus)["task"].tolist() == [clean]


TEXTS = st.lists(st.lists(st.sampled_from("abc"), max_size=30).map(" ".join), min_size=1, max_size=5)


@given(TEXTS, TEXTS, st.integers(1, 6), st.integers(1, 40))
def test_streaming_in_blocks_equals_a_plain_search(items, corpus, n, block):
    def dirty(item):
        size = min(n, len(item))
        grams = (" ".join(item[at : at + size]) for at in range(len(item) - size + 1))
        return bool(item) and any(f" {gram} " in f" {document} " for gram in grams for document in corpus)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(contamination, "BLOCK", block)
        found = find_clean({"task": Benchmark(items, n)}, corpus)["task"]
    assert found.tolist() == [not dirty(item.split()) for item in items]


def test_a_model_that_memorised_its_corpus_scores_nothing_on_the_clean_subset(tmp_path):
    rows = [{"question": words(4, f"q{n}x"), "answer": f"a{n}"} for n in range(10)]
    learnt, reads = {f"Q: {row['question']}\nA:": row["answer"] for row in rows[:4]}, []

    def corpus():
        reads.append(1)
        return (f"Trivia! {row['question']}? {row['answer']}." for row in rows[:4])

    suite = suite_of(write_jsonl(tmp_path / "task.jsonl", rows), contamination=True, limit=8)
    model = FakeModel(write=lambda prompt: learnt.get(prompt, "no idea"))
    scores = by_metric(suite.evaluate(model, None, corpus))
    assert [scores[name].value for name in ("exact_match", "clean_fraction", "exact_match_clean")] == [
        0.5,
        0.5,
        0,
    ]
    assert scores["exact_match_clean"].items == 4
    suite.evaluate(model, None, corpus)
    assert len(reads) == 1


def test_a_check_that_cannot_be_made_is_reported(tmp_path, caplog):
    scores = suite_of("rule_copy", contamination=True, limit=2).evaluate(FakeModel(), tmp_path)
    assert [score.metric for score in scores] == ["acc"]
    assert "nothing was checked" in caplog.text
