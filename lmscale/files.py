"""Writing files so that a crash never leaves half of one, locally and on gs://, and keeping other processes out."""

import contextlib
import errno
import fcntl
import hashlib
import json
import logging
import os
import uuid
from collections.abc import Iterator
from typing import IO, Any

from etils import epath

from lmscale.errors import UserError

logger = logging.getLogger(__name__)

PARTIAL = ".*.partial"  # matches what a writer that was killed leaves behind
NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


def is_remote(path: epath.PathLike) -> bool:
    return "://" in os.fspath(path)


@contextlib.contextmanager
def naming(path: epath.PathLike) -> Iterator[None]:
    """The system does not say which file a write failed on, and so not which disk is full."""
    try:
        yield
    except OSError as error:
        if error.errno and error.filename is None:
            error.filename = os.fspath(path)
        raise


@contextlib.contextmanager
def writing(path: epath.PathLike) -> Iterator[IO[bytes]]:
    """Readers see the old file or the new one, never a part, even after a power cut."""
    path = epath.Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        with naming(path):
            with partial.open("wb") as file:
                yield file
            sync(partial)
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: epath.PathLike, content: str | bytes) -> None:
    with writing(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def sync(path: epath.PathLike) -> None:
    """Waits until the file is on the disk. Otherwise a power cut can leave it under its name, but empty."""
    if not is_remote(path):
        with open(path, "rb") as file:
            os.fsync(file.fileno())


def write_json(path: epath.PathLike, value: Any) -> None:
    write_atomically(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def read_json(path: epath.PathLike, advice: str = "") -> Any:
    """`advice` says what to do about a damaged one."""
    try:
        return json.loads(epath.Path(path).read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}. {advice}".rstrip()) from error


@contextlib.contextmanager
def locked(folder: epath.PathLike, name: str = ".lock", wait: bool = False) -> Iterator[None]:
    """Keeps a second process out. The system lets go when this one ends, however it ends. Buckets have no locks."""
    if is_remote(folder):
        yield
        return
    os.makedirs(folder, exist_ok=True)
    with open(os.path.join(folder, name), "a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if not wait:
                raise UserError(f"Another process is working on {folder}. Wait for it, or stop it.") from None
            logger.info("Waiting for another process, which is writing in %s.", folder)
            fcntl.flock(file, fcntl.LOCK_EX)
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            logger.warning("The disk of %s has no locks: start no second command on that folder.", folder)
        yield


def fingerprint(value: Any) -> str:
    """A short stable name for anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def cache_dir() -> epath.Path:
    """Where tokens, task data and compiled programs are kept. Everything there can be rebuilt."""
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "lmscale")
    return epath.Path(os.path.expanduser(os.environ.get("LMSCALE_CACHE") or default))
