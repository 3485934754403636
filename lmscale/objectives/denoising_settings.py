"""Settings of the objectives of encoder-decoders."""

from dataclasses import dataclass
from typing import Annotated

from lmscale.errors import UserError


@dataclass(frozen=True)
class NoiseSettings:
    """The defaults are BART's final recipe, and MASS's."""

    shuffle_sentences: Annotated[bool, "BART: put a document's sentences in a random order."] = True
    rotate: Annotated[bool, "BART: start the document at a random token, and wrap round."] = False
    infill: Annotated[float, "BART: share of the tokens that lie in spans, each replaced by one mask."] = 0.3
    span_mean: Annotated[float, "BART: mean of the spans' Poisson lengths; an empty one inserts a mask."] = (
        3.0
    )
    mask: Annotated[float, "BART: chance that a token becomes a mask."] = 0.0
    delete: Annotated[float, "BART: chance that a token vanishes."] = 0.0
    fragment: Annotated[float, "MASS: share of a document that is masked in one piece and predicted."] = 0.5

    def __post_init__(self) -> None:
        for name in ("infill", "mask", "delete"):
            if not 0 <= getattr(self, name) <= 1:
                raise UserError(f"objective.noise.{name} is a share from 0 to 1, not {getattr(self, name)}.")
        if not 0 < self.fragment <= 1:
            raise UserError(f"objective.noise.fragment must be above 0 and at most 1, not {self.fragment}.")
        if not 1 <= self.span_mean <= 100:
            raise UserError(f"objective.noise.span_mean must be from 1 to 100, not {self.span_mean}.")
        if not self.infill and self.span_mean != NoiseSettings.span_mean:
            raise UserError("objective.noise.span_mean needs objective.noise.infill above 0.")
