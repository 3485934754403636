"""Reading comprehension: RACE, SQuAD, CoQA and DROP."""

import ast
import itertools
from collections.abc import Iterator

from etils import epath

from lmscale.data.json_records import json_entries
from lmscale.evaluation import matching
from lmscale.evaluation.matching import SPAN_SEPARATOR, SQUAD_METRICS, squad_words
from lmscale.evaluation.methods import Choose, Generate
from lmscale.evaluation.metrics import Metric
from lmscale.evaluation.task import Form, Item, Row, Task, blaming, multiple_choice, open_answer
from lmscale.evaluation.tasks.sources import Hub, Local, Published, records, reshaped


def _problems(row: Row) -> list[tuple[str, list[str], int]]:
    problems = ast.literal_eval(row["problems"])  # the hub's copy holds them as the text of a Python list
    return [(p["question"], p["options"], list("ABCD").index(p["answer"])) for p in problems]


def _race(row: Row) -> list[Item]:
    article = row["article"]
    return [
        multiple_choice(f"Article:\n{article}\n\nQ: {question}\n\nA:", options, gold, group=article)
        for question, options, gold in _problems(row)
    ]


def _race_last_question(row: Row) -> Item:
    *earlier, (last, options, gold) = _problems(row)
    solved = "".join(
        f"{question[:-5]}{choices[right]}\n"
        if question.endswith("  _  .")
        else f"Question: {question}\nAnswer: {choices[right]}\n"
        for question, choices, right in earlier
    )
    return multiple_choice(f"Article: {row['article']}\n\n{solved}{last}", options, gold)


RACE = Task(
    "race",
    Published(Hub("EleutherAI/race", "test", None, "high"), Local("race", "test.jsonl")),
    Form(_race, Choose(("acc_unconditional", *Choose().accuracies), unconditional="A:")),
    Form(_race_last_question, Choose(("acc",))),
)

_NO_ANSWER = "unanswerable"


def _squad_rows(article: Row) -> list[Row]:
    return [
        {
            "title": article["title"],
            "context": paragraph["context"],
            "question": qa["question"],
            "answers": {"text": [answer["text"] for answer in qa["answers"]]},
        }
        for paragraph in article["paragraphs"]
        for qa in paragraph["qas"]
    ]


def _squad(row: Row) -> Item:
    title = row["title"].replace("_", " ")
    asked = f"Title: {title}\n\nBackground: {row['context']}\n\nQ: {row['question']}\n\nA:"
    return open_answer(asked, row["answers"]["text"] or [_NO_ANSWER], group=row["context"])


def _squad_harness(row: Row) -> Item:
    asked = "Title: {title}\n\nBackground: {context}\n\nQuestion: {question}\n\nAnswer:".format_map(row)
    answers = row["answers"]["text"]
    # SQuAD 2.0's script expects an empty output where there is no answer.
    return open_answer(asked, list(filter(squad_words, answers)) or [""], shown=(answers or [_NO_ANSWER])[0])


SQUAD = Task(
    "squad",
    Published(
        Hub("lighteval/squad_v2", "validation"),
        Local(
            "squad",
            "dev-v2.0.json | xquad.en.json",
            "train-v2.0.json",
            reshaped(_squad_rows, json_entries),
            stand_ins=("xquad.en.json",),
        ),
    ),
    Form(_squad, Generate((matching.F1, matching.EXACT_MATCH))),
    Form(_squad_harness, Generate.greedy(SQUAD_METRICS)),
    harness_name="squadv2",
)


def _turns(row: Row) -> Iterator[tuple[str, list[str]]]:
    """For each turn, the conversation up to its question, and every person's answer."""
    others = [person["input_text"] for person in (row.get("additional_answers") or {}).values()]
    so_far = row["story"] + "\n\n"
    pairs = zip(row["questions"]["input_text"], row["answers"]["input_text"], strict=True)
    for turn, (question, answer) in enumerate(pairs):
        so_far += f"Q: {question}\n\nA:"
        yield so_far, [answer, *(said for answers in others for said in answers[turn : turn + 1] if said)]
        so_far += f" {answer}\n\n"


def _coqa(row: Row) -> list[Item]:
    return [
        open_answer(asked, answers, group=row["story"], text=row["story"]) for asked, answers in _turns(row)
    ]


def _coqa_last_turn(row: Row) -> Item:
    *_, (asked, answers) = _turns(row)
    distinct: dict[str, str] = {}
    for answer in answers:
        distinct.setdefault(answer.lower(), answer)
    return open_answer(asked, list(distinct.values()), text=row["story"])


def _conversation(story: str, questions: list[str], answers_by_person: list[list[str]]) -> Row:
    first, *others = ({"input_text": answers} for answers in answers_by_person)
    return {
        "story": story,
        "questions": {"input_text": questions},
        "answers": first,
        "additional_answers": {str(number): answers for number, answers in enumerate(others)},
    }


def _published_conversation(entry: Row) -> Row:
    lists = [entry["questions"], entry["answers"], *entry.get("additional_answers", {}).values()]
    questions, *answers = ([turn["input_text"] for turn in turns] for turns in lists)
    return _conversation(entry["story"], questions, answers)


def _read_coqa(path: epath.Path) -> Iterator[tuple[str, Row]]:
    """CoQA's own JSON, or JSONL with one turn a line."""
    if ".jsonl" not in path.name:
        yield from reshaped(_published_conversation, json_entries)(path)
        return
    turns = records(path, required=["story", "question", "answers"])
    for story, found in itertools.groupby(turns, lambda placed: placed[1]["story"]):
        places, rows = zip(*found, strict=True)
        with blaming(places[0]):
            answers = [list(person) for person in zip(*(row["answers"] for row in rows), strict=True)]
            conversation = _conversation(story, [row["question"] for row in rows], answers)
        yield places[0], conversation


def _coqa_metrics(words: matching.Words) -> tuple[Metric, ...]:
    f1, equal = matching.overlap(words), matching.equal(words)
    return matching.leave_one_out("f1", f1), matching.leave_one_out("exact_match", equal)


COQA = Task(
    "coqa",
    Published(
        Hub("EleutherAI/coqa", "validation"),
        Local("coqa", "coqa-dev-v1.0.json | dev.turns.jsonl", "coqa-train-v1.0.json", _read_coqa),
    ),
    Form(_coqa, Generate(_coqa_metrics(matching.answer_words))),
    Form(
        _coqa_last_turn,
        Generate.greedy(
            _coqa_metrics(squad_words), ("\nQ:",), extract=lambda text: text.strip().split("\n")[0]
        ),
    ),
)


def _drop_answers(row: Row) -> list[str]:
    first, more = row["answer"], row["validated_answers"]
    numbers, spans, dates = ([first[field], *more[field]] for field in ("number", "spans", "date"))
    answers = (
        number or SPAN_SEPARATOR.join(parts) or "{day} {month} {year}".format_map(date).strip()
        for number, parts, date in zip(numbers, spans, dates, strict=True)
    )
    return [answer for answer in dict.fromkeys(answers) if answer.strip()]


def _drop(row: Row) -> Item:
    asked, answers = "Passage: {passage}\nQuestion: {question}\nAnswer:".format_map(row), _drop_answers(row)
    shown = "".join(answers[:1]).replace(SPAN_SEPARATOR, ", ")
    return Item(asked, tuple(answers), shown=shown, group=row["passage"])


def _drop_harness(row: Row) -> Item:
    # The harness's demonstrations show the names of the answer's fields where the answer should be.
    asked, shown = "{passage} {question}".format_map(row), ",".join(row["answer"])
    return Item(asked, tuple(_drop_answers(row)), gap="", shown=shown, text=asked)


DROP = Task(
    "drop",
    Published(Hub("EleutherAI/drop", "validation"), Local("drop", "validation.jsonl", "train.jsonl")),
    Form(_drop, Generate(matching.DROP_METRICS)),
    Form(_drop_harness, Generate.greedy(matching.DROP_METRICS, (".",))),
)

TASKS = [RACE, SQUAD, COQA, DROP]
