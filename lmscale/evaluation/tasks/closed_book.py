"""Closed-book question answering: Natural Questions, TriviaQA and WebQuestions."""

from collections.abc import Sequence

from lmscale.evaluation.matching import EXACT_MATCH, F1, without_case_or_punctuation
from lmscale.evaluation.methods import Continue, Generate
from lmscale.evaluation.metrics import Metric
from lmscale.evaluation.task import Form, Item, Row, Task, open_answer
from lmscale.evaluation.tasks.sources import Hub, Local, Published

_SHORT_ANSWER = Generate((EXACT_MATCH, F1))


def _asked(frame: str, question: str, answers: Sequence[str]) -> Item:
    return open_answer(frame.format(question), answers, text=" ".join([question, *answers[:1]]))


def _gpt3(question: str, answers: Sequence[str]) -> Item:
    mark = "" if question.endswith(("?", ".")) else "?"
    return _asked("Q: {}\n\nA:", question[:1].upper() + question[1:] + mark, answers)


def _to_first_comma(metric: Metric) -> Generate:
    return Generate.greedy((metric,), stop=("\n", ".", ","))


NATURAL_QUESTIONS = Task(
    "nq_open",
    Published(
        Hub("google-research-datasets/nq_open", "validation"),
        Local(
            "nq_open",
            "NQ-open.dev.jsonl",
            "NQ-open.train.jsonl | NQ-open.efficientqa.dev.1.1.jsonl",
            stand_ins=("NQ-open.efficientqa.dev.1.1.jsonl",),
        ),
    ),
    Form(lambda row: _gpt3(row["question"], row["answer"]), _SHORT_ANSWER),
    Form(
        lambda row: _asked("Q: {}?\nA:", row["question"], row["answer"]),
        _to_first_comma(without_case_or_punctuation(ignored=r"\b(?:[Tt]he|[Aa]n?) ")),
        description="Answer these questions:\n\n",
        separator="\n",
    ),
)

TRIVIAQA = Task(
    "triviaqa",
    Published(
        Hub("mandarjoshi/trivia_qa", "validation", config="rc.nocontext"),
        Local("triviaqa", "validation.jsonl", "train.jsonl"),
    ),
    Form(
        lambda row: _gpt3(row["question"], [row["answer"]["value"], *row["answer"]["aliases"]]), _SHORT_ANSWER
    ),
    Form(
        lambda row: _asked("Question: {}?\nAnswer:", row["question"], row["answer"]["aliases"]),
        _to_first_comma(without_case_or_punctuation()),
    ),
)


def _web_question(row: Row) -> Item:
    """An answer that starts with another is greedy only if that one is, so it needs no request."""
    answers = sorted(set(row["answers"]))
    shortest = [a for a in answers if not any(a != other and a.startswith(other) for other in answers)]
    return _asked("Question: {}\nAnswer:", row["question"], shortest)


WEB_QUESTIONS = Task(
    "webqs",
    Published(Hub("stanfordnlp/web_questions", "test"), Local("webqs", "test.jsonl", "train.jsonl")),
    Form(lambda row: _gpt3(row["question"], row["answers"]), _SHORT_ANSWER),
    Form(_web_question, Continue("exact_match")),
)

TASKS = [NATURAL_QUESTIONS, TRIVIAQA, WEB_QUESTIONS]
