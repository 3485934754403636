"""Text that a decoder or an encoder-decoder writes."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Array

from lmscale.data.cells import text_of
from lmscale.data.framing import Frame
from lmscale.errors import UserError
from lmscale.evaluation.matching import VERBATIM
from lmscale.evaluation.model import Model
from lmscale.evaluation.overlap import bleu_for, rouge_metrics
from lmscale.evaluation.task import open_answer
from lmscale.finetuning import metrics
from lmscale.finetuning.packing import Example
from lmscale.finetuning.records import Item, Split, Usual, read_items
from lmscale.finetuning.shapes import base
from lmscale.finetuning.template import Template, share
from lmscale.objectives.base import Batch, Tally
from lmscale.objectives.cross_entropy import IGNORED
from lmscale.objectives.method import unigram_loss
from lmscale.objectives.seq2seq import Pair

USUAL = Usual(
    (
        *(
            "instruction + input",
            "context + question",
            "prompt",
            "input",
            "source",
            "instruction",
            "question",
        ),
        *("article", "document", "text"),
    ),
    ("completion", "output", "target", "response", "answer", "summary", "highlights", "translation", "label"),
)
ROUGE = rouge_metrics(any_script=True)


@dataclass(frozen=True)
class Generation(base.Shape):
    """It has no head: the output layer learns the answer and one end token. A decoder's prompt ends in a newline."""

    head, length = None, 1024

    answer_tokens: int = 128

    @classmethod
    def read(cls, split: Split) -> Iterable[Item]:
        def convert(_: Any, texts: list[Any], answer: Any) -> tuple[list[str], str | None]:
            return ["\n".join(filter(None, map(text_of, texts)))], None if answer is None else text_of(answer)

        return read_items(split, USUAL, convert)

    def encode(self, items: Sequence[Item], template: Template) -> base.Encoded:
        model, end = template.model, template.tokenizer.end_id
        if not model.causal or end is None:
            raise UserError("task=text needs a decoder or an encoder-decoder, with an end-of-text token.")
        prompts = template.encode(_prompts(items, bool(model.encoder_layers)))
        answers = template.encode([item.answer or "" for item in items])
        examples, cut = [], 0
        for index, (prompt, answer) in enumerate(zip(prompts, answers, strict=True)):
            if model.encoder_layers:
                frame = Frame.of(template.tokenizer)
                read, written = (min(len(ids), template.length - frame.overhead) for ids in (prompt, answer))
                source, inputs, targets, _ = Pair.of(frame, prompt[:read], answer[:written])
                sources = [{"tokens": source}]
            else:
                read, written = share([len(prompt), len(answer)], template.length)
                inputs, sources = np.concatenate([prompt[-read:], answer[:written]]), []
                targets = np.concatenate([[IGNORED] * (read - 1), answer[:written], [end]]).astype(np.int32)
            if written < len(answer):
                targets[-1] = answer[written]  # An answer that was cut must not teach the model to stop.
            examples.append(Example([{"tokens": inputs, "targets": targets}], {"item": index}, sources))
            cut += read < len(prompt) or written < len(answer)
        return base.Encoded(examples, cut)

    def overlong(self, items: Sequence[Item], template: Template) -> int:
        return sum(len(ids) > self.answer_tokens for ids in template.encode([item.answer for item in items]))

    def losses(self, logits: Array, rows: Batch) -> Tally:
        raise NotImplementedError("the objective scores targets through the output layer")

    def predict(
        self, items: Sequence[Item], examples: Sequence[Example], logits: Sequence[np.ndarray]
    ) -> list[base.Prediction]:
        raise NotImplementedError("text is written by `generate`")

    def generate(self, items: Sequence[Item], model: Model) -> list[base.Prediction]:
        has_encoder = bool(model.weights.model.encoder_layers)
        prompts = _prompts(items, has_encoder)
        texts = model.generate(prompts, self.answer_tokens, truncate="end" if has_encoder else "start")
        return [{"prediction": text} for text in texts]

    def trivial(self, items: Sequence[Item]) -> list[str]:
        """The commonest answer if many have it, or else the input itself."""
        answers = [item.answer for item in items]
        commonest = statistics.mode(answers)
        often = answers.count(commonest) > max(1, len(items) / 20)
        return [commonest if often else item.texts[0] for item in items]

    def trivial_loss(self, examples: Sequence[Example]) -> float:
        targets = np.concatenate([example.texts[0]["targets"] for example in examples])
        return unigram_loss(targets[targets != IGNORED])

    def measures(self, items: Sequence[Item], said: Sequence[str]) -> metrics.Measures:
        true = [open_answer("", [item.answer.strip()]) for item in items]
        wanted = *ROUGE[::-1], bleu_for([item.answer for item in items]), VERBATIM
        return metrics.of_texts(wanted, [text.strip() for text in said], true)


def _prompts(items: Sequence[Item], has_encoder: bool) -> list[str]:
    return [item.texts[0] + "\n" * (not has_encoder) for item in items]
