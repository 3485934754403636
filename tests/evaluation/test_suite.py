import dataclasses
import statistics
import tracemalloc

import pytest
from etils import epath

from lmscale.errors import UserError
from lmscale.evaluation import shelf, trial
from lmscale.evaluation.suite import EvalSettings
from tests.evaluation.fakes import FakeModel, by_metric, records_of, suite_of, write_jsonl

CHOICE = "Q: {question}\nA: {answer:choices}"


def quiz(folder, count=40, padding=""):
    rows = [
        {
            "question": f"q{n}{padding}",
            "choices": ["red", "green", "blue", "grey"][: 2 + 2 * (n % 2)],
            "answer": "red",
        }
        for n in range(count)
    ]
    return write_jsonl(folder / "quiz.jsonl", rows)


def test_scores_and_records_agree(tmp_path):
    scores = suite_of(quiz(tmp_path), shots=(1,), template=CHOICE).evaluate(FakeModel(), epath.Path(tmp_path))
    (headline,) = (score for score in scores if score.primary)
    assert (headline.metric, headline.protocol, headline.items) == ("acc_per_token", "gpt3", 40)
    assert headline.baseline == pytest.approx((1 / 2 + 1 / 4) / 2)
    records = records_of(tmp_path, headline)
    assert [record["item"] for record in records] == list(range(40))
    assert set(records[0]) == {
        "item",
        "prompt",
        "shots_used",
        "truncated",
        "choices",
        "prediction",
        "answers",
        "metrics",
        "counts",
    }
    best = [max(record["choices"], key=lambda choice: choice["logprob"])["text"] for record in records]
    assert headline.value == pytest.approx(best.count("red") / 40)


def test_a_written_answer_s_chance_level_is_that_of_the_commonest_answer(tmp_path):
    rows = [
        {"question": f"q{n}", "answer": answer} for n, answer in enumerate(["no", "yes", "yes", "oh yes"])
    ]
    scores = by_metric(suite_of(write_jsonl(tmp_path / "task.jsonl", rows)).evaluate(FakeModel(), None))
    assert (scores["exact_match"].baseline, scores["f1"].baseline) == pytest.approx((1 / 2, (2 + 2 / 3) / 4))


def test_a_limit_does_not_raise_the_chance_level():
    assert suite_of("rule_copy", limit=1).evaluate(FakeModel(), None)[0].baseline == 0


def test_finished_records_are_reused_by_the_same_model_and_prompts(tmp_path):
    task, again = quiz(tmp_path), FakeModel()
    first = suite_of(task, shots=(2,), template=CHOICE).evaluate(FakeModel(), tmp_path)
    assert suite_of(task, shots=(2,), template=CHOICE).evaluate(again, tmp_path) == first
    assert again.calls == 0


@pytest.mark.parametrize(
    "change",
    [
        {"fingerprint": "later checkpoint"},
        {"seed": 7},
        {"demonstrations": "fixed"},
        {"limit": 30},
        {"template": CHOICE.replace("Q:", "Question:")},
        {"template": "Be brief.\n---\n" + CHOICE},
        {"padding": "?"},
    ],
    ids=lambda change: next(iter(change)),
)
def test_another_checkpoint_or_other_prompts_never_inherit_scores(tmp_path, change):
    def evaluate(folder, fingerprint="fake", padding="", **settings):
        suite = suite_of(quiz(tmp_path, padding=padding), shots=(2,), **{"template": CHOICE, **settings})
        model = FakeModel(fingerprint=fingerprint)
        scores = suite.evaluate(model, folder)
        assert model.calls
        return scores

    first, second = evaluate(tmp_path / "shared"), evaluate(tmp_path / "shared", **change)
    assert second == evaluate(tmp_path / "fresh", **change) != first


def test_an_interrupted_evaluation_leaves_nothing_to_inherit(tmp_path, monkeypatch):
    def fail_late(context, rest):
        if "q39" in context:
            raise KeyboardInterrupt
        return -1.0

    monkeypatch.setattr(trial, "CHUNK_ITEMS", 10)
    with pytest.raises(KeyboardInterrupt):
        suite_of(quiz(tmp_path), template=CHOICE).evaluate(FakeModel(logprob=fail_late), tmp_path)
    assert list((tmp_path / "evals").iterdir()) == []


def test_only_the_writing_host_leaves_files(tmp_path):
    suite = suite_of(quiz(tmp_path), template=CHOICE)
    silent = suite.evaluate(FakeModel(), tmp_path / "run", write=False)
    assert not (tmp_path / "run").exists()
    assert silent == suite.evaluate(FakeModel(), tmp_path / "run")
    assert suite.evaluate(FakeModel(), None) == [dataclasses.replace(score, records=None) for score in silent]


def test_seeds_give_their_mean_and_spread(tmp_path):
    def scores(**settings):
        suite = suite_of(quiz(tmp_path), shots=(2,), template=CHOICE, demonstrations="fixed", **settings)
        return by_metric(suite.evaluate(FakeModel(), None))

    each, together = [scores(seed=seed)["acc"].value for seed in (5, 6, 7)], scores(seed=5, seeds=3)
    assert together["acc"].value == pytest.approx(statistics.mean(each))
    assert together["acc_seed_std"].value == pytest.approx(statistics.stdev(each))
    assert together["acc"].protocol == "gpt3+fixed"
    assert len(set(each)) > 1


def test_memory_does_not_grow_with_the_items_text(tmp_path, monkeypatch):
    monkeypatch.setattr(trial, "CHUNK_ITEMS", 20)
    monkeypatch.setattr(shelf, "IN_MEMORY_BYTES", 1)

    def peak(count):
        task = quiz(tmp_path, count, padding="x" * 4000)
        tracemalloc.start()
        try:
            suite_of(task, shots=(2,), template=CHOICE).evaluate(FakeModel(), tmp_path)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(3)  # fills the caches
    assert (peak(600) - peak(100)) / 500 < 300  # bytes an item, whose prompt has 12,000


@pytest.mark.parametrize(
    ("tasks", "settings", "message"),
    [
        (["lambda"], {}, "no task 'lambda'. Did you mean lambada"),
        (["rules", "zzz"], {}, "The tasks are lambada, "),
        (["absent.csv"], {}, "no file absent.csv"),
        (["piqa"], {"data_dir": "absent"}, "absent lacks piqa/valid.jsonl and valid-labels.lst"),
        (["storycloze"], {}, "cannot be downloaded"),
        (["rules"], {"template": "{a} {b}"}, "task files only"),
    ],
)
def test_mistakes_show_when_the_suite_is_loaded(tasks, settings, message):
    with pytest.raises(UserError, match=message):
        suite_of(*tasks, **settings)


@pytest.mark.parametrize(
    "settings",
    [{"shots": ()}, {"shots": (-1,)}, {"limit": 0}, {"seeds": 0}, {"seed": -1}, {"protocol": "helm"}],
)
def test_bad_settings_are_named(settings):
    with pytest.raises(UserError, match=f"eval.{next(iter(settings))} "):
        EvalSettings(**settings)


def test_aliases_and_groups_name_each_task_once(written_data):
    suite = suite_of("ANLI_R2", "anli", " wsc273", "winograd", data_dir=str(written_data))
    assert [entry.task.name for entry in suite.entries] == ["anli_r2", "anli_r1", "anli_r3", "winograd"]


def test_every_departure_from_a_protocol_is_in_its_label(written_data):
    settings = {"demonstrations": "fixed", "draw_from": "test", "description": False, "start_token": True}
    suite = suite_of("anagrams1", shots=(0, 1), **settings)
    assert {entry.protocol for entry in suite.entries} == {
        "gpt3+fixed+no_description+start_token+test_demonstrations"
    }
    assert not suite.requests("anagrams1", 0)[0][0].startswith("Please")
    assert suite_of("rule_copy", protocol="harness").entries[0].protocol == "gpt3"
