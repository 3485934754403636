"""Arrays that are slow to make, kept between commands."""

import contextlib
import io
import zipfile
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from lmscale import files

VERSION = 1  # raise it whenever the same input would give other arrays


def remembered(inputs: Any, make: Callable[[], Mapping[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """`inputs` is all that the result depends on."""
    path = files.cache_dir() / "kagnet" / f"{files.fingerprint([VERSION, inputs])}.npz"
    with (
        contextlib.suppress(FileNotFoundError, EOFError, ValueError, zipfile.BadZipFile),
        np.load(path) as stored,
    ):
        return dict(stored)
    arrays: dict[str, Any] = dict(make())
    np.savez(content := io.BytesIO(), **arrays)
    files.write_atomically(path, content.getvalue())
    return arrays
