"""Process-wide settings. Commands apply them before JAX starts; `import lmscale` never does."""

import ctypes
import gc
import os
import platform
import sys
from importlib.util import find_spec

from lmscale import files

GPU_MEMORY_SHARE = 0.9  # that JAX takes; the rest is for CUDA's own libraries
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
_TUNABLES = ("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0:glibc.malloc.hugetlb=1")
_ONE_TOKENIZER_THREAD = ("TOKENIZERS_PARALLELISM", "off")


def tune_process() -> None:
    """Anything that the user has set in the environment wins."""
    _keep_freed_memory()
    gc.set_threshold(20_000)  # Importing and tracing make many objects, and few of them are garbage.
    _suggest_to_xla("--xla_cpu_prefer_vector_width=512")
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(files.cache_dir() / "compiled"))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", str(GPU_MEMORY_SHARE))
    # gcsfs remembers listings for ever, and so would not see what Orbax, another host or another slice writes.
    os.environ.setdefault("FSSPEC_GCS", '{"use_listings_cache": false}')


def restart_with_allocator() -> None:
    """Replaces this process by the same command, with settings that glibc reads only at start-up.

    Its caches of small blocks hold on to slivers beside XLA's large buffers. Those then cannot be reused, and
    the heap grows by a step's whole working memory, several times over. Huge pages make it quicker to fill.
    """
    if _allocator_is_ours() and "GLIBC_TUNABLES" not in os.environ:
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | dict([_TUNABLES]))


def holds_back_tokenizers() -> bool:
    return _ONE_TOKENIZER_THREAD in os.environ.items()


def untuned_environment() -> dict[str, str]:
    """For a child process that is to have the usual allocator."""
    return dict(item for item in os.environ.items() if item not in (_TUNABLES, _ONE_TOKENIZER_THREAD))


def _suggest_to_xla(flag: str) -> None:
    os.environ["XLA_FLAGS"] = f"{flag} {os.environ.get('XLA_FLAGS', '')}"


def _keep_freed_memory() -> None:
    """glibc returns XLA's large buffers to the system after each step, and faults them in again in the next."""
    if _allocator_is_ours():
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)
        mallopt(_M_ARENA_MAX, 1)
        # More threads of the tokenizer or the compiler would only queue for that arena.
        os.environ.setdefault(*_ONE_TOKENIZER_THREAD)
        _suggest_to_xla("--xla_cpu_parallel_codegen_split_count=2")


def _allocator_is_ours() -> bool:
    """Beside an accelerator the host holds no large buffers, and one arena would only slow its many threads."""
    accelerated = os.environ.get("JAX_PLATFORMS") != "cpu" and any(map(find_spec, ("jax_plugins", "libtpu")))
    chosen_by_user = any(name.startswith("MALLOC_") for name in os.environ)
    return platform.libc_ver()[0] == "glibc" and not accelerated and not chosen_by_user
