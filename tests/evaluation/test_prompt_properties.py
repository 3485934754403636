"""Prompts for any items, template and context."""

from hypothesis import given
from hypothesis import strategies as st

from lmscale.evaluation.methods import Choose
from lmscale.evaluation.prompts import Draft, Pool, fit
from lmscale.evaluation.task import Form, multiple_choice, open_answer
from lmscale.evaluation.tasks.template import parse_template
from tests.evaluation.fakes import FakeModel

WORDS = st.integers(1, 6).map(lambda count: " ".join("w" * count))


@given(
    st.lists(st.tuples(st.integers(0, 5), st.sampled_from(["q {}", "Q  {}"])), min_size=1, max_size=12),
    st.integers(0, 12),
    st.integers(0, 99),
    st.booleans(),
    st.booleans(),
)
def test_an_item_gets_its_shots_and_never_a_copy_of_itself(questions, shots, seed, fixed, spare):
    items = [
        open_answer(form.format(n), [f"secret{n} #{index}"]) for index, (n, form) in enumerate(questions)
    ]
    pool = Pool(items)
    topics = [n for n, _ in questions]
    assert pool.available(items) == len(items) - max(map(topics.count, topics))
    shots = min(shots, pool.available(items))
    drawn = list(pool.draw(items, shots, seed, fixed, spare))
    for topic, (_, shown) in zip(topics, drawn, strict=True):
        assert len(shown) == len(set(shown)) == shots and f"secret{topic}" not in "".join(shown)
    assert list(pool.draw(items[:2], shots, seed, fixed, spare)) == drawn[:2]


@given(
    st.lists(
        st.tuples(WORDS, st.lists(WORDS, min_size=2, max_size=3), st.lists(WORDS, max_size=6)),
        min_size=1,
        max_size=4,
    ),
    st.integers(1, 40),
    st.booleans(),
)
def test_as_many_whole_demonstrations_are_kept_as_fit(cases, context, drop):
    form = Form(lambda row: [], Choose(), "Do this.\n\n")
    drafts = [Draft(form, multiple_choice(question, choices, 0), shown) for question, choices, shown in cases]
    for (question, choices, shown), fitted in zip(cases, fit(FakeModel(context), drafts, drop), strict=True):
        needed = len(f"Do this. {question} {max(choices)}".split())
        order = shown if drop else shown[::-1]
        fitting = [n for n in range(len(shown) + 1) if needed + len(" ".join(order[:n]).split()) <= context]
        assert fitted.shots_used == max(fitting, default=0)
        assert fitted.truncated == (not fitting if drop else len(shown) not in fitting)
        kept = shown[: fitted.shots_used] if drop else shown
        assert fitted.prompt.prefix == "\n\n".join(["Do this.", *kept, ""])


@given(st.lists(st.text("{}:!x \n\\", max_size=5), min_size=3, max_size=3), st.text(), st.text())
def test_a_template_keeps_its_own_text_and_never_expands_a_cell(texts, first, second):
    a, b, c = (text.replace("{", "{{").replace("}", "}}") for text in texts)
    template = parse_template(f"{a}{{one}}{b}{{two}}{c}{{answer}}", "here")
    question = template.question({"one": first, "two": f"{{one}}{second}."})
    assert question + template.gap == f"{texts[0]}{first.strip()}{texts[1]}{{one}}{second}.{texts[2]}"
