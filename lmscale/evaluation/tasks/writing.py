"""Translation and summaries: WMT14 French and English, and CNN/Daily Mail."""

import functools
import re
from collections.abc import Iterator

from etils import epath

from lmscale.evaluation.methods import Generate
from lmscale.evaluation.overlap import corpus_metric, rouge_metrics
from lmscale.evaluation.task import Form, Item, Row, Task, open_answer
from lmscale.evaluation.tasks.sources import Hub, Local, Published, aligned, lines, reshaped

_LANGUAGES = {"fr": "French", "en": "English"}


def _read_pairs(french: epath.Path, english: epath.Path) -> Iterator[tuple[str, Row]]:
    for number, pair in enumerate(aligned([french, english], lines(french), lines(english)), 1):
        if "".join(pair).strip():
            yield f"{french}, line {number}", {"translation": dict(zip(_LANGUAGES, pair, strict=True))}


def _wmt14(source: str, target: str) -> Task:
    def item(row: Row, frame: str, lead: str = "") -> Item:
        given, wanted = row["translation"][source], row["translation"][target]
        return open_answer(frame.format(given), [wanted], shown=lead + wanted, text=f"{given} {wanted}")

    bleu, chrf, ter = map(corpus_metric, ("bleu", "chrf", "ter"))
    search = Generate((bleu, chrf), max_tokens=128)
    labelled = f"{_LANGUAGES[source]} phrase: {{}}\n{_LANGUAGES[target]} phrase:"
    return Task(
        f"wmt14_{source}_{target}",
        Published(
            Hub("wmt/wmt14", "test", "validation", "fr-en"),
            Local(
                "wmt14_fr_en",
                "newstest2014-fren.fr + newstest2014-fren.en",
                "newstest2013.fr + newstest2013.en",
                _read_pairs,
            ),
        ),
        Form(
            functools.partial(item, frame=f"Q: What is the {_LANGUAGES[target]} translation of {{}} A:"),
            search,
            few_shot=Form(functools.partial(item, frame="{} ="), search),
        ),
        Form(functools.partial(item, frame=labelled, lead=" "), Generate.greedy((bleu, chrf, ter))),
        harness_name=f"wmt14-{source}-{target}",
    )


def _first_three_sentences(text: str) -> str:
    return " ".join(re.split(r"(?<=[.!?])\s+|(?<=[.!?][\"”])\s+", text.strip())[:3])


def _article(row: Row, frame: str = "{}\nTL;DR:") -> Item:
    return open_answer(frame.format(row["article"]), [row["highlights"]])


def _article_row(row: Row) -> Row:
    """Spec-Bench's excerpt has its own fields."""
    if "turns" not in row:
        return row
    return {"article": row["turns"][0].removeprefix("Summarize: "), "highlights": row["reference"][0]}


ROUGE = rouge_metrics()
_sampled = functools.partial(Generate, ROUGE, 100, beams=1, top_k=2, extract=_first_three_sentences)
_SPEC_BENCH = "spec_bench_summarization.jsonl"

TLDR = Task(
    "tldr",
    Published(
        Hub("abisee/cnn_dailymail", "test", None, "3.0.0"),
        Local("cnn_dailymail", f"test.jsonl | {_SPEC_BENCH}", None, reshaped(_article_row), (_SPEC_BENCH,)),
    ),
    Form(_article, _sampled(stop=()), few_shot=Form(_article, _sampled(stop=("\n\n",)))),
    Form(
        functools.partial(_article, frame="Summarize the following article:\n\n{}\n\nSummary:"),
        Generate.greedy(ROUGE, ("\n\n",), max_tokens=128),
    ),
    harness_name="cnn_dailymail_abisee",
)

WMT14 = [_wmt14("fr", "en"), _wmt14("en", "fr")]
TASKS = [*WMT14, TLDR]
