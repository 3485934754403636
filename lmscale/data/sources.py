"""From the text of `data.source` to the files or data sets that it names."""

import functools
import glob
import hashlib
import logging
import math
import os
import re
import urllib.parse
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from etils import epath

from lmscale import files
from lmscale.data import builtin
from lmscale.data.downloads import DownloadError, Repository
from lmscale.errors import UserError

logger = logging.getLogger(__name__)

_HUB_SOURCE = re.compile(
    r"hf://datasets/(?P<repo>[\w.-]+/[\w.-]+)"
    r"(?:@(?P<revision>refs/convert/\w+|refs/pr/\d+|[^/]+))?(?:/(?P<path>.*))?"
)
_NOT_DATA = re.compile(r"\..*|.*~|(README|LICENSE)(\.\w+)?|_SUCCESS|dataset_infos?\.json")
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
        _open_tfds(name, data_dir)
    elif name.startswith("gs://"):
        _bucket_files(name)
    elif name != "builtin":
        _local_files(name)


def locate(name: str, data_dir: str | None) -> Source:
    if name == "builtin":
        return Source(name, files.fingerprint(builtin.documents()))
    if name.startswith("tfds:"):
        dataset, shards = _open_tfds(name, data_dir)
        return Source(name, list(map(_shard_identity, shards)), dataset=dataset)
    if name.startswith("gs://"):
        found = _bucket_files(name)
    else:
        paths = _download(name) if name.startswith("hf:") else _local_files(name)
        found = {path: _file_identity(path) for path in paths}
    return Source(name, [(path.suffixes, identity) for path, identity in found.items()], tuple(found))


def _local_files(name: str) -> list[epath.Path]:
    if files.is_remote(name):
        raise UserError(f"Cannot read {name}: only gs:// and hf:// addresses are supported. Download it.")
    root = epath.Path(name).expanduser()
    try:
        matches = [root] if root.exists() else map(epath.Path, glob.glob(os.fspath(root), recursive=True))
        paths = {path for match in matches for path in _files_in(match)}
    except OSError as error:
        raise UserError(f"Cannot list {name}: {error}") from error
    return _chosen(name, paths, root if root.is_dir() else None)


def _files_in(path: epath.Path) -> list[epath.Path]:
    if not path.is_dir():
        return [path]
    return [file for entry in path.iterdir() if _is_data(entry.name) for file in _files_in(entry)]


def _bucket_files(name: str) -> dict[epath.Path, str]:
    """Each with its identity. These come from a few listings: asking for each file would take minutes."""
    try:
        import fsspec

        bucket, root = fsspec.filesystem("gcs"), name.removeprefix("gs://").rstrip("/")
        matches = {root: bucket.info(root)} if bucket.exists(root) else bucket.glob(root, detail=True)
        objects = {match: about for match, about in matches.items() if about["type"] == "file"}
        for folder in matches.keys() - objects.keys():
            for path, about in bucket.find(folder, detail=True).items():
                if all(map(_is_data, path.removeprefix(f"{folder}/").split("/"))):
                    objects[path] = about
    except ImportError as error:
        raise UserError(f"Reading {name} needs gcsfs: pip install 'lmscale[gcs]'.") from error
    except Exception as error:  # gcsfs's errors, such as that for missing credentials, have no common base
        raise UserError(f"Cannot list {name}: {error}") from error
    # Google's console and gcsfuse mark a folder with an empty object whose name ends in a slash.
    found = {epath.Path(f"gs://{path}"): about for path, about in objects.items() if not path.endswith("/")}
    return {
        path: _remote_identity(path, found[path]["size"], int(found[path]["mtime"].timestamp()))
        for path in _chosen(name, found, epath.Path(name) if root in matches.keys() - objects else None)
    }


def _is_data(name: str) -> bool:
    return not _NOT_DATA.fullmatch(name)


def _chosen(name: str, paths: Collection[epath.Path], folder: epath.Path | None) -> list[epath.Path]:
    """`folder` is the source, if that is no file or glob."""
    if not paths:
        problem = "holds no data files" if folder else "matches no file"
        raise UserError(f"The source {name!r} {problem}. Give a file, a folder or a glob, or builtin.")
    ordered = sorted(paths, key=os.fspath)
    return _without_held_out_splits(ordered, folder) if folder else ordered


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


def _remote_identity(path: epath.Path, size: int, changed: int) -> str:
    """Hashing would download the corpus to every host."""
    return files.fingerprint([os.fspath(path), size, changed])


def _file_identity(path: epath.Path) -> str:
    if files.is_remote(path):
        remote = path.stat()
        return _remote_identity(path, remote.length, remote.mtime)
    if not os.path.isfile(path):
        raise UserError(f"{path} is not a regular file. A corpus is read twice, so save it to a file first.")
    stat = os.stat(path)
    stamp = [os.path.realpath(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
    remembered = files.cache_dir() / "digests" / files.fingerprint(stamp)
    if remembered.exists() and len(digest := remembered.read_text()) == 64:  # a power cut can leave it empty
        return digest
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
    match = _parse_hub_name(name)
    path, revision = (match["path"] or "").rstrip("/"), urllib.parse.unquote(match["revision"] or "")
    # The client's * also matches a slash, so these are all the files that the glob can match, and perhaps more.
    pattern = path.replace("**/", "*")
    try:
        repository = Repository(match["repo"], "dataset", revision or None)
        folder = repository.download([pattern, f"{pattern}/*"] if path else ["*"])
    except DownloadError as error:
        raise UserError(f"Cannot download {name}: {error}") from error
    try:
        return _local_files(os.path.join(folder, path))
    except UserError as error:
        raise UserError(f"{name} matches no data file in the repository {match['repo']}.") from error


def _open_tfds(name: str, data_dir: str | None) -> tuple[Any, list[Any]]:
    """The records, and the parts of files that hold them."""
    import tensorflow_datasets as tfds

    dataset_name, _, split = name.removeprefix("tfds:").partition("@")
    split, folder = split or "train", data_dir and os.path.expanduser(data_dir)
    try:
        builder = tfds.core.read_only_builder.builder_from_files(dataset_name, data_dir=folder)
        return builder.as_data_source(split=split), builder.info.splits[split].file_instructions
    except (tfds.core.DatasetNotFoundError, ValueError, KeyError, NotImplementedError) as error:
        raise UserError(
            f"Cannot read the {split} split of tfds:{dataset_name} under {data_dir or 'the default folder'} "
            f"({str(error).splitlines()[0][:120]}). "
            "Prepare it with --file_format=array_record and set data.data_dir."
        ) from error


def _shard_identity(shard: Any) -> tuple[str, int, int]:
    """TFDS trusts its own count of a file's records, and would fail only on reaching those that are lost."""
    from array_record.python.array_record_module import ArrayRecordReader

    if ".array_record" in os.path.basename(shard.filename):
        reader = ArrayRecordReader(shard.filename)
        if not reader.ok() or reader.num_records() != shard.examples_in_shard:
            raise UserError(f"{shard.filename} is damaged or missing. Copy or prepare it again.")
        reader.close()
    return _file_identity(epath.Path(shard.filename)), shard.skip, shard.take
