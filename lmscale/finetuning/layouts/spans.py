"""Questions with answers in a passage: a question a record, or SQuAD's articles."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any

from etils import epath

from lmscale.data.cells import find_field, is_missing, text_of, without_point
from lmscale.data.json_records import has_entries, json_entries
from lmscale.data.tables import record_format
from lmscale.evaluation.task import Row, blaming
from lmscale.finetuning.records import Item, Split, Usual, read_items

USUAL = Usual(("question + context", "question + passage", "question + text"), ("answers", "answer"))


def read_spans(split: Split) -> Iterator[Item]:
    if split.path and record_format(split.path) == "json" and has_entries(split.path):
        split = dataclasses.replace(split, given=functools.partial(_questions, split.path))
    return read_items(split, USUAL, _convert)


def _questions(path: epath.Path) -> Iterator[tuple[str, Row]]:
    for place, entry in json_entries(path):
        if "question" in entry:  # a flat list, as transformers' examples take it
            yield place, entry
            continue
        with blaming(place):
            rows = [{**row, "context": own["context"]} for own in entry["paragraphs"] for row in own["qas"]]
        yield from ((f"{path}, question {row['id']}" if "id" in row else place, row) for row in rows)


def _convert(row: Row, texts: list[Any], given: Any) -> tuple[list[str], Any]:
    """Answers come as SQuAD lists them, as the hub does, or as one plain text."""
    if len(texts) != 2:
        raise ValueError("it needs a question and a passage, which columns.text and columns.pair name")
    question, passage = map(text_of, texts)
    if not (question + passage).strip():
        raise ValueError("its question and its passage are empty")
    if given is None:
        return [question.strip(), passage], None
    if isinstance(given, Mapping):
        pairs = list(zip(given["text"], given["answer_start"], strict=True))
    elif isinstance(given, list):
        pairs = [
            (one["text"], one["answer_start"]) if isinstance(one, Mapping) else (one, None) for one in given
        ]
    else:
        pairs = [(text_of(given).strip(), row.get(find_field("answer_start", row, "A record") or ""))]
    answers = tuple(_located(text_of(text), start, passage) for text, start in pairs if text != "")
    return [question.strip(), passage], answers


def _located(answer: str, start: Any, passage: str) -> tuple[str, int]:
    if is_missing(start) or not (typed := without_point(str(start).strip())):
        if answer not in passage:
            raise ValueError(f"its passage does not have the answer {answer[:40]!r}")
        return answer, passage.index(answer)
    if not typed.isdecimal():
        raise ValueError(f"its answer_start, {typed[:40]!r}, is no number of characters")
    if not passage[int(typed) :].startswith(answer):
        raise ValueError(f"its passage does not have the answer {answer[:40]!r} at {typed}")
    return answer, int(typed)
