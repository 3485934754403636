"""The three things that a task may ask of a model. Nothing here knows of JAX or of any task."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class Scored:
    logprob: float  # natural log, summed over the scored tokens
    is_greedy: bool  # every scored token was the model's first choice
    tokens: int


class LanguageModel(Protocol):
    @property
    def fingerprint(self) -> str:
        """Changes whenever the weights, tokenizer, precision or start token do."""

    def spare_tokens(self, texts: Sequence[str]) -> list[int]:
        """How many more tokens would fit in the context after each text; negative if it does not fit."""

    def score(self, pairs: Sequence[tuple[str, str]]) -> list[Scored]:
        """Each continuation given its context, in input order. Contexts too long lose their start."""

    def score_documents(self, texts: Sequence[str], stride: int | None = None) -> list[Scored]:
        """Every token of each text once, the first included, in windows `stride` apart."""

    def generate(
        self,
        prompts: Sequence[str],
        max_tokens: int = 64,
        stop: Sequence[str] = (),
        *,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        beams: int = 1,
        length_penalty: float = 0.6,
        seed: int = 0,
    ) -> list[str]:
        """Each prompt's continuation, cut before the earliest stop string or the end-of-text token."""
