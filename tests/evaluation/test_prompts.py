import itertools

import pytest

from lmscale.errors import UserError
from tests.evaluation.fakes import FakeModel, by_metric, records_of, suite_of, write_jsonl

CHOICE = "Answer well.\n---\nQ: {question}\nA: {answer:a,b}"


def numbered(folder, count, name="task.jsonl", start=0):
    rows = [{"question": f"q{n}", "answer": f"a{n}"} for n in range(start, start + count)]
    return write_jsonl(folder / name, rows)


def prefixes(suite, shots):
    return [prompt.rpartition("Q: ")[0] for prompt, _ in suite.requests("task", shots)]


@pytest.mark.parametrize(("demonstrations", "seed"), list(itertools.product(["redrawn", "fixed"], range(6))))
def test_no_prompt_demonstrates_its_own_item_or_a_copy(tmp_path, demonstrations, seed):
    rows = [
        {"id": n, "question": q, "answer": f"secret{q.split()[-1]}"}
        for n, q in enumerate(["is a", "is b", "is c", "IS  a"])
    ]
    suite = suite_of(
        write_jsonl(tmp_path / "task.jsonl", rows), shots=(2,), demonstrations=demonstrations, seed=seed
    )
    for row, prefix in zip(rows, prefixes(suite, 2), strict=True):
        assert row["answer"] not in prefix
        assert prefix.count("secret") == 2


def test_a_copy_in_the_training_file_with_its_choices_reordered_is_not_shown(tmp_path):
    task = write_jsonl(tmp_path / "task.jsonl", [{"question": "same", "a": "x", "b": "y", "answer": "x"}])
    train = [{"question": q, "a": "y", "b": "x", "answer": "x"} for q in ("Same", "other")]
    write_jsonl(tmp_path / "task.train.jsonl", train)
    for seed in range(6):
        suite = suite_of(task, shots=(1,), template=CHOICE, seed=seed)
        assert set(prefixes(suite, 1)) == {"Answer well.\n\nQ: other\nA: x\n\n"}


def test_a_copy_with_other_wrong_choices_is_not_shown(tmp_path):
    task = write_jsonl(tmp_path / "task.jsonl", [{"question": "same", "a": "x", "b": "y", "answer": "x"}])
    write_jsonl(
        tmp_path / "task.train.jsonl",
        [{"question": q, "a": "x", "b": "z", "answer": "x"} for q in ("same", "other")],
    )
    for seed in range(6):
        assert "same" not in prefixes(suite_of(task, shots=(1,), template=CHOICE, seed=seed), 1)[0]


def test_three_items_give_two_shots_but_not_three(tmp_path):
    task = numbered(tmp_path, 3)
    assert [prefix.count("Q:") for prefix in prefixes(suite_of(task, shots=(2,)), 2)] == [2, 2, 2]
    with pytest.raises(UserError, match=r"task has only 2 demonstrations .* asks for 3"):
        suite_of(task, shots=(3,))


def test_demonstrations_are_redrawn_per_item_or_fixed_per_seed(tmp_path):
    task = numbered(tmp_path, 20)
    numbered(tmp_path, 100, "task.train.jsonl", start=100)
    assert len(set(prefixes(suite_of(task, shots=(3,)), 3))) == 20
    fixed = [set(prefixes(suite_of(task, shots=(3,), demonstrations="fixed", seed=s), 3)) for s in (1, 1, 2)]
    assert list(map(len, fixed)) == [1, 1, 1]
    assert fixed[0] == fixed[1] != fixed[2]


def test_a_limit_changes_no_prompt(tmp_path):
    task = numbered(tmp_path, 20)
    assert (
        suite_of(task, shots=(2,), limit=5).requests("task", 2)
        == suite_of(task, shots=(2,)).requests("task", 2)[:5]
    )


def choice_suite(folder, shots):
    rows = [{"question": f"q{n}", "a": "yes", "b": "not at all", "answer": "yes"} for n in range(8)]
    return suite_of(write_jsonl(folder / "task.jsonl", rows), shots=(shots,), template=CHOICE)


def test_whole_demonstrations_are_dropped_until_the_longest_choice_fits(tmp_path):
    # 2 words of description, 4 a demonstration, 3 of question: a third would fit before "yes" alone.
    suite, model = choice_suite(tmp_path, 5), FakeModel(context=18)
    score = by_metric(suite.evaluate(model, tmp_path))["acc"]
    assert (score.shots, score.shots_used) == (5, 2)
    requests = suite.requests("task", 5, model)
    for n, record in enumerate(records_of(tmp_path, score)):
        description, *shown, question = record["prompt"].split("\n\n")
        assert (description, question) == ("Answer well.", f"Q: q{n}\nA:")
        assert [text.endswith("\nA: yes") and text.startswith("Q: q") for text in shown] == [True, True]
        assert (record["shots_used"], record["truncated"]) == (2, False)
        assert requests[2 * n : 2 * n + 2] == [(record["prompt"], " yes"), (record["prompt"], " not at all")]


def test_a_question_that_does_not_fit_is_recorded_and_reported(tmp_path, caplog):
    score = choice_suite(tmp_path, 2).evaluate(FakeModel(context=6), tmp_path)[0]
    assert {(r["shots_used"], r["truncated"]) for r in records_of(tmp_path, score)} == {(0, True)}
    assert "8 prompts were longer than the context" in caplog.text


def test_generation_keeps_room_for_its_output_even_in_a_short_context(written_data):
    suite, model = suite_of("webqs", shots=(5,), data_dir=str(written_data)), FakeModel(context=40)
    score = suite.evaluate(model, None)[0]
    assert model.generated_with["max_tokens"] == 20
    assert score.shots_used == 1  # of 8 words, before a question of 6


def test_the_harness_protocol_keeps_the_prompt_and_counts_the_demonstrations_that_survive(
    written_data, tmp_path
):
    suite = suite_of("anli_r1", shots=(5,), protocol="harness", data_dir=str(written_data))
    score = suite.evaluate(FakeModel(context=50), tmp_path)[0]
    assert score.shots_used == 2  # each is 15 words, like the item with its answer
    assert {(r["prompt"].count("Answer:"), r["truncated"]) for r in records_of(tmp_path, score)} == {
        (6, True)
    }
