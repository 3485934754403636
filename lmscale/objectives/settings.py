"""Which objective a model is pre-trained with. Each name stands for one module of this package."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from lmscale.errors import UserError
from lmscale.objectives.denoising_settings import NoiseSettings
from lmscale.objectives.masking_settings import MaskingSettings
from lmscale.objectives.permutation_settings import PermutationSettings

MODULES = {
    "causal": "causal_lm",
    "recurrent": "segment_recurrence",
    "masked": "masked_lm",
    "replaced": "replaced_tokens",
    "permuted": "permuted_lm",
    "denoising": "denoising",
    "fragment": "masked_fragment",
    "two_way": "two_way_lm",
}
READERS = {
    "masking": ("masked", "replaced"),
    "permutation": ("permuted",),
    "noise": ("denoising", "fragment"),
}


@dataclass(frozen=True)
class ObjectiveSettings:
    name: Annotated[
        Literal["causal", "recurrent", "masked", "replaced", "permuted", "denoising", "fragment", "two_way"],
        "The objective of GPT, Transformer-XL, BERT, ELECTRA, XLNet, BART, MASS or ELMo.",
    ] = "causal"
    masking: MaskingSettings = field(default_factory=MaskingSettings)
    permutation: PermutationSettings = field(default_factory=PermutationSettings)
    noise: NoiseSettings = field(default_factory=NoiseSettings)

    def __post_init__(self) -> None:
        for section, names in READERS.items():
            given = getattr(self, section)
            if self.name not in names and given != type(given)():
                raise UserError(
                    f"objective.{section} is for objective.name={' or '.join(names)}, but this is {self.name}."
                )
