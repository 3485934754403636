"""Tokens on disk.

A stream is NAME.tokens, the end token then the ids of each document in turn, and NAME.offsets, where each
document starts and the last one ends. NAME.origins is the same for the source's own documents, of which the
validation split may have cut some in several. NAME.units is optional.
corpus.json, written last, lists the streams, and each file's size and checksum.
"""

import hashlib
import logging
import os
import shutil
import uuid
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from etils import epath

from lmscale import files, results
from lmscale.data.tokenizer import Tokenizer, load_tokenizer
from lmscale.errors import UserError

logger = logging.getLogger(__name__)

MANIFEST = "corpus.json"
# The flags of NAME.units: a token lies in a unit of that kind, and it is not the unit's first.
INSIDE = {"phrase": 1, "entity": 4}
CONTINUES = {"phrase": 2, "entity": 8}
# What is read of a file to check it, at every start: all of a small one, and an even sample of a large one.
_CHECKED_BLOCKS, _BLOCK_BYTES = 256, 2**16


@dataclass(frozen=True, eq=False)
class Stream:
    tokens: np.ndarray
    offsets: np.ndarray
    text_bytes: int  # of the documents before they were tokenized
    origins: np.ndarray | None = None
    units: np.ndarray | None = None
    unit_counts: Mapping[str, int] = field(default_factory=dict)  # by kind

    def documents(self) -> Iterator[np.ndarray]:
        for index in range(len(self.offsets) - 1):
            yield self.tokens[self.offsets[index] + 1 : self.offsets[index + 1]]

    def document_at(self, places: np.ndarray) -> np.ndarray:
        """The number of the document that holds each place. The end token before a document is part of it."""
        return np.searchsorted(self.offsets, places, side="right") - 1


def _dtype(tokenizer: Tokenizer) -> str:
    return "<u2" if tokenizer.vocab_size <= 2**16 else "<u4"


class StreamWriter:
    def __init__(
        self, folder: epath.Path, name: str, tokenizer: Tokenizer, kinds: Sequence[str] = ()
    ) -> None:
        self._folder, self._name, self._dtype = folder, name, _dtype(tokenizer)
        self._end = np.array([tokenizer.end_id], self._dtype)
        self._size, self._text_bytes, self._digest = 0, 0, hashlib.sha256()
        self._tokens: list[np.ndarray] = []
        self._offsets: list[int] = []
        self._origins: list[int] = []
        self._origin: int | None = None
        self._units: list[np.ndarray] = []
        self._unit_counts, self._unit_digest = dict.fromkeys(kinds, 0), hashlib.sha256()

    def add(
        self,
        ids: np.ndarray,
        text_bytes: int,
        continues: bool = False,
        origin: int | None = None,
        units: np.ndarray | None = None,
    ) -> None:
        """Text that `continues` the last gets no end token. Blocks of one document share an `origin`."""
        if origin is None or origin != self._origin:
            self._origins.append(self._size)
            self._origin = origin
        if units is not None:
            self._units += [np.zeros(0 if continues else 1, np.uint8), units]
        if not continues:
            self._offsets.append(self._size)
            self._tokens.append(self._end)
            self._size += 1
        self._tokens.append(ids)
        self._size += len(ids)
        self._text_bytes += text_bytes

    def flush(self) -> None:
        tokens = np.concatenate([self._end[:0], *self._tokens]).astype(self._dtype)
        self._digest.update(tokens.data)
        columns = {
            "tokens": tokens,
            "offsets": np.array(self._offsets, "<i8"),
            "origins": np.array(self._origins, "<i8"),
        }
        if self._unit_counts:
            units = columns["units"] = np.concatenate([np.zeros(0, np.uint8), *self._units])
            self._unit_digest.update(units.data)
            for kind in self._unit_counts:
                self._unit_counts[kind] += int(
                    (units & (INSIDE[kind] | CONTINUES[kind]) == INSIDE[kind]).sum()
                )
        for suffix, values in columns.items():
            with open(self._folder / f"{self._name}.{suffix}", "ab") as file:
                file.write(values.data)
        self._tokens, self._offsets, self._origins, self._units = [], [], [], []

    def finish(self) -> dict[str, Any]:
        """The stream's entry in the manifest."""
        self._offsets.append(self._size)
        self._origins.append(self._size)
        self.flush()
        digest = self._digest.hexdigest()
        entry = {"name": self._name, "tokens": self._size, "bytes": self._text_bytes, "sha256": digest}
        units = {"units": self._unit_counts, "units_sha256": self._unit_digest.hexdigest()}
        return entry | units if self._unit_counts else entry


def read_stream(folder: epath.Path, entry: dict[str, Any], tokenizer: Tokenizer) -> Stream:
    def mapped(suffix: str, dtype: str) -> np.ndarray:
        return np.asarray(np.memmap(folder / f"{entry['name']}.{suffix}", dtype, mode="r"))

    return Stream(
        mapped("tokens", _dtype(tokenizer)),
        mapped("offsets", "<i8"),
        entry["bytes"],
        mapped("origins", "<i8") if (folder / f"{entry['name']}.origins").exists() else None,
        mapped("units", "u1") if "units" in entry else None,
        entry.get("units", {}),
    )


def _read_manifest(folder: epath.Path, warn: bool = True) -> dict[str, Any] | None:
    """None unless the folder is complete."""
    if not (folder / MANIFEST).exists():
        return None
    try:
        manifest = results.read_versioned(folder / MANIFEST)
        sized = all((folder / name).stat().length == size for name, size in manifest["files"].items())
        sums = (
            {} if files.is_remote(folder) else manifest.get("crc32", {})
        )  # A bucket checks its own objects.
        if sized and all(_sampled_crc(folder / name) == crc for name, crc in sums.items()):
            load_tokenizer(folder)
            return manifest
    except (UserError, FileNotFoundError, KeyError):
        pass
    if warn:
        logger.warning("The tokens in %s are damaged and will be replaced.", folder)
    return None


def _sampled_crc(path: epath.Path) -> int:
    blocks, crc = -(-path.stat().length // _BLOCK_BYTES), 0
    with open(path, "rb") as file:
        for block in np.linspace(0, blocks - 1, min(blocks, _CHECKED_BLOCKS)).round().astype(int).tolist():
            file.seek(block * _BLOCK_BYTES)
            crc = zlib.crc32(file.read(_BLOCK_BYTES), crc)
    return crc


def _copy(names: Sequence[str], source: epath.Path, target: epath.Path) -> None:
    target.mkdir(parents=True, exist_ok=True)
    for name in names:
        with (source / name).open("rb") as reader, (target / name).open("wb") as writer:
            shutil.copyfileobj(reader, writer, 2**24)


def cached(
    store: epath.Path, key: str, build: Callable[[epath.Path], dict[str, Any]]
) -> tuple[epath.Path, dict[str, Any]]:
    """A complete local folder for `key` and its manifest: found, copied from a remote store, or built."""
    shared = store / "corpora" / key if files.is_remote(store) else None
    folder = (files.cache_dir() if shared else store) / "corpora" / key
    manifest, published = _read_manifest(folder), shared and _read_manifest(shared)
    if not manifest or (published and published != manifest):  # every host must read the very same tokens
        try:
            manifest = _fill(folder, shared if published else None, build)
        except OSError as error:
            raise UserError(
                f"Cannot write tokens under {folder.parent}: {error}. Free some space or set LMSCALE_CACHE."
            ) from error
    if shared and not published:
        # An object appears whole or not at all, and hosts that race here upload the same bytes.
        _copy([*manifest["files"], MANIFEST], folder, shared)
    return folder, manifest


def _fill(
    folder: epath.Path, published: epath.Path | None, build: Callable[[epath.Path], dict[str, Any]]
) -> dict[str, Any]:
    with files.locked(folder.parent, f"{folder.name}.lock", wait=True):
        manifest = _read_manifest(folder, warn=False)
        if manifest and (not published or manifest == _read_manifest(published)):
            return manifest
        for remnant in folder.parent.glob(f"{folder.name}.*.partial"):
            remnant.rmtree()
        partial = folder.with_suffix(f".{uuid.uuid4().hex}.partial")
        partial.mkdir()
        try:
            if published:
                manifest = results.read_versioned(published / MANIFEST)
                _copy([os.path.basename(name) for name in manifest["files"]], published, partial)
            else:
                manifest = build(partial)
                manifest["files"] = {path.name: path.stat().length for path in sorted(partial.iterdir())}
                manifest["crc32"] = {name: _sampled_crc(partial / name) for name in manifest["files"]}
            for path in partial.iterdir():
                files.sync(path)
            results.write_versioned(partial / MANIFEST, manifest)
            folder.rmtree(missing_ok=True)
            partial.rename(folder)
        finally:
            partial.rmtree(missing_ok=True)
    return manifest
