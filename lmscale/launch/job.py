"""What is to be launched, and each slice's share of it."""

import dataclasses
import pathlib

from lmscale.parallel.hardware import Target


@dataclasses.dataclass(frozen=True)
class LaunchJob:
    target: Target
    workdir: str
    config_file: pathlib.Path
    config_argument: str | None  # the text after the config's colon
    arguments: tuple[str, ...]  # the other flags to pass on
    groups: tuple[tuple[tuple[str, ...], float], ...]  # runs that must share a slice, and their FLOPs
    local_inputs: tuple[str, ...]  # settings' values that name files on this machine

    def shares(self, slices: int) -> list[list[str]]:
        """Each slice's runs: the costliest group first, to the least loaded. No slice is left idle."""
        count = max(1, min(slices, len(self.groups)))
        shares: list[list[str]] = [[] for _ in range(count)]
        loads = [0.0] * count
        for runs, flops in sorted(self.groups, key=lambda group: -group[1]):
            lightest = min(range(count), key=lambda index: (loads[index], len(shares[index])))
            shares[lightest] += runs
            loads[lightest] += flops
        return shares

    def flags(self, config_path: str, cluster: str, slices: int) -> list[list[str]]:
        """What follows `python -m lmscale` on each slice, given where the config file lies there."""
        config = config_path if self.config_argument is None else f"{config_path}:{self.config_argument}"
        common = [f"--config={config}", f"--workdir={self.workdir}", *self.arguments, f"--cluster={cluster}"]
        shares = self.shares(slices)
        return [common] if len(shares) == 1 else [[*common, f"--only={','.join(runs)}"] for runs in shares]
