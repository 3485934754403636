import pytest

from lmscale.errors import UserError
from lmscale.parallel.hardware import CHIPS, chip_for, parse_target


# The TPU rows are from the tables of slice shapes in Google's documentation.
@pytest.mark.parametrize(
    ("text", "devices", "hosts"),
    [
        ("v4-8", 4, 1),
        ("v4-4096", 2048, 512),
        ("v5p-16", 8, 2),
        ("v5p-1024", 512, 128),
        ("v5p-12288", 6144, 1536),
        ("v5e-8", 8, 1),
        ("v5e-16", 16, 4),
        ("v6e-1", 1, 1),
        ("v6e-256", 256, 64),
        ("h200-1", 1, 1),
        ("a100-8", 8, 1),
        ("h100-64", 64, 8),
    ],
)
def test_targets_have_the_published_shape(text, devices, hosts):
    target = parse_target(text)
    assert (target.name, target.devices, target.hosts) == (text, devices, hosts)


def test_other_spellings_name_the_same_target():
    assert parse_target("v5litepod-16") == parse_target(" V5E-16 ") == parse_target("v5e-16")


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("v5e-24", "use v5e-16 or v5e-32$"),
        ("v5p-1000", "use v5p-896 or v5p-1024$"),
        ("v4-4", "use v4-8$"),
        ("v6e-512", "use v6e-256$"),
        ("h100-12", "use h100-8 or h100-16$"),
        ("h100-0", "use h100-1$"),
        ("v3-8", "one of v4, v5e"),
        ("h100", "CHIP-SIZE"),
    ],
)
def test_impossible_targets_are_refused_with_advice(text, advice):
    with pytest.raises(UserError, match=advice):
        parse_target(text)


@pytest.mark.parametrize(
    "kind",
    ["cpu", "TPU v4 lite", "NVIDIA H100 PCIe", "NVIDIA H100 NVL", "NVIDIA H200 NVL", "NVIDIA A100-SXM4-40GB"],
)
def test_variants_do_not_borrow_another_chips_figures(kind):
    assert chip_for(kind) is None


def test_gpus_are_found_by_their_driver_names():
    assert chip_for("NVIDIA H100 80GB HBM3") is CHIPS["h100"]
    assert chip_for("NVIDIA H200") is CHIPS["h200"]


@pytest.mark.parametrize("kind", ["TPU v4", "TPU v5 lite", "TPU v5", "TPU v6 lite"])
def test_tpu_figures_agree_with_the_table_in_jax(kind):
    tpu_info = pytest.importorskip("jax._src.pallas.mosaic.tpu_info")
    version = tpu_info.chip_version_from_device_kind(kind)
    cores = version.num_physical_tensor_cores_per_chip
    per_core = tpu_info.get_tpu_info_for_chip(version, 1)
    assert chip_for(kind).peak_flops == pytest.approx(cores * per_core.bf16_ops_per_second, rel=0.01)
    assert chip_for(kind).memory_bytes == pytest.approx(cores * per_core.hbm_capacity_bytes, rel=0.02)
