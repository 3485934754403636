"""Writing files so that a crash never leaves half of one, locally and on gs://."""

import hashlib
import json
import os
import uuid
from typing import Any

from etils import epath

from lmscale.errors import UserError


def is_remote(path: epath.PathLike) -> bool:
    return "://" in os.fspath(path)


def write_atomically(path: epath.PathLike, content: str | bytes) -> None:
    """Readers see the old file or the new one, never a part."""
    path = epath.Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: epath.PathLike, value: Any) -> None:
    write_atomically(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def read_json(path: epath.PathLike) -> Any:
    try:
        return json.loads(epath.Path(path).read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}") from error


def fingerprint(value: Any) -> str:
    """A short stable name for anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def cache_dir() -> epath.Path:
    """Where tokens, task data and compiled programs are kept. Everything there can be rebuilt."""
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "lmscale")
    return epath.Path(os.path.expanduser(os.environ.get("LMSCALE_CACHE") or default))
