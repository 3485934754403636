"""The eight tasks of SuperGLUE, and ANLI, which is asked like its inference tasks."""

import dataclasses
import functools
import re
from collections.abc import Callable, Sequence

from lmscale.evaluation.matching import SQUAD_METRICS, squad_words
from lmscale.evaluation.methods import Choose, Generate
from lmscale.evaluation.metrics import Metric, class_f1
from lmscale.evaluation.task import Form, Item, Row, Task, multiple_choice
from lmscale.evaluation.tasks.sources import Hub, Local, Published, reshaped

_NO_YES = ("no", "yes")
_SUMMED = Choose(("acc",))
_PER_TOKEN = Choose(("acc_per_token", "acc"))


def _data(folder: str, convert: Callable[[Row], Row | list[Row]] = dict, config: str = "") -> Published:
    return Published(
        Hub("aps/super_glue", "validation", config=config or folder.lower()),
        Local(
            f"superglue/{folder}",
            "val.jsonl | dev32.jsonl",
            "train.jsonl",
            reshaped(convert),
            ("dev32.jsonl",),
        ),
    )


def _numbered(*labels: str) -> Callable[[Row], Row]:
    return lambda row: {**row, "label": {name: n for n, name in enumerate(labels)}[row["label"]]}


def _classify(
    frame: str, labels: Sequence[str], words: str = "{premise} {hypothesis}"
) -> Callable[[Row], Item]:
    return lambda row: multiple_choice(
        frame.format_map(row), labels, row["label"], text=words.format_map(row)
    )


BOOLQ = Task(
    "boolq",
    _data("BoolQ"),
    Form(_classify("{passage}\nquestion: {question}?\nanswer:", _NO_YES, "{passage} {question}"), _PER_TOKEN),
    Form(_classify("{passage}\nQuestion: {question}?\nAnswer:", _NO_YES, "{passage} {question}"), _SUMMED),
)


def _cb(frame: str, labels: Sequence[str], method: Choose) -> Form:
    return Form(_classify(frame, labels), dataclasses.replace(method, trailing=(class_f1("f1", labels),)))


CB = Task(
    "cb",
    _data("CB", _numbered("entailment", "contradiction", "neutral")),
    _cb(
        "{premise}\nquestion: {hypothesis}. true, false, or neither?\nanswer:",
        ("true", "false", "neither"),
        _PER_TOKEN,
    ),
    _cb(
        "{premise}\nQuestion: {hypothesis}. True, False, or Neither?\nAnswer:",
        ("True", "False", "Neither"),
        _SUMMED,
    ),
)

RTE = Task(
    "rte",
    _data("RTE", _numbered("entailment", "not_entailment")),
    Form(
        _classify("{premise}\nquestion: {hypothesis} True or False?\nanswer:", ("True", "False")), _PER_TOKEN
    ),
    Form(_classify("{premise}\nQuestion: {hypothesis} True or False?\nAnswer:", ("True", "False")), _SUMMED),
    harness_name="sglue_rte",
)


def _anli(round_: int) -> Task:
    asked, labels = "{premise}\nQuestion: {hypothesis} True, False, or Neither?", ("True", "Neither", "False")
    test, train = f"test_r{round_}", f"train_r{round_}"
    return Task(
        f"anli_r{round_}",
        Published(Hub("facebook/anli", test, train), Local("anli", f"{test}.jsonl", f"{train}.jsonl")),
        Form(_classify(f"anli {round_}: anli {round_}: {asked}", labels), _PER_TOKEN),
        Form(_classify(f"{asked}\nAnswer:", labels), _SUMMED),
    )


def _copa(row: Row, lead: str = "") -> Item:
    start = row["premise"].strip()[:-1] + {"cause": " because", "effect": " therefore"}[row["question"]]
    choices = (lead + row[name][0].lower() + row[name][1:] for name in ("choice1", "choice2"))
    return multiple_choice(start, choices, row["label"])


COPA = Task("copa", _data("COPA"), Form(_copa, Choose()), Form(functools.partial(_copa, lead=" "), _SUMMED))


_SAME_WAY = "Is the word '{word}' used in the same way in the two sentences above?"
_wic = functools.partial(_classify, labels=_NO_YES, words="{sentence1} {sentence2}")


def _wic_as_inflected(row: Row) -> Item:
    item = _wic("Sentence 1: {sentence1}\nSentence 2: {sentence2}\nQuestion: " + _SAME_WAY + "\nAnswer:")
    return item({**row, "word": row["sentence1"][row["start1"] : row["end1"]]})


WIC = Task(
    "wic",
    _data("WiC"),
    Form(_wic("{sentence1}\n{sentence2}\nquestion: " + _SAME_WAY + "\nanswer:"), _PER_TOKEN),
    Form(_wic_as_inflected, _SUMMED),
)


def _wsc_prompt(row: Row, question: str) -> str:
    text, pronoun = row["text"], row["span2_text"]
    before = " ".join(text.split()[: row["span2_index"]])
    passage = f"{before} *{pronoun}*{text[len(before) + 1 + len(pronoun) :]}"
    for space in (r" (?=n't|\))|(?<=\() ", '(?<=") ', ' (?=")', " (?=['.,])"):
        passage = re.sub(space, "", passage)
    return f"Passage: {passage}\nQuestion: In the passage above, {question.format_map(row)}\nAnswer:"


def _wsc_yes_or_no(row: Row) -> Item:
    prompt = _wsc_prompt(row, 'does the pronoun "*{span2_text}*" refer to "*{span1_text}*"?')
    return multiple_choice(prompt, _NO_YES, row["label"], text=row["text"])


def _wsc_name_the_noun(row: Row) -> Item:
    """The row tells of one noun only whether it is the right one, so a false row has no answer."""
    noun = (row["span1_text"].lower(),)
    prompt = _wsc_prompt(row, 'what does the pronoun "*{span2_text}*" refer to?')
    return Item(prompt, {0: (), 1: noun}[row["label"]], names=noun, text=row["text"])


def _agrees_on_the_noun(prediction: str, item: Item) -> float:
    said, noun = set(squad_words(prediction)), set(squad_words(item.names[0]))
    return float((bool(said) and (said <= noun or noun <= said)) == bool(item.answers))


WSC = Task(
    "wsc",
    _data("WSC", lambda row: {**row, **row["target"]}, "wsc.fixed"),
    Form(
        _wsc_name_the_noun,
        Generate((Metric("acc", _agrees_on_the_noun),)),
        "Final Exam with Answer Key\nInstructions: Please carefully read the following passages. For each "
        "passage, you must identify which noun the pronoun marked in *bold* refers to.\n=====\n\n",
    ),
    Form(_wsc_yes_or_no, _SUMMED),
)


def _multirc_rows(row: Row) -> list[Row]:
    return [
        {
            "paragraph": row["passage"]["text"],
            "question": asked["question"],
            "answer": a["text"],
            "label": a["label"],
        }
        for asked in row["passage"]["questions"]
        for a in asked["answers"]
    ]


def _multirc(row: Row) -> Item:
    asked, truths = f"{row['paragraph']}\n\n{row['question']}", ("False", "True")
    choices = (f"- [{truth}] {row['answer']}" for truth in truths)
    return multiple_choice(asked, choices, row["label"], gap="\n", names=truths, group=asked, text=asked)


def _multirc_harness(row: Row) -> Item:
    # A correct answer's label, 1, selects "no". The harness has it so, and its numbers are to be reproduced.
    choices = (f"{row['answer']}\nIs the answer correct? {verdict}" for verdict in ("yes", "no"))
    asked = "{paragraph}\nQuestion: {question}\nAnswer:".format_map(row)
    return multiple_choice(asked, choices, row["label"], text="{paragraph} {question}".format_map(row))


_WHOLE_QUESTION = Metric("exact_match", lambda said, item: float(said in item.answers), whole_group=True)

MULTIRC = Task(
    "multirc",
    _data("MultiRC", _multirc_rows),
    Form(
        _multirc,
        Choose(_PER_TOKEN.accuracies, leading=(_WHOLE_QUESTION, class_f1("f1", ["True"]))),
        "READING COMPREHENSION ANSWER KEY\n\n",
    ),
    Form(_multirc_harness, _SUMMED),
)


def _record_rows(row: Row) -> list[Row]:
    text = row["passage"]["text"]
    entities = [text[span["start"] : span["end"] + 1] for span in row["passage"]["entities"]]
    return [
        {
            "passage": text,
            "query": qa["query"],
            "entities": entities,
            "answers": [a["text"] for a in qa["answers"]],
        }
        for qa in row["qas"]
    ]


def _record(row: Row, bullet: str = "- ", gap: str = "", grouped: bool = True) -> Item:
    story, *highlights = row["passage"].strip().split("\n@highlight\n")
    entities, answers = sorted(set(row["entities"])), sorted(set(row["answers"]))
    shown, *choices = (
        bullet + row["query"].replace("@placeholder", name) for name in [answers[0], *entities]
    )
    return Item(
        story + "\n\n" + "".join(f"{bullet}{highlight}.\n" for highlight in highlights),
        tuple(answers),
        tuple(choices),
        tuple(index for index, name in enumerate(entities) if name in answers),
        gap,
        names=tuple(entities),
        shown=shown,
        group=story if grouped else "",
    )


RECORD = Task(
    "record",
    _data("ReCoRD", _record_rows),
    Form(_record, Choose(_PER_TOKEN.accuracies, leading=SQUAD_METRICS[::-1])),
    Form(
        functools.partial(_record, bullet="  - ", gap=" ", grouped=False),
        Choose(("acc",), leading=SQUAD_METRICS),
    ),
)

SUPERGLUE = [BOOLQ, CB, COPA, MULTIRC, RECORD, RTE, WIC, WSC]
ANLI = [_anli(round_) for round_ in (1, 2, 3)]
TASKS = [*SUPERGLUE, *ANLI]
