"""Invented rows, in each data set's layout, that reach the special cases of its prompt and its metric."""

import csv

from tests.evaluation.fakes import write_jsonl

PEOPLE = ["Ada", "Bo", "Cy", "Di", "Eli", "Flo", "Gus", "Hal", "Ivy", "Jo", "Kit", "Lu"]


def hellaswag(name, n):
    return {
        "activity_label": "Baking bread",
        "ctx_a": f"[header] How {name} bakes [title] Mix the flour. [step] Add  water.",
        "ctx_b": "then HE" if n % 2 else "",
        "endings": [" kneads it. [substeps] Slowly.", "paints the café.", "sings [title] Rest.", "naps."],
        "label": str(n // 3),
    }


def winograd(name, n):
    before, pronoun = [("it, but ", "it"), ("it. ", "It"), ("it with ", "his")][n % 3]
    start = f"{name} put the cup on the shelf and left {before}"
    options = ["The cup", "The Theory shelf" if n % 2 else name]
    text = f"{start}{pronoun} was  wet."
    return {"text": text, "pronoun": pronoun, "pronoun_loc": len(start), "options": options, "label": n % 2}


def race(name, n):
    problems = [
        {"question": f"{name} went to  _  .", "options": ["school", "sea", "bed", "town"], "answer": "B"},
        {"question": "Who's there?", "options": ["nobody", name, "a cat", "two"], "answer": "B"},
        {"question": "Why?", "options": ["rain", "for fun", "work", "by chance"], "answer": "ABCD"[n % 4]},
    ]
    return {"article": f"{name} sailed away.\nIt rained.", "problems": str(problems[n % 3 :])}


def anli(name, n):
    return {"premise": f"{name} owns {{two}} dogs.", "hypothesis": f"{name} has a pet.", "label": n % 3}


def triviaqa(name, n):
    aliases = [f"The {name} Islands", f"{name}'s Land", f"A.{name}."]
    return {"question": f"Where was {name} born?", "answer": {"value": aliases[0], "aliases": aliases}}


def webqs(name, n):
    return {
        "question": f"what does {name} speak?",
        "answers": [f"{name}ish English", f"Old {name}", f"{name}ish"],
    }


def drop(name, n):
    no_date, date = {"day": "", "month": "", "year": ""}, {"day": "", "month": "May", "year": "1901"}
    kinds = [
        {"number": "12", "date": no_date, "spans": []},
        {"number": "", "date": no_date, "spans": ["the 40-yard pass", f"{name} Jones"]},
        {"number": "", "date": date, "spans": []},
        {"number": "", "date": no_date, "spans": [f"{name}'s 1,200 men"]},
        {"number": "", "date": no_date, "spans": []},
    ]
    return {
        "query_id": name,
        "passage": f"{name} scored twice.",
        "question": "How many?",
        "answer": kinds[n % 4],
        "validated_answers": {field: [kind[field] for kind in kinds[3:]] for field in kinds[0]},
    }


def story(name, n):
    return [
        name,
        f"{name} woke up.",
        'She said, "Hi."',
        "It snowed.",
        "She slid.",
        "She won.",
        "She wept.",
        n % 2 + 1,
    ]


STORY_HEADER = [
    "InputStoryid",
    *(f"InputSentence{n}" for n in (1, 2, 3, 4)),
    *("RandomFifthSentenceQuiz1", "RandomFifthSentenceQuiz2", "AnswerRightEnding"),
]
FILES = [  # how to make a row, its test file, its training file
    (hellaswag, "hellaswag/hellaswag_val.jsonl", "hellaswag/hellaswag_train.jsonl"),
    (winograd, "winograd/test.jsonl", None),
    (race, "race/test.jsonl", None),
    *((anli, f"anli/test_r{n}.jsonl", f"anli/train_r{n}.jsonl") for n in (1, 2, 3)),
    (triviaqa, "triviaqa/validation.jsonl", "triviaqa/train.jsonl"),
    (webqs, "webqs/test.jsonl", "webqs/train.jsonl"),
    (drop, "drop/validation.jsonl", "drop/train.jsonl"),
    (story, "storycloze/cloze_test_test__spring2016.csv", "storycloze/cloze_test_val__spring2016.csv"),
]
TASKS = {"anli_r1", "anli_r2", "anli_r3", *(test.split("/")[0] for _, test, _ in FILES)} - {"anli"}


def write_all(folder):
    for make, *names in FILES:
        for name, suffix in zip(filter(None, names), ("", "son"), strict=False):
            rows = [make(person + suffix, n) for n, person in enumerate(PEOPLE)]
            if name.endswith(".jsonl"):
                write_jsonl(folder / name, rows)
                continue
            (folder / name).parent.mkdir(exist_ok=True)
            with (folder / name).open("w", newline="") as file:
                csv.writer(file).writerows([STORY_HEADER, *rows])
