"""Process-wide speed settings. Commands apply them before JAX starts; `import lmscale` never does."""

import ctypes
import os
import platform

from lmscale import files

GPU_MEMORY_SHARE = 0.9  # that JAX takes; the rest is for CUDA's own libraries
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


def tune_process() -> None:
    """Anything that the user has set in the environment wins."""
    _keep_freed_memory()
    os.environ["XLA_FLAGS"] = "--xla_cpu_prefer_vector_width=512 " + os.environ.get("XLA_FLAGS", "")
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(files.cache_dir() / "compiled"))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", str(GPU_MEMORY_SHARE))


def _keep_freed_memory() -> None:
    """glibc returns XLA's large buffers to the system after each step, and faults them in again in the next."""
    if platform.libc_ver()[0] == "glibc" and not any(name.startswith("MALLOC_") for name in os.environ):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)
        mallopt(_M_ARENA_MAX, 1)
