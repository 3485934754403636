"""Settings of the objectives of encoder-decoders."""

from dataclasses import dataclass


@dataclass(frozen=True)
class NoiseSettings:
    pass
