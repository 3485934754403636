"""Translating with an encoder-decoder, and scoring the result as sacrebleu does."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from lmscale.errors import require_positive
from lmscale.evaluation.metrics import estimate, value
from lmscale.evaluation.model import Model
from lmscale.evaluation.overlap import bleu_for, corpus_metric
from lmscale.evaluation.search import choose_strategy
from lmscale.evaluation.task import open_answer
from lmscale.results import Score

MORE_TOKENS = 50  # than the source has, as in Vaswani et al. (2017)


@dataclass(frozen=True)
class TranslationSettings:
    beams: Annotated[int, "Beams of the search; 1 takes the likeliest token."] = 4
    length_penalty: Annotated[float, "How strongly beam search favours longer translations."] = 0.6
    max_tokens: Annotated[int | None, "Of a translation; by default 50 more than the longest source has."] = (
        None
    )
    limit: Annotated[int | None, "Translate only the first this many pairs."] = None

    def __post_init__(self) -> None:
        require_positive("eval", self, "max_tokens limit")
        choose_strategy(0, None, 1, self.beams, self.length_penalty, 0)  # refuses now, not after training


def translate(model: Model, sources: Sequence[str], settings: TranslationSettings) -> list[str]:
    longest = max(map(len, model.tokenizer.encode(sources)))
    outputs = model.generate(
        sources,
        settings.max_tokens or min(longest + MORE_TOKENS, model.most_new_tokens),
        beams=settings.beams,
        length_penalty=settings.length_penalty,
        truncate="end",
    )
    return [output.strip() for output in outputs]


def score_translations(
    task: str, sources: Sequence[str], references: Sequence[str], translations: Sequence[str]
) -> list[Score]:
    """BLEU and chrF, each beside what a copy of the source scores."""
    items = [open_answer(source, [wanted]) for source, wanted in zip(sources, references, strict=True)]
    groups, scores = np.arange(len(items)), []
    for metric in (bleu_for(references), corpus_metric("chrf")):
        assert metric.measure is not None
        ours, copied = (
            np.array(list(map(metric.measure, texts, items))) for texts in (translations, sources)
        )
        (score,), stderr = estimate(metric, ours[None], groups)
        baseline, primary = value(metric, copied, groups), metric.name == "bleu"
        scores.append(
            Score(task, None, metric.name, score, stderr, baseline, primary=primary, items=len(items))
        )
    return scores
