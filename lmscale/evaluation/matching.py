"""When a written answer counts as right: exact match and word overlap, as each data set defines them."""

import collections
import re
import string
from collections.abc import Callable, Sequence

import numpy as np

from lmscale.evaluation.metrics import Metric
from lmscale.evaluation.task import Item

Compare = Callable[[str, str], float]  # (prediction, answer)
Words = Callable[[str], Sequence[str]]

SPAN_SEPARATOR = " | "  # between the spans of one DROP answer

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLE = re.compile(r"\b(?:a|an|the)\b")
# A minus sign, a decimal point, or the mark in 1/2 and 3:15.
_NUMBER_MARK = re.compile(r"((?<![\w-])-(?=\.?\d)|(?<![^\W\d])(?<!\.)\.(?=\d)|(?<=\d)[/:](?=\d))")


def squad_words(text: str) -> list[str]:
    """SQuAD's rule: lower case, no punctuation, no articles."""
    return _ARTICLE.sub(" ", text.lower().translate(_NO_PUNCTUATION)).split()


def answer_words(text: str) -> list[str]:
    """SQuAD's rule, but 7.5 is not 75, -3 is not 3, and an answer such as "A" does not vanish."""
    parts = _NUMBER_MARK.split(text.lower())
    parts[::2] = [part.translate(_NO_PUNCTUATION) for part in parts[::2]]
    kept = "".join(parts)
    return _ARTICLE.sub(" ", kept).split() or kept.split() or text.split()


def equal(normalize: Callable[[str], object]) -> Compare:
    return lambda prediction, answer: float(normalize(prediction) == normalize(answer))


def overlap(words: Words) -> Compare:
    """The F1 of the words that the two share."""

    def f1(prediction: str, answer: str) -> float:
        said, true = collections.Counter(words(prediction)), collections.Counter(words(answer))
        return 2 * (said & true).total() / (said.total() + true.total()) if said or true else 1.0

    return f1


def best_of(name: str, compare: Compare) -> Metric:
    return Metric(name, lambda said, item: max((compare(said, true) for true in item.answers), default=0.0))


def leave_one_out(name: str, compare: Compare) -> Metric:
    """CoQA's rule: the mean over the ways to leave one answer out, so that people can be scored alike."""

    def measure(prediction: str, item: Item) -> float:
        *others, best = sorted(compare(prediction, answer) for answer in item.answers)
        return (best * len(others) + others[-1]) / len(item.answers) if others else best

    return Metric(name, measure)


def without_case_or_punctuation(ignored: str | None = None) -> Metric:
    """lm-evaluation-harness's exact match, which first removes the pattern `ignored`."""

    def normalize(text: str) -> str:
        return (re.sub(ignored, "", text) if ignored else text).lower().translate(_NO_PUNCTUATION)

    return best_of("exact_match", equal(normalize))


def _number(text: str) -> str | None:
    try:
        return str(float(text))
    except ValueError:
        return None


def _drop_words(text: str) -> list[str]:
    """DROP's rule: SQuAD's, with hyphens as spaces and numbers in one spelling."""
    bare = (_number(word) or word.translate(_NO_PUNCTUATION) for word in re.split("[ -]", text.lower()))
    return _ARTICLE.sub(" ", " ".join(_number(word) or word for word in bare)).split()


def _drop_equal(prediction: str, answer: str) -> float:
    return float(SPAN_SEPARATOR not in answer and _drop_words(prediction) == _drop_words(answer))


def _drop_f1(prediction: str, answer: str) -> float:
    """The prediction is one span, so it can match one of the answer's; a wrong number earns nothing."""
    said, scores = set(_drop_words(prediction)), []
    for true in (set(_drop_words(span)) for span in answer.split(SPAN_SEPARATOR)):
        numbers = set(filter(_number, true))
        f1 = 2 * len(said & true) / (len(said) + len(true)) if said or true else 1.0
        scores.append(f1 if not numbers or numbers & said else 0.0)
    return float(np.round(max(scores) / len(scores), 2))


VERBATIM = best_of("exact_match", equal(str))
EXACT_MATCH, F1 = best_of("exact_match", equal(answer_words)), best_of("f1", overlap(answer_words))
SQUAD_METRICS = (best_of("f1", overlap(squad_words)), best_of("exact_match", equal(squad_words)))
DROP_METRICS = (best_of("f1", _drop_f1), best_of("exact_match", _drop_equal))
