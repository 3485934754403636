"""The gpt3 protocol on every task, and the readers of local copies."""

import itertools
import json
import math
import re

import pytest

from lmscale.evaluation.tasks import TASKS, puzzles
from tests.evaluation import written_rows
from tests.evaluation.fakes import FakeModel, by_metric, suite_of, write_jsonl

GENERATED = [name for name, task in TASKS.items() if task.generated]
# The data sets' published sizes, or those of the excerpts.
SIZES = {
    **{"lambada": 5153, "piqa": 1838, "arc_easy": 2376, "arc_challenge": 1172, "openbookqa": 500},
    **{"winogrande": 1267, "commonsenseqa": 1221, "boolq": 3270, "cb": 56, "copa": 100, "rte": 277},
    **{"wic": 638, "wsc": 104, "multirc": 4848, "nq_open": 3610, "wmt14_fr_en": 3003, "wikitext": 62},
    **{"squad": 1190, "coqa": 800, "tldr": 80},
}


def oracle(trial):
    """Knows the answers to this trial's items."""
    right, written = set(), {}
    for fitted in itertools.chain.from_iterable(trial.chunks(None)):
        item, pairs = fitted.prompt.item, trial.form.method.pairs(fitted.prompt)
        right.update(pairs[index] for index in item.gold or [0])
        if item.answers:
            written[pairs[0][0]] = f" {item.answers[0]}\n\nQ: next"
    return FakeModel(
        logprob=lambda *pair: -0.001 if pair in right else -50.0,
        greedy=lambda *pair: pair in right,
        write=lambda prompt: written.get(prompt, ""),
    )


@pytest.mark.parametrize("name", [name for name in TASKS if name != "wikitext"])
def test_a_model_that_knows_the_answers_beats_chance_and_none_is_in_its_prompt(name, data_dir_of):
    data_dir = None if name in GENERATED else data_dir_of(name)
    suite = suite_of(name, shots=(0, 2), limit=24, data_dir=data_dir)
    assert len(suite.entries[0].everything) == SIZES.get(name, len(suite.entries[0].everything))
    for entry in suite.entries:
        trial = entry.trials[0]
        scores = type(suite)(suite.settings, [entry]).evaluate(oracle(trial), None)
        perfect = {"bleu": 100, "coqa": 0.9, "tldr": 0.7, "drop": 0.8}  # the last three cannot reach 1
        assert scores[0].value >= perfect.get(name, perfect.get(scores[0].metric, 1)) - 1e-9
        assert scores[0].value > scores[0].baseline
        assert all(score.stderr is not None and math.isfinite(score.stderr) for score in scores)
        assert (scores[0].shots_used, scores[0].protocol.split("+")[0]) == (entry.shots, "gpt3")
        prompts = [fitted.prompt for chunk in trial.chunks(None) for fitted in chunk]
        assert not any(f"\n{p.item.solved}\n" in f"\n{p.prefix}" for p in prompts if p.item.answers)


def test_lambada_is_a_cloze_only_with_demonstrations(tmp_path):
    write_jsonl(
        tmp_path / "lambada/lambada_test.jsonl", [{"text": "Bob met Al. Hi, Al"}, {"text": "Go on, go"}]
    )
    suite = suite_of("lambada", shots=(0, 1), data_dir=str(tmp_path))
    assert suite.requests("lambada", 0)[0] == ("Bob met Al. Hi,", " Al")
    cloze = "Fill in blank:\n\nGo on, ____. -> go\n\nBob met Al. Hi, ____. ->"
    assert suite.requests("lambada", 1)[0] == (cloze, " Al")


@pytest.mark.parametrize(
    ("name", "bare"), [("arc_easy", "Answer:"), ("openbookqa", "Answer:"), ("race", "A:")]
)
def test_the_paper_s_three_tasks_are_normalised_unconditionally(name, bare, data_dir_of):
    suite = suite_of(name, limit=1, data_dir=data_dir_of(name))
    assert [context for context, _ in suite.requests(name, 0)[4:]] == [bare] * 4
    assert suite.evaluate(FakeModel(), None)[0].metric == "acc_unconditional"


def test_gpt3_searches_with_four_beams_and_gpt2_s_summaries_sample_from_two_tokens(tmp_path):
    model = FakeModel(write=lambda _: ' One. "Two!" Three? Four.')
    suite_of("arithmetic_2da", limit=1).evaluate(model, None)
    assert model.generated_with.items() >= {"beams": 4, "length_penalty": 0.6, "temperature": 0}.items()
    write_jsonl(tmp_path / "cnn_dailymail/test.jsonl", [{"article": "News.", "highlights": "One two three"}])
    suite = suite_of("tldr", data_dir=str(tmp_path))
    assert suite.requests("tldr", 0) == [("News.\nTL;DR:", "")]
    assert suite.evaluate(model, None)[0].value == 1
    assert (
        model.generated_with.items() >= {"max_tokens": 100, "top_k": 2, "temperature": 1, "beams": 1}.items()
    )


def test_multirc_counts_a_question_only_if_all_its_answers_are_right(shared_data):
    suite = suite_of("multirc", data_dir=str(shared_data))
    always_true = FakeModel(logprob=lambda context, rest: -1.0 if "[True]" in rest else -2.0)
    scores = by_metric(suite.evaluate(always_true, None))
    share = scores["acc"].value
    assert scores["f1"].value == pytest.approx(2 * share / (1 + share))
    assert scores["f1"].value == pytest.approx(0.6, abs=0.02)  # SuperGLUE's most-frequent baseline
    assert scores["exact_match"].value < 0.02 < scores["exact_match"].baseline < 0.1


def test_wsc_s_chance_level_is_its_majority_class(shared_data):
    (score,) = suite_of("wsc", data_dir=str(shared_data)).evaluate(FakeModel(), None)
    assert score.value == pytest.approx(66 / 104)
    assert score.baseline == pytest.approx(66 / 104, abs=0.03)


def test_wikitext_has_no_shots_and_counts_the_words_of_the_original(shared_data):
    suite = suite_of("wikitext", shots=(0, 5), stride=64, data_dir=str(shared_data))
    (entry,) = suite.entries
    assert (entry.shots, entry.protocol, len(entry.everything)) == (None, "gpt3+stride64", SIZES["wikitext"])
    assert sum(len(item.text.split()) for item in entry.everything) == 241_211
    assert not any("@-@" in item.question for item in entry.everything)


def test_coqa_s_own_file_is_asked_turn_by_turn(tmp_path):
    def turns(*texts):
        return [{"input_text": text} for text in texts]

    story = {"story": "Al ran.", "questions": turns("Who?", "Did what?"), "answers": turns("Al", "ran")}
    story["additional_answers"] = {"0": turns("a man", "He ran")}
    (tmp_path / "coqa").mkdir()
    (tmp_path / "coqa/coqa-dev-v1.0.json").write_text(json.dumps({"data": [story]}, indent=1))
    (entry,) = suite_of("coqa", data_dir=str(tmp_path)).entries
    assert [(item.question, item.answers) for item in entry.everything] == [
        ("Al ran.\n\nQ: Who?\n\nA:", ("Al", "a man")),
        ("Al ran.\n\nQ: Who?\n\nA: Al\n\nQ: Did what?\n\nA:", ("ran", "He ran")),
    ]


@pytest.mark.parametrize(("protocol", "output"), [("gpt3", " Unanswerable."), ("harness", "")])
def test_squad_s_unanswerable_questions(tmp_path, protocol, output):
    paragraph = {"context": "Al ran.", "qas": [{"question": "Who sat?", "answers": []}]}
    write_jsonl(tmp_path / "squad/dev-v2.0.json", [{"data": [{"title": "Al", "paragraphs": [paragraph]}]}])
    suite = suite_of("squad", protocol=protocol, data_dir=str(tmp_path))
    assert [score.value for score in suite.evaluate(FakeModel(write=lambda _: output), None)] == [1, 1]


def is_right_sum(name, context, completion):
    (question,) = re.fullmatch(r"\n\nQ: What is ([-+*() \w]+)\?\n\nA:", context).groups()
    widest = max(map(len, re.findall(r"\d+", question)))
    expression = question.replace("plus", "+").replace("minus", "-").replace("times", "*")
    return completion == f" {eval(expression)}" and widest <= int(name[-3])


def is_right_scramble(name, context, completion):
    (seen,), word = re.fullmatch("\n(.*) =", context).groups(), completion[1:]
    return {
        "cycle_letters": len(seen) == len(word) and seen in word * 2,
        "anagrams1": sorted(seen) == sorted(word) and (seen[0], seen[-1]) == (word[0], word[-1]),
        "anagrams2": sorted(seen) == sorted(word) and (seen[:2], seen[-2:]) == (word[:2], word[-2:]),
        "random_insertion": seen[::2] == word and set(seen[1::2]) <= set(" .!/"),
        "reversed_words": seen == word[::-1],
    }[name] and 5 <= len(word) <= 15


@pytest.mark.parametrize("released", [False, True], ids=["generated", "released"])
@pytest.mark.parametrize("task", puzzles.TASKS, ids=lambda task: task.name)
def test_generated_puzzles_follow_the_rules_of_the_released_ones(task, released, request):
    rows, _ = (
        task.harness.data.test(str(request.getfixturevalue("shared_data")))
        if released
        else task.data.test(None)
    )
    is_right = is_right_sum if task in puzzles.ARITHMETIC else is_right_scramble
    checked = [is_right(task.name, **row) for _, row in rows]
    assert len(checked) >= 1000
    assert all(checked)


def test_the_manual_lists_every_task_and_marks_those_without_real_rows(pytestconfig):
    page = (pytestconfig.rootpath / "docs/tasks.md").read_text(encoding="utf-8")
    table = page[page.index("| Task |") : page.index("The groups are")]
    cells = [line.split("|")[1] for line in table.splitlines() if line]
    marked = {name: "†" in cell for cell in cells for name in re.findall(r"`(\w+)`", cell)}
    assert marked == {name: name in written_rows.TASKS for name in TASKS}
