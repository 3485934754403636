"""From the text of `data.source` to the files or data sets that it names."""

import functools
import glob
import hashlib
import logging
import math
import os
import re
from dataclasses import dataclass
from typing import Any

from etils import epath

from lmscale import files
from lmscale.data import builtin
from lmscale.errors import UserError

logger = logging.getLogger(__name__)

_HUB_SOURCE = re.compile(
    r"hf://datasets/(?P<repo>[\w.-]+/[\w.-]+)(?:@(?P<revision>[^/]+))?(?:/(?P<path>.*))?"
)
_NOT_DATA = re.compile(r"(README|LICENSE)(\.\w+)?|_SUCCESS|dataset_infos?\.json")
_HELD_OUT_WORDS = {"test", "valid", "validation", "val", "dev"}
_REHASH_BELOW_BYTES = 16 * 2**20


@dataclass(frozen=True)
class Source:
    name: str
    identity: Any  # changes whenever the content does
    paths: tuple[epath.Path, ...] = ()
    dataset: Any = None  # the records of a tfds: source


def parse_mixture(text: str | None) -> list[tuple[str, float | None]]:
    """`3:web,1:books` as (name, weight) pairs. Without weights, sources count by their size."""
    if text is None:
        return [("builtin", None)]
    parts: list[tuple[str, float | None]] = []
    for part in [text] if os.path.exists(os.path.expanduser(text)) else map(str.strip, text.split(",")):
        weighted = not os.path.exists(part) and re.fullmatch(
            r"(-?[0-9]*\.?[0-9]+(?:e-?[0-9]+)?):\s*(.*)", part
        )
        name, weight = (weighted[2], float(weighted[1])) if weighted else (part, None)
        if not name or (weight is not None and not 0 < weight < math.inf):
            raise UserError(f"data.source={text!r}: each part needs a name, and a weight above 0 if any.")
        parts.append((name, weight))
    if len({weight is None for _, weight in parts}) > 1:
        raise UserError(f"data.source={text!r}: give every part a weight, as in 3:web,1:books, or none.")
    return parts


def check(name: str, data_dir: str | None) -> None:
    """Fails for a missing source, without reading or downloading it."""
    if name.startswith("hf:"):
        _parse_hub_name(name)
    elif name.startswith("tfds:"):
        _tfds_source(name, data_dir)
    elif name != "builtin":
        _list_files(name)


def locate(name: str, data_dir: str | None) -> Source:
    if name == "builtin":
        return Source(name, files.fingerprint(builtin.documents()))
    if name.startswith("tfds:"):
        return _tfds_source(name, data_dir)
    paths = _download(name) if name.startswith("hf:") else _list_files(name)
    return Source(name, [(path.suffixes, _file_identity(path)) for path in paths], tuple(paths))


def _list_files(name: str) -> list[epath.Path]:
    if files.is_remote(name) and not name.startswith("gs://"):
        raise UserError(f"Cannot read {name}: only gs:// and hf:// addresses are supported. Download it.")
    try:
        return _matching_files(name)
    except ImportError as error:
        raise UserError(f"Reading {name} needs gcsfs: pip install 'lmscale[gcs]'.") from error
    except OSError as error:
        raise UserError(f"Cannot list {name}: {error}") from error


def _matching_files(name: str) -> list[epath.Path]:
    root = epath.Path(name).expanduser()
    if root.is_dir():
        paths = _without_held_out_splits(_folder_files(root), root)
    elif root.exists():
        paths = [root]
    else:
        if files.is_remote(root):
            bucket, _, pattern = name.removeprefix("gs://").partition("/")
            matches = list(epath.Path(f"gs://{bucket}").glob(pattern)) if glob.has_magic(pattern) else []
        else:
            matches = [epath.Path(match) for match in glob.glob(os.fspath(root), recursive=True)]
        paths = [path for match in matches for path in (_folder_files(match) if match.is_dir() else [match])]
    if not paths:
        problem = "holds no data files" if root.exists() else "matches no file"
        raise UserError(f"The source {name!r} {problem}. Give a file, a folder or a glob, or builtin.")
    return sorted(set(paths), key=os.fspath)


def _folder_files(folder: epath.Path) -> list[epath.Path]:
    entries = [path for path in folder.iterdir() if _is_data(path.name)]
    return [path for entry in entries for path in (_folder_files(entry) if entry.is_dir() else [entry])]


def _is_data(name: str) -> bool:
    return not name.startswith(".") and not _NOT_DATA.fullmatch(name)


def _without_held_out_splits(paths: list[epath.Path], root: epath.Path) -> list[epath.Path]:
    """A data set's folder often has its test split beside its training split. Never train on that unasked."""
    words = {path: set(re.split("[^a-z]+", str(path.relative_to(root)).lower())) for path in paths}
    held_out = {path for path in paths if words[path] & _HELD_OUT_WORDS and "train" not in words[path]}
    if not held_out or not any("train" in found for found in words.values()):
        return paths
    _report_left_out(str(root), len(held_out), min(held_out).name)
    return [path for path in paths if path not in held_out]


@functools.cache  # a source is listed once to check it and again to read it
def _report_left_out(folder: str, count: int, example: str) -> None:
    logger.warning(
        "%s has a training split, so test and validation files are left out (%d, such as %s). "
        "To include them, use a glob.",
        *(folder, count, example),
    )


def _file_identity(path: epath.Path) -> str:
    if files.is_remote(path):  # hashing would download the corpus to every host
        remote = path.stat()
        return files.fingerprint([os.fspath(path), remote.length, remote.mtime])
    if not os.path.isfile(path):
        raise UserError(f"{path} is not a regular file. A corpus is read twice, so save it to a file first.")
    stat = os.stat(path)
    stamp = [os.path.realpath(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
    remembered = files.cache_dir() / "digests" / files.fingerprint(stamp)
    if remembered.exists():
        return remembered.read_text()
    try:
        with open(path, "rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    if stat.st_size >= _REHASH_BELOW_BYTES:
        files.write_atomically(remembered, digest)
    return digest


def _parse_hub_name(name: str) -> re.Match[str]:
    if not (match := _HUB_SOURCE.fullmatch(name)):
        raise UserError(f"Write {name!r} as hf://datasets/OWNER/NAME[@REVISION][/FILE, FOLDER or GLOB].")
    return match


def _download(name: str) -> list[epath.Path]:
    import huggingface_hub

    match = _parse_hub_name(name)
    pattern = (match["path"] or "").rstrip("/")
    wanted = [pattern, pattern.replace("**/", ""), f"{pattern}/*"] if pattern else None
    try:
        folder = huggingface_hub.snapshot_download(
            match["repo"], repo_type="dataset", revision=match["revision"], allow_patterns=wanted
        )
    except Exception as error:  # the hub's client lets its HTTP library's own errors through
        raise UserError(
            f"Cannot download {name} ({type(error).__name__}). Check the name, the network and HF_TOKEN."
        ) from error
    try:
        return _list_files(os.path.join(folder, pattern))
    except UserError as error:
        raise UserError(f"{name} matches no data file in the repository {match['repo']}.") from error


def _tfds_source(name: str, data_dir: str | None) -> Source:
    import tensorflow_datasets as tfds

    dataset_name, _, split = name.removeprefix("tfds:").partition("@")
    split = split or "train"
    try:
        builder = tfds.core.read_only_builder.builder_from_files(dataset_name, data_dir=data_dir)
        dataset = builder.as_data_source(split=split)
    except (tfds.core.DatasetNotFoundError, ValueError, KeyError, NotImplementedError) as error:
        raise UserError(
            f"Cannot read the {split} split of tfds:{dataset_name} under {data_dir or 'the default folder'} "
            f"({str(error).splitlines()[0][:120]}). "
            "Prepare it with --file_format=array_record and set data.data_dir."
        ) from error
    shards = builder.info.splits[split].file_instructions
    identity = [(_file_identity(epath.Path(shard.filename)), shard.skip, shard.take) for shard in shards]
    return Source(name, identity, dataset=dataset)
