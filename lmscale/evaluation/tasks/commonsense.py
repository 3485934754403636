"""Common sense and school science: PIQA, ARC, OpenBookQA, CommonsenseQA, WinoGrande and Winograd."""

import functools
from collections.abc import Iterator

from etils import epath

from lmscale.evaluation.methods import Choose
from lmscale.evaluation.task import Form, Item, Row, Task, blaming, multiple_choice
from lmscale.evaluation.tasks.sources import Hub, Local, Published, aligned, lines, records, reshaped

_ASKED = "Question: {}\nAnswer:"
_SUMMED = Choose(("acc",))
_SUMMED_AND_PER_CHARACTER = Choose(("acc", "acc_norm"))
_UNCONDITIONAL = Choose(("acc_unconditional", *Choose().accuracies), unconditional="Answer:")


def _piqa(row: Row, frame: str = "{}") -> Item:
    solutions, gold = (row["sol1"], row["sol2"]), int(row["label"])
    return multiple_choice(
        frame.format(row["goal"]), solutions, gold, text=f"{row['goal']} {solutions[gold]}"
    )


def _read_piqa(questions: epath.Path, labels: epath.Path) -> Iterator[tuple[str, Row]]:
    filled = filter(str.strip, lines(labels))
    for (place, row), label in aligned([questions, labels], records(questions), filled):
        with blaming(f"{labels}, {label!r},"):
            number = int(label)
        yield place, {**row, "label": number}


PIQA = Task(
    "piqa",
    Published(
        Hub("baber/piqa", "validation"),
        Local("piqa", "valid.jsonl + valid-labels.lst", "train.jsonl + train-labels.lst", _read_piqa),
    ),
    Form(_piqa, Choose()),
    Form(functools.partial(_piqa, frame=_ASKED), _SUMMED_AND_PER_CHARACTER),
)


def _exam(row: Row, frame: str = _ASKED, field: str = "question") -> Item:
    texts, labels, key = row["choices"]["text"], row["choices"]["label"], row["answerKey"].strip()
    if key not in labels:
        raise ValueError(f"its answerKey {key!r} is none of its labels")
    gold = labels.index(key)
    return multiple_choice(frame.format(row[field]), texts, gold, text=f"{row[field]} {texts[gold]}")


def _without_repeats(row: Row) -> Item:
    """Some questions list a choice twice, and the right one would tie with its copy."""
    item = _exam(row)
    choices = list(dict.fromkeys(item.choices))
    return multiple_choice(item.question, choices, choices.index(item.answers[0]), text=item.text)


def _lettered(row: Row) -> Item:
    item, letters = _exam(row), "ABCDE"
    listed = "".join(f"\n{letter}. {text}" for letter, text in zip(letters, item.choices, strict=True))
    return multiple_choice(
        _ASKED.format(row["question"].strip() + listed), letters, item.gold[0], text=item.text
    )


@reshaped
def _read_exam(row: Row) -> Row:
    stem, choices = row["question"]["stem"], row["question"]["choices"]
    by_field = {field: [choice[field] for choice in choices] for field in ("text", "label")}
    return {"question": stem, "question_stem": stem, "choices": by_field, "answerKey": row["answerKey"]}


ARC = [
    Task(
        f"arc_{level.lower()}",
        Published(
            Hub("allenai/ai2_arc", "test", config=f"ARC-{level}"),
            Local("arc", f"ARC-{level}-Test.jsonl", f"ARC-{level}-Train.jsonl", _read_exam),
        ),
        Form(_exam, _UNCONDITIONAL),
        Form(_exam, _SUMMED_AND_PER_CHARACTER),
    )
    for level in ("Easy", "Challenge")
]

_stem = functools.partial(_exam, frame="{}", field="question_stem")

OPENBOOKQA = Task(
    "openbookqa",
    Published(
        Hub("allenai/openbookqa", "test", config="main"),
        Local("openbookqa", "test.jsonl", "train.jsonl", _read_exam),
    ),
    Form(_stem, _UNCONDITIONAL),
    Form(_stem, _SUMMED_AND_PER_CHARACTER),
)

COMMONSENSEQA = Task(
    "commonsenseqa",
    Published(
        Hub("tau/commonsense_qa", "validation"),
        Local("commonsenseqa", "dev_rand_split.jsonl", "train_rand_split.jsonl", _read_exam),
    ),
    Form(_without_repeats, Choose()),
    Form(_lettered, _SUMMED),
    harness_name="commonsense_qa",
)


def _winogrande(row: Row, harness: bool = False) -> Item:
    before, after = row["sentence"].split("_", 1)
    ending = " " + after.strip() if harness else after or "."
    return multiple_choice(before, (row["option1"], row["option2"]), int(row["answer"]) - 1, ending=ending)


WINOGRANDE = Task(
    "winogrande",
    Published(
        Hub("allenai/winogrande", "validation", config="winogrande_xl"),
        Local("winogrande", "dev.jsonl", "train_xl.jsonl | train_s.jsonl", stand_ins=("train_s.jsonl",)),
    ),
    Form(_winogrande, _SUMMED),
    Form(functools.partial(_winogrande, harness=True), _SUMMED),
)

_POSSESSIVES = {"my", "his", "her", "our", "their"}
_NOT_NAMES = {"a", "an", "the", "she", "he", "it", "they", *_POSSESSIVES} - {"our"}


def _winograd(row: Row, lead: str = "") -> Item:
    text, at, pronoun = row["text"].replace("  ", " "), row["pronoun_loc"], row["pronoun"]

    def in_place_of_pronoun(option: str) -> str:
        first = option.split()[0]
        if text[at - 2] != "." and first.istitle() and first.lower() in _NOT_NAMES:
            option = option.replace(first, first.lower())
        return option + "'s" * (pronoun.lower() in _POSSESSIVES)

    options = map(in_place_of_pronoun, row["options"])
    return multiple_choice(
        text[:at], options, row["label"], ending=lead + text[at + len(pronoun) :], text=text
    )


WINOGRAD = Task(
    "winograd",
    Published(Hub("lighteval/winograd_wsc", "test", None, "wsc273"), Local("winograd", "test.jsonl")),
    Form(_winograd, _SUMMED),
    Form(functools.partial(_winograd, lead=" "), _SUMMED),
    harness_name="wsc273",
)

TASKS = [PIQA, *ARC, OPENBOOKQA, COMMONSENSEQA, WINOGRANDE, WINOGRAD]
