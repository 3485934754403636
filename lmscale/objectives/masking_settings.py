"""Settings of the masked and replaced-token objectives."""

import bisect
from dataclasses import dataclass
from typing import Annotated, Literal

from lmscale.errors import UserError, require_positive

Unit = Literal["token", "word", "ngram", "span", "phrase", "entity"]


@dataclass(frozen=True)
class MaskingSettings:
    """The defaults are BERT's, without its sentence pairs."""

    units: Annotated[tuple[Unit, ...], "What is masked as a whole. Several are stages, taken in turn."] = (
        "token",
    )
    stage_ends: Annotated[
        tuple[float, ...], "Share of the steps at which each stage but the last ends; by default evenly."
    ] = ()
    rate: Annotated[float, "Share of the tokens that are chosen to be predicted."] = 0.15
    mask_share: Annotated[float, "Share of the chosen tokens that are shown as the mask token."] = 0.8
    random_share: Annotated[float, "Share that are shown as a random token. The rest stay as they are."] = 0.1
    longest_ngram: Annotated[int, "Most words in an n-gram, whose chance is proportional to 1/n."] = 3
    longest_span: Annotated[int, "Most words in a span."] = 10
    span_stop: Annotated[float, "The chance that a span ends after each word."] = 0.2
    priority: Annotated[float, "The chance that a phrase or entity is chosen ahead of other words."] = 0.5
    pairs: Annotated[
        Literal["none", "next", "order"], "Also predict whether a second text is the next, or came first."
    ] = "none"
    span_boundary: Annotated[bool, "Also predict each chosen token from the two around its span."] = False
    generator_share: Annotated[float, "ELECTRA: the generator's width over the model's."] = 0.25
    replaced_weight: Annotated[float, "ELECTRA: the discriminator's loss is multiplied by this."] = 50.0

    def __post_init__(self) -> None:
        require_positive(
            "objective.masking", self, "rate longest_ngram longest_span generator_share replaced_weight"
        )
        for name in ("rate", "mask_share", "random_share", "span_stop", "priority", "generator_share"):
            if not 0 <= getattr(self, name) <= 1:
                raise UserError(
                    f"objective.masking.{name} is a share from 0 to 1, not {getattr(self, name)}."
                )
        if not self.mask_share or self.mask_share + self.random_share > 1 + 1e-9:
            raise UserError("objective.masking.mask_share must be above 0, and with random_share at most 1.")
        if not self.units:
            raise UserError("objective.masking.units must name a unit, such as token or word.")
        ends = [0, *self.stage_ends, 1]
        if self.stage_ends and (len(ends) != len(self.units) + 1 or ends != sorted(set(ends))):
            raise UserError(
                f"objective.masking.stage_ends needs {len(self.units) - 1} rising shares between 0 and 1: "
                f"one for each but the last of the units {', '.join(self.units)}."
            )
        for names, units in (
            ("longest_ngram", {"ngram"}),
            ("longest_span span_stop", {"span"}),
            ("priority", {"phrase", "entity"}),
        ):
            if units.isdisjoint(self.units):
                self.refuse(names, f"objective.masking.units={' or '.join(sorted(units))}")

    def refuse(self, names: str, applies_to: str) -> None:
        """Fails if one of these space-separated settings was changed."""
        for name in names.split():
            if (default := getattr(MaskingSettings, name)) != getattr(self, name):
                raise UserError(
                    f"objective.masking.{name} applies only to {applies_to}. Set it to {default}."
                )

    @property
    def stage_starts(self) -> list[float]:
        return [0, *(self.stage_ends or [stage / len(self.units) for stage in range(1, len(self.units))])]

    def unit_at(self, progress: float) -> Unit:
        return self.units[bisect.bisect_right(self.stage_starts, progress) - 1]
