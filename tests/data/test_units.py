import csv
import json

import numpy as np
import pytest

from lmscale.data.lexicon import capitalised_runs, mine_phrases
from lmscale.data.store import CONTINUES, INSIDE
from lmscale.errors import UserError

TEXT = "From 🦉 New  York to Yorkshire, said Ann."
NAMES = [[7, 16], [36, 39]]


@pytest.fixture
def marked(prepare):
    """The text of every unit in a corpus, from its flags."""

    def units(source, kind="entity", **settings):
        corpus, found = prepare(source, **{"tokenizer": "bpe", "vocab_size": 270} | settings), []
        for stream in *corpus.train, *corpus.validation:
            assert len(stream.units) == len(stream.tokens)
            inside = stream.units & INSIDE[kind] > 0
            starts = np.flatnonzero(stream.units[inside] & CONTINUES[kind] == 0)
            found += [
                corpus.tokenizer.decode(ids).strip() for ids in np.split(stream.tokens[inside], starts)[1:]
            ]
        return sorted(found)

    return units


def records(names):
    return [{"text": f"{TEXT} {number}", "names": names} for number in range(25)]


@pytest.mark.parametrize(
    "names",
    [
        NAMES,
        [[*span, "LOC"] for span in NAMES],
        [{"start": a, "end": b} for a, b in NAMES],
        ["New  York", "Ann"],
    ],
)
def test_annotations_reach_the_tokens(marked, jsonl, names):
    assert (
        marked(jsonl("a.jsonl", records(names)), entities="field:names") == ["Ann"] * 25 + ["New  York"] * 25
    )


def test_annotations_in_a_spreadsheet_and_in_a_document_that_the_split_cuts(marked, tmp_path):
    spans = [[a + n * (len(TEXT) + 1), b + n * (len(TEXT) + 1)] for n in range(100) for a, b in NAMES]
    text = "".join(f"{TEXT[:-1]}{chr(200 + n)}\n" for n in range(100))
    with open(tmp_path / "a.csv", "w", newline="") as file:
        csv.writer(file, delimiter=";").writerows([["Text", "Names"], [text, json.dumps(spans)]])
    assert marked(tmp_path / "a.csv", entities="field:names") == ["Ann"] * 100 + ["New  York"] * 100


@pytest.mark.parametrize("names", [[[7, 99]], [[5, 5]], ["Boston"], "Ann", [7, 16], [[1.5, 3]]])
def test_a_bad_annotation_is_reported_with_its_line(marked, jsonl, names):
    with pytest.raises(UserError, match=r"a\.jsonl, line 26, names"):
        marked(jsonl("a.jsonl", records(None) + records(names)), entities="field:names")


@pytest.mark.parametrize(
    ("name", "content"),
    [("names.txt", "\ufeffNEW_YORK\r\n\r\nnew\r\n york \r\n"), ("names.csv", "n;Text\n1;new york\n")],
)
def test_a_lexicon_matches_whole_words_longest_first(marked, jsonl, tmp_path, name, content):
    (tmp_path / name).write_text(content, newline="")
    assert (
        marked(jsonl("a.jsonl", records(None)), "phrase", phrases=str(tmp_path / name)) == ["New  York"] * 25
    )


def test_a_changed_lexicon_makes_another_corpus_and_a_useless_one_is_refused(prepare, jsonl, tmp_path):
    def fingerprint(entry):
        (tmp_path / "names.txt").write_text(entry)
        source = jsonl("a.jsonl", records(None))
        return prepare(
            source, tokenizer="wordpiece", vocab_size=256, entities=str(tmp_path / "names.txt")
        ).fingerprint

    assert fingerprint("ann") != fingerprint("york")
    with pytest.raises(UserError, match="finds no entity"):
        fingerprint("boston")


def test_mining_finds_words_that_belong_together(marked, jsonl, texts):
    lines = texts(300, words=30)
    lines[:20] = [
        line.replace(" ", " hong kong island ", 3).replace("hong kong island", "", 2) for line in lines[:20]
    ]
    assert mine_phrases(lines) == ["hong kong", "hong kong island", "kong island"]
    assert marked(jsonl("a.jsonl", lines), "phrase", phrases="mined") == ["hong kong island"] * 20


def test_capitals_leave_out_ordinary_first_words():
    text = 'However, the train left New York. The Red Cross met Émile. Ann Lee said: "Go."'
    assert [text[a:b] for a, b in capitalised_runs(text)] == ["New York", "Red Cross", "Émile", "Ann Lee"]
