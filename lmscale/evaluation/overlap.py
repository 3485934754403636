"""How much a written text shares with a reference: sacrebleu's metrics, and ROUGE."""

import functools
from collections.abc import Sequence
from typing import Any

import regex

from lmscale.evaluation.metrics import Metric

# Scripts that put no spaces between words.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
_NOT_LATIN = regex.compile(rf"({_UNSPACED}|(?:(?!{_UNSPACED}|\p{{Latin}}|\p{{Common}})\p{{L}}\p{{M}}*)+)")


def corpus_metric(name: str, **options: str) -> Metric:
    """From 0 to 100. Its counts per sentence are kept, so that it can be resampled and taken of a subset."""
    scorer = functools.partial(_sacrebleu, name, **options)
    return Metric(
        name,
        lambda said, item: scorer()._extract_corpus_statistics([said], [item.answers[:1]])[0],
        lambda sums: scorer()._compute_score_from_stats(sums.tolist()).score,
    )


def bleu_for(references: Sequence[str]) -> Metric:
    """Over characters if the references are in a script without spaces, where a sentence would be one word."""
    text = "".join(references)
    unspaced = 2 * len(regex.findall(_UNSPACED, text)) > sum(map(str.isalpha, text))
    return corpus_metric("bleu", tokenize="char") if unspaced else corpus_metric("bleu")


def rouge_metrics(any_script: bool = False) -> tuple[Metric, ...]:
    """The usual scorer drops all but Latin letters. With `any_script`, the words of other scripts count too."""

    def metric(name: str) -> Metric:
        return Metric(
            name, lambda said, item: _rouge(name, any_script).score(item.answers[0], said)[name].fmeasure
        )

    return tuple(map(metric, ("rouge1", "rouge2", "rougeL")))


@functools.cache
def _sacrebleu(name: str, **options: str) -> Any:
    import sacrebleu.metrics

    return getattr(sacrebleu.metrics, name.upper())(**options)


@functools.cache
def _rouge(name: str, any_script: bool) -> Any:
    from rouge_score import rouge_scorer, tokenizers

    class AnyScript(tokenizers.DefaultTokenizer):
        def tokenize(self, text: str) -> list[str]:
            latin, parts = super().tokenize, enumerate(_NOT_LATIN.split(text))
            return [word for index, part in parts for word in ([part.lower()] if index % 2 else latin(part))]

    kind = AnyScript if any_script else tokenizers.DefaultTokenizer
    return rouge_scorer.RougeScorer([name], tokenizer=kind(use_stemmer=True))
