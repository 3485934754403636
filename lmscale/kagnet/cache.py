"""Arrays that are slow to make, kept between commands."""

import contextlib
import io
import logging
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from lmscale import files

logger = logging.getLogger(__name__)

VERSION = 2  # raise it whenever the same input would give other arrays


def remembered(inputs: Any, make: Callable[[], Mapping[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """`inputs` is all that the result depends on."""
    path = files.cache_dir() / "kagnet" / f"{files.fingerprint([VERSION, inputs])}.npz"
    # The archive has checksums, but NumPy parses a damaged one first, and fails in many ways.
    with contextlib.suppress(Exception), np.load(path, allow_pickle=False) as stored:
        return dict(stored)
    arrays: dict[str, Any] = dict(make())
    np.savez(content := io.BytesIO(), **arrays)
    try:
        files.write_atomically(path, content.getvalue())
    except OSError as error:
        logger.warning("The next command will have to repeat this work: %s", error)
    return arrays
