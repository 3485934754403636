"""Settings of the permutation objective."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PermutationSettings:
    pass
