import numpy as np
import pytest
import sacrebleu

from lmscale.evaluation.overlap import bleu_for, rouge_metrics
from lmscale.evaluation.task import open_answer


def rouge(said, reference, any_script):
    return [metric.measure(said, open_answer("", [reference])) for metric in rouge_metrics(any_script)]


@pytest.mark.parametrize(
    ("said", "reference"),
    [("Кот спит дома", "кот спит здесь"), ("猫在家", "猫在这"), ("cats सोती घर", "cat सोती यहाँ")],
)
def test_rouge_counts_the_words_of_any_script(said, reference):
    assert rouge(said, reference, any_script=True) == pytest.approx([2 / 3, 1 / 2, 2 / 3])


def test_rouge_on_latin_text_is_the_usual_one():
    texts = "The cafés charged £3.50 for running 5 µm", "A café charges £3 for a run"
    assert rouge(*texts, any_script=True) == rouge(*texts, any_script=False)


@pytest.mark.parametrize(
    ("said", "reference", "tokenize"),
    [
        ("猫在家里睡觉。", "猫在家里吃饭。", "char"),
        ("The cat sleeps at home.", "The cat sleeps at 家.", "13a"),
    ],
)
def test_bleu_goes_by_characters_where_words_have_no_spaces(said, reference, tokenize):
    metric = bleu_for([reference])
    value = metric.combine(np.array(metric.measure(said, open_answer("", [reference]))))
    assert value == pytest.approx(sacrebleu.corpus_bleu([said], [[reference]], tokenize=tokenize).score)
    assert value > 30
