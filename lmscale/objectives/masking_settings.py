"""Settings of the masked and replaced-token objectives."""

from dataclasses import dataclass


@dataclass(frozen=True)
class MaskingSettings:
    pass
