"""The accelerators that we can plan for and launch on: their speed, memory, price and slice sizes."""

import dataclasses
import re
from typing import Literal

from lmscale.errors import UserError

GIB = 2**30


@dataclasses.dataclass(frozen=True)
class Chip:
    """One JAX device. The two cores of a v4 or v5p chip act as one device."""

    name: str
    platform: Literal["tpu", "gpu", "cpu"]
    memory_bytes: int
    peak_flops: float  # dense bf16: half of NVIDIA's headline figure, which assumes sparsity
    dollars_per_hour: float  # an assumption: see PRICE_ASSUMPTION
    device_kinds: tuple[str, ...] = ()  # what `jax.Device.device_kind` calls it, the usual name first


@dataclasses.dataclass(frozen=True)
class Target:
    """A TPU slice or a number of GPUs."""

    name: str
    chip: Chip
    devices: int
    hosts: int

    @property
    def dollars_per_hour(self) -> float:
        return self.devices * self.chip.dollars_per_hour


PRICE_ASSUMPTION = "Google Cloud's on-demand US list prices of 2025"

# The GPUs are the SXM boards. PCIe, NVL and 40 GB boards differ in speed or memory, so names match exactly.
CHIPS = {
    chip.name: chip
    for chip in (
        Chip("v4", "tpu", 32 * GIB, 275e12, 3.22, ("TPU v4",)),
        Chip("v5e", "tpu", 16 * GIB, 197e12, 1.20, ("TPU v5 lite", "TPU v5e")),
        Chip("v5p", "tpu", 95 * GIB, 459e12, 4.20, ("TPU v5", "TPU v5p")),
        Chip("v6e", "tpu", 32 * GIB, 918e12, 2.70, ("TPU v6 lite", "TPU v6e")),
        Chip("a100", "gpu", 80 * GIB, 312e12, 5.07, ("NVIDIA A100-SXM4-80GB",)),
        Chip("h100", "gpu", 80 * GIB, 989e12, 11.06, ("NVIDIA H100 80GB HBM3",)),
        Chip("h200", "gpu", 140 * GIB, 989e12, 10.60, ("NVIDIA H200",)),
    )
}

_GPUS_PER_HOST = 8
_CHIPS_PER_POD_HOST = 4
_FLAT_SLICES = (1, 4, 8, 16, 32, 64, 128, 256)
# From 128 cores up, v4 and v5p slices are boxes of 4x4x4 cubes, at most 64 cubes long: no larger primes.
_CUBES = [count for count in range(1, 97) if count not in (67, 71, 73, 79, 83, 89)]
_SLICE_SIZES = {
    "v4": (8, 16, 32, 64, *(128 * count for count in _CUBES if count <= 64)),
    "v5p": (8, 16, 32, 64, *(128 * count for count in _CUBES)),
    "v5e": _FLAT_SLICES,
    "v6e": _FLAT_SLICES,
}


def parse_target(text: str) -> Target:
    """Reads `v5e-16`, `v5p-1024` or `h100-64`. As in Google's names, v4 and v5p count cores, two a chip."""
    match = re.fullmatch(r"(\w+)-([0-9]{1,6})", text.strip().lower().replace("v5litepod", "v5e"))
    if not match or match[1] not in CHIPS:
        raise UserError(
            f"--target={text!r} is not known: write CHIP-SIZE, such as v5e-16 or h100-8, "
            f"with one of {', '.join(CHIPS)}"
        )
    chip, size = CHIPS[match[1]], int(match[2])
    if chip.platform == "gpu":
        _check_size(chip, size, _gpu_counts_up_to(size))
        return Target(f"{chip.name}-{size}", chip, size, max(1, size // _GPUS_PER_HOST))
    _check_size(chip, size, _SLICE_SIZES[chip.name])
    if chip.name in ("v4", "v5p"):
        return Target(f"{chip.name}-{size}", chip, size // 2, size // 2 // _CHIPS_PER_POD_HOST)
    return Target(f"{chip.name}-{size}", chip, size, 1 if size <= 8 else size // _CHIPS_PER_POD_HOST)


def chip_for(device_kind: str) -> Chip | None:
    """The chip behind `jax.Device.device_kind`, or None: no figure is better than a wrong one."""
    return next((chip for chip in CHIPS.values() if device_kind in chip.device_kinds), None)


def _gpu_counts_up_to(size: int) -> tuple[int, ...]:
    """Part of one host, or whole hosts."""
    return (*range(1, _GPUS_PER_HOST), *range(_GPUS_PER_HOST, size + _GPUS_PER_HOST + 1, _GPUS_PER_HOST))


def _check_size(chip: Chip, size: int, valid: tuple[int, ...]) -> None:
    if size not in valid:
        nearest = [n for n in valid if n < size][-1:] + [n for n in valid if n > size][:1]
        names = " or ".join(f"{chip.name}-{n}" for n in nearest)
        raise UserError(f"--target={chip.name}-{size} is not a size that {chip.name} comes in: use {names}")
