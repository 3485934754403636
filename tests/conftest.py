import gc
import importlib.metadata
import os
import pathlib
import tempfile

# Before JAX starts: sharding is tested on virtual devices, and no test touches the user's cache.
os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=8 " + os.environ.get("XLA_FLAGS", "")
os.environ.setdefault("JAX_PLATFORMS", "cpu")
# Test models are tiny, so nearly all their time would go into optimising machine code.
os.environ["XLA_FLAGS"] += " --xla_backend_optimization_level=0" * (os.environ["JAX_PLATFORMS"] == "cpu")
# These halve what is left. XLA aborts on a flag that it does not know, so they are only for the version tried.
if os.environ["JAX_PLATFORMS"] == "cpu" and importlib.metadata.version("jaxlib").startswith("0.10."):
    os.environ["XLA_FLAGS"] += (
        " --xla_cpu_use_fusion_emitters=false --xla_llvm_disable_expensive_passes=true"
        " --xla_cpu_parallel_codegen_split_count=1"
    )
gc.set_threshold(
    100_000, 50, 100
)  # Tracing makes many objects, and with the peers loaded a collection is slow.
_cache = tempfile.TemporaryDirectory(prefix="lmscale-tests-")
os.environ["LMSCALE_CACHE"] = _cache.name

import hypothesis  # noqa: E402
import pytest  # noqa: E402

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, database=None
)
hypothesis.settings.load_profile("seeded")

ROOT = pathlib.Path(__file__).parent.parent


@pytest.fixture(scope="session")
def shared_data():
    folder = pathlib.Path(os.environ.get("LMSCALE_TEST_DATA", ROOT.parent / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("needs the real data sets: put them in ../shared/data or set LMSCALE_TEST_DATA")
    return folder


@pytest.fixture(scope="session")
def hub_model():
    """Returns a model's local folder. Downloads only when LMSCALE_TEST_HUB=1, so tests run offline."""
    import huggingface_hub

    def folder(name):
        download = os.environ.get("LMSCALE_TEST_HUB") == "1"
        try:
            return huggingface_hub.snapshot_download(
                name,
                allow_patterns=["*.json", "*.safetensors", "*.txt"],
                ignore_patterns=["*/*"],
                local_files_only=not download,
            )
        except OSError as error:
            pytest.skip(f"needs {name} from the hub (set LMSCALE_TEST_HUB=1): {type(error).__name__}")

    return folder


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import jax

        if jax.default_backend() != "gpu":
            pytest.skip("needs an NVIDIA GPU: run `make test-gpu EXTRAS=cuda`")
