"""What the stages of alignment read, and how a policy is sampled."""

from dataclasses import dataclass
from typing import Annotated

from lmscale.errors import UserError, require_positive

USUAL_TOKENS = 128


@dataclass(frozen=True)
class RecordSettings:
    source: Annotated[
        str | None, "The records: a file, folder or glob, hf://datasets/..., or builtin for a toy task."
    ] = None
    validation_source: Annotated[
        str | None, "Held-out records, in place of a share. Their prompts are taken out of the source."
    ] = None
    validation_share: Annotated[float, "The share of the prompts that is held out."] = 0.05
    validation_items: Annotated[int, "Most held-out records that are scored."] = 512

    def __post_init__(self) -> None:
        require_positive("data", self, "validation_items")
        if not 0 < self.validation_share <= 0.5:
            raise UserError(
                f"data.validation_share must be above 0 and at most 0.5, not {self.validation_share}."
            )
        has_own = self.validation_source or self.source == "builtin"
        if has_own and self.validation_share != RecordSettings.validation_share:
            raise UserError("data.validation_share does not apply: this data has its own held-out records.")


@dataclass(frozen=True)
class SampleSettings:
    max_tokens: Annotated[
        int | None, "Most tokens in a sampled answer; by default 128, or half the context if that is less."
    ] = None
    temperature: Annotated[float, "Of sampled answers."] = 1.0

    def __post_init__(self) -> None:
        require_positive("sample", self, "max_tokens")
        if not self.temperature >= 0:
            raise UserError(f"sample.temperature must be 0 (greedy) or above, not {self.temperature}.")

    def tokens_in(self, context: int) -> int:
        if (self.max_tokens or 0) >= context:
            raise UserError(
                f"sample.max_tokens={self.max_tokens} leaves no room for a prompt in a context of {context}."
            )
        return self.max_tokens or min(USUAL_TOKENS, context // 2)
