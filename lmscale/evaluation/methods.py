"""The four ways to put an item to a model: choose, continue, generate, or score a whole document."""

import itertools
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from lmscale.errors import UserError
from lmscale.evaluation.interface import LanguageModel, Scored
from lmscale.evaluation.metrics import Measure, Metric, bits_per_unit, perplexity
from lmscale.evaluation.task import Item, Prompt, Record

# Closer log-probabilities than this differ only by float32 rounding.
TIE = 1e-6


class _Scoring:
    def reserve(self, model: LanguageModel) -> int:
        return 0


@dataclass(frozen=True)
class Choose(_Scoring):
    """Multiple choice. Each accuracy names a rule for ranking the choices; the first gives the prediction."""

    accuracies: tuple[str, ...] = ("acc_per_token", "acc", "acc_norm", "acc_per_byte")
    unconditional: str | None = None  # the bare context that `acc_unconditional` divides by
    leading: tuple[Metric, ...] = ()  # of the prediction, reported before the accuracies
    trailing: tuple[Metric, ...] = ()

    @property
    def metrics(self) -> tuple[Metric, ...]:
        return (*self.leading, *map(Metric, self.accuracies), *self.trailing, Metric("tied"))

    def pairs(self, prompt: Prompt) -> list[tuple[str, str]]:
        item, context = prompt.item, prompt.prefix + prompt.item.question
        if item.ending is not None:
            return [(context + choice, item.ending) for choice in item.choices]
        bare = [] if self.unconditional is None else [self.unconditional]
        return [(start, item.gap + choice) for start in [context, *bare] for choice in item.choices]

    def run(self, model: LanguageModel, prompts: Sequence[Prompt]) -> list[Record]:
        scores = _score_each(model, [self.pairs(prompt) for prompt in prompts])
        return [self._judge(prompt.item, scored) for prompt, scored in zip(prompts, scores, strict=True)]

    def guess(self, item: Item, commonest: str) -> dict[str, Measure]:
        each = [_measure(self.leading + self.trailing, name, item) for name in item.names or item.choices]
        expected = {name: np.mean([one[name] for one in each], axis=0).tolist() for name in each[0]}
        return expected | dict.fromkeys(self.accuracies, len(item.gold) / len(item.choices))

    def _judge(self, item: Item, scores: list[Scored]) -> Record:
        scores, bare = scores[: len(item.choices)], scores[len(item.choices) :]
        names = item.names or item.choices
        rankings = [_ranking(name, item, scores, bare) for name in self.accuracies]
        prediction = names[rankings[0].argmax()]
        measures: dict[str, Measure] = {
            name: float(ranking.argmax() in item.gold)
            for name, ranking in zip(self.accuracies, rankings, strict=True)
        }
        measures |= _measure(self.leading + self.trailing, prediction, item)
        measures["tied"] = float(np.isclose(rankings[0], rankings[0].max(), rtol=0, atol=TIE).sum() > 1)
        choices = _choices(names, scores)
        for choice, score in zip(choices, bare, strict=False):
            choice["unconditional_logprob"] = score.logprob
        return {"choices": choices, "prediction": prediction, "measures": measures}


def _ranking(accuracy: str, item: Item, scores: list[Scored], bare: list[Scored]) -> np.ndarray:
    logprobs = np.array([score.logprob for score in scores])
    if accuracy == "acc_unconditional":
        return logprobs - [score.logprob for score in bare]
    lengths = {
        "acc": [1] * len(scores),
        "acc_per_token": [score.tokens for score in scores],
        "acc_norm": [len(choice) for choice in item.choices],
        "acc_per_byte": [len(choice.encode()) for choice in item.choices],
    }[accuracy]
    return np.divide(logprobs, lengths, out=np.full(len(scores), -np.inf), where=np.array(lengths) > 0)


@dataclass(frozen=True)
class Continue(_Scoring):
    """Right if greedy decoding would write an answer, token for token. Nothing needs to be generated."""

    name: str = "acc"
    suffix: str = ""  # must follow the answer
    with_perplexity: bool = False  # of the first answer, per item

    @property
    def metrics(self) -> tuple[Metric, ...]:
        extra = [Metric("perplexity", combine=perplexity)] if self.with_perplexity else []
        return (Metric(self.name), *extra)

    def pairs(self, prompt: Prompt) -> list[tuple[str, str]]:
        item = prompt.item
        return [(prompt.prefix + item.question, item.gap + answer + self.suffix) for answer in item.answers]

    def run(self, model: LanguageModel, prompts: Sequence[Prompt]) -> list[Record]:
        scores = _score_each(model, [self.pairs(prompt) for prompt in prompts])
        return [self._judge(prompt.item, scored) for prompt, scored in zip(prompts, scores, strict=True)]

    def guess(self, item: Item, commonest: str) -> dict[str, Measure]:
        return {self.name: float(commonest in item.answers)}

    def _judge(self, item: Item, scores: list[Scored]) -> Record:
        greedy = [answer for answer, score in zip(item.answers, scores, strict=True) if score.is_greedy]
        measures: dict[str, Measure] = {self.name: float(bool(greedy))}
        if self.with_perplexity:
            measures["perplexity"] = [scores[0].logprob, 1]
        # What a wrong model would have written is not known.
        prediction = greedy[0] if greedy else ""
        return {"choices": _choices(item.answers, scores), "prediction": prediction, "measures": measures}


@dataclass(frozen=True)
class Generate:
    """The defaults are GPT-3's beam search."""

    metrics: tuple[Metric, ...]
    max_tokens: int = 32
    stop: tuple[str, ...] = ("\n",)
    beams: int = 4
    top_k: int | None = None  # sample from this many tokens instead of searching
    extract: Callable[[str], str] = field(default=str.strip, repr=False)  # the prediction in the output

    @classmethod
    def greedy(
        cls,
        metrics: tuple[Metric, ...],
        stop: tuple[str, ...] = ("\n",),
        max_tokens: int = 256,
        extract: Callable[[str], str] = str.strip,
    ) -> "Generate":
        """With lm-evaluation-harness's defaults."""
        return cls(metrics, max_tokens, stop, beams=1, extract=extract)

    def reserve(self, model: LanguageModel) -> int:
        """A short context is shared evenly between the prompt and the output."""
        (room,) = model.spare_tokens([""])
        return min(self.max_tokens, (room + 1) // 2)

    def pairs(self, prompt: Prompt) -> list[tuple[str, str]]:
        return [(prompt.prefix + prompt.item.question, "")]

    def run(self, model: LanguageModel, prompts: Sequence[Prompt]) -> list[Record]:
        outputs = model.generate(
            [prompt.prefix + prompt.item.question for prompt in prompts],
            self.reserve(model),
            self.stop,
            temperature=0.0 if self.top_k is None else 1.0,
            top_k=self.top_k,
            beams=self.beams,
            length_penalty=0.6,
        )
        return [self._judge(prompt.item, output) for prompt, output in zip(prompts, outputs, strict=True)]

    def guess(self, item: Item, commonest: str) -> dict[str, Measure]:
        return _measure(self.metrics, commonest, item)

    def _judge(self, item: Item, output: str) -> Record:
        prediction = self.extract(output)
        return {
            "output": output,
            "prediction": prediction,
            "measures": _measure(self.metrics, prediction, item),
        }


@dataclass(frozen=True)
class Perplexity(_Scoring):
    """Scores each item's question as a document. Words and bytes are counted in its `text`, if it has one."""

    stride: int | None = None
    metrics = (
        Metric("word_perplexity", combine=perplexity),
        Metric("byte_perplexity", combine=perplexity),
        Metric("bits_per_byte", combine=bits_per_unit),
        Metric("token_perplexity", combine=perplexity),
    )

    def pairs(self, prompt: Prompt) -> list[tuple[str, str]]:
        return [("", prompt.item.question)]

    def run(self, model: LanguageModel, prompts: Sequence[Prompt]) -> list[Record]:
        scores = model.score_documents([prompt.item.question for prompt in prompts], self.stride)
        return [self._judge(prompt.item, score) for prompt, score in zip(prompts, scores, strict=True)]

    def guess(self, item: Item, commonest: str) -> dict[str, Measure]:
        return {}

    def _judge(self, item: Item, score: Scored) -> Record:
        text = item.text or item.question
        units = (len(re.split(r"\s+", text)), len(text.encode()), len(text.encode()), score.tokens)
        measures = {metric.name: [score.logprob, n] for metric, n in zip(self.metrics, units, strict=True)}
        return {"choices": _choices([""], [score]), "prediction": "", "measures": measures}


def _score_each(model: LanguageModel, requests: list[list[tuple[str, str]]]) -> list[list[Scored]]:
    """One call for all the items, so that the model can share their prefixes."""
    scores = iter(model.score([pair for pairs in requests for pair in pairs]))
    return [list(itertools.islice(scores, len(pairs))) for pairs in requests]


def _choices(texts: Sequence[str], scores: Sequence[Scored]) -> list[Record]:
    if any(math.isnan(score.logprob) for score in scores):
        # Ranking would pick the first choice and report an accuracy near chance.
        raise UserError("The model's log-probabilities are NaN. Evaluate a checkpoint that has not diverged.")
    return [
        {"text": text, "logprob": score.logprob, "tokens": score.tokens}
        for text, score in zip(texts, scores, strict=True)
    ]


def _measure(metrics: Sequence[Metric], prediction: str, item: Item) -> dict[str, Measure]:
    return {metric.name: metric.measure(prediction, item) for metric in metrics if metric.measure}
