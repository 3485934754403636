"""Language modelling and completion: LAMBADA, HellaSwag, StoryCloze and WikiText."""

import functools
import re
from collections.abc import Iterator

from etils import epath

from lmscale.evaluation.methods import Choose, Continue, Perplexity
from lmscale.evaluation.task import Form, Item, Row, Task, multiple_choice
from lmscale.evaluation.tasks.sources import Hub, Local, Published, lines, records, reshaped


def _last_word(row: Row, blank: str = "", lead: str = "") -> Item:
    passage, word = row["text"].rsplit(" ", 1)
    return Item(passage + blank, (word,), shown=lead + word, text=row["text"])


_LAST_WORD = Continue(with_perplexity=True)

LAMBADA = Task(
    "lambada",
    Published(
        Hub("EleutherAI/lambada_openai", "test", None, "default"), Local("lambada", "lambada_test.jsonl")
    ),
    Form(
        _last_word,
        _LAST_WORD,
        few_shot=Form(functools.partial(_last_word, blank=" ____. ->"), _LAST_WORD, "Fill in blank:\n\n"),
    ),
    Form(functools.partial(_last_word, lead=" "), _LAST_WORD),
    harness_name="lambada_openai",
)


def _without_wikihow_tags(text: str) -> str:
    return re.sub(r"\[.*?\]", "", text.strip().replace(" [title]", ". ")).replace("  ", " ")


def _hellaswag(row: Row) -> Item:
    start = _without_wikihow_tags(f"{row['activity_label']}: {row['ctx_a']} {row['ctx_b'].capitalize()}")
    return multiple_choice(start, map(_without_wikihow_tags, row["endings"]), int(row["label"]))


HELLASWAG = Task(
    "hellaswag",
    Published(
        Hub("Rowan/hellaswag", "validation"),
        Local("hellaswag", "hellaswag_val.jsonl | validation.jsonl", "hellaswag_train.jsonl | train.jsonl"),
    ),
    Form(_hellaswag, Choose()),
    Form(_hellaswag, Choose(("acc", "acc_norm"))),
)

_STORY_COLUMNS = {
    **{f"input_sentence_{n}": f"InputSentence{n}" for n in (1, 2, 3, 4)},
    **{f"sentence_quiz{n}": f"RandomFifthSentenceQuiz{n}" for n in (1, 2)},
    "answer_right_ending": "AnswerRightEnding",
}


def _story(row: Row) -> Item:
    *story, first, second, right = (row[name] for name in _STORY_COLUMNS)
    return multiple_choice(" ".join(story), (first, second), right - 1)


def _story_row(row: Row) -> Row:
    renamed = {name: row[column].strip() for name, column in _STORY_COLUMNS.items()}
    return renamed | {"answer_right_ending": int(renamed["answer_right_ending"])}


STORYCLOZE = Task(
    "storycloze",
    Published(
        None,
        Local(
            "storycloze",
            "cloze_test_test__spring2016.csv",
            "cloze_test_val__spring2016.csv",
            reshaped(
                _story_row,
                functools.partial(records, required=list(_STORY_COLUMNS.values())),
            ),
        ),
    ),
    Form(_story, Choose()),
    Form(_story, Choose(("acc",))),
    harness_name="storycloze_2016",
)

# Undoes WikiText's spaces around punctuation, with the result that lm-evaluation-harness scores.
_DETOKENIZE = (
    ("s '", "s'"),
    (r" @([-,.])@ ", r"\1"),
    *((f" {re.escape(mark)} ", f"{mark} ") for mark in ":;.!?,"),
    *((rf"\{a}\s*([^\{b}]*?)\s*\{b}", rf"{a}\1{b}") for a, b in ("()", "[]", "{}", '""', "''")),
    *((" ".join(marks), marks) for marks in ("====", "===", "==")),
    (" ° ", "°"),
    (" \n", "\n"),
    ("\n ", "\n"),
    (" N ", " 1 "),
    (" 's", "'s"),
)


def _page(row: Row) -> Item:
    text = row["page"]
    for pattern, replacement in _DETOKENIZE:
        text = re.sub(pattern, replacement, text)
    return Item(text, (), text=row["page"])


def _read_pages(path: epath.Path) -> Iterator[tuple[str, Row]]:
    page: list[str] = []
    for line in lines(path):
        if re.fullmatch(r"\s*= (?!=).*(?<!=) =\s*", line):
            if "".join(page).strip():
                yield str(path), {"page": "\n".join(page)}
            page = []
        page.append(line)
    if page:
        yield str(path), {"page": "\n".join([*page, ""])}


WIKITEXT = Task(
    "wikitext",
    Published(
        Hub("EleutherAI/wikitext_document_level", "test", None, "wikitext-2-raw-v1"),
        Local("wikitext2", "wiki.test.raw", read=_read_pages),
    ),
    Form(_page, Perplexity()),
    Form(_page, Perplexity()),
)

TASKS = [LAMBADA, HELLASWAG, STORYCLOZE, WIKITEXT]
