import re
from collections import Counter

import pytest

from lmscale.data import builtin


def test_the_rules():
    answers = [rule("stack") for rule in builtin.RULES.values()]
    assert answers == ["stack", "STACK", "kcats", "tacks", "s", "k"]


def test_no_document_holds_an_evaluation_word():
    seen = set(re.findall("[a-z]+", " ".join(builtin.documents()).lower()))
    assert len(builtin.held_out_words()) > 200
    assert seen.isdisjoint(builtin.held_out_words())


def test_each_puzzle_follows_one_rule_and_all_rules_are_equally_common():
    counts = Counter()
    for text in builtin.rule_documents():
        pairs = [line.split("=") for line in text.splitlines()]
        (name,) = (name for name, rule in builtin.RULES.items() if all(rule(a) == b for a, b in pairs))
        counts[name] += 1
    assert len(counts) == 6
    assert min(counts.values()) > 0.9 * max(counts.values())


def test_a_tenth_is_prose():
    prose = sum(map(len, builtin.prose_documents()))
    assert prose / sum(map(len, builtin.documents())) == pytest.approx(0.1, abs=0.01)


def test_it_is_prepared_like_any_source(prepare):
    corpus = prepare("builtin")
    assert set(corpus.training_texts()) < set(builtin.documents())
    assert corpus.validation_tokens / corpus.train_tokens == pytest.approx(0.05, abs=0.01)
