"""From a source to its documents, cleaned, as a stream."""

import contextlib
import hashlib
import itertools
import sqlite3
import urllib.parse
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from etils import epath

from lmscale.data import builtin, tables
from lmscale.data.annotations import AnnotatedText, read_spans
from lmscale.data.cells import is_missing
from lmscale.data.numbers import NumberStream
from lmscale.data.reading import MissingFieldError, open_text
from lmscale.data.settings import UNIT_SETTINGS, CleaningSettings, DataSettings
from lmscale.data.sources import Source
from lmscale.data.tfds_records import tfds_rows
from lmscale.errors import UserError

LONG_DOCUMENT_CHARS = 4 * 2**20  # a longer one is read in parts, which bounds memory
_READ_CHARS = 2**16


def text_hash(text: str) -> int:
    """64 bits, the same on every machine."""
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8])


def read_documents(source: Source, settings: DataSettings, dropped: Counter[str]) -> Iterator[str]:
    """Counts in `dropped`, by reason, what cleaning removes."""
    # An unnamed database lives in a temporary file, so the set of seen documents does not fill memory.
    with contextlib.closing(sqlite3.connect("", check_same_thread=False)) as seen:
        seen.execute("CREATE TABLE seen (hash INTEGER PRIMARY KEY)")

        def is_new(text: str) -> bool:
            return (
                seen.execute("INSERT OR IGNORE INTO seen VALUES (?)", [text_hash(text) - 2**63]).rowcount == 1
            )

        for text in _texts(source, settings, dropped):
            if not text or text.isspace():
                dropped["empty"] += 1
            elif settings.clean.drop_duplicates and not is_new(text):
                dropped["duplicate"] += 1
            else:
                yield text


def _texts(source: Source, settings: DataSettings, dropped: Counter[str]) -> Iterator[str]:
    clean = settings.clean
    wanted = [("data.clean", clean.keep_field), ("data.clean", clean.drop_hosts and clean.url_field)]
    wanted += [(UNIT_SETTINGS[kind], name) for kind, name in settings.unit_fields.items()]
    needed = {name: setting for setting, name in wanted if name}
    needs = next((f"{setting} needs the field {name!r}" for name, setting in needed.items()), None)
    if source.name == "builtin":
        if needed:
            raise UserError(f"{needs}, which the built-in corpus lacks.")
        yield from builtin.documents()
    elif source.dataset is not None:
        records = tfds_rows(source, [settings.text_field, *needed])
        yield from _record_texts(_with_hint(records, needed), settings, dropped)
    for path in source.paths:
        if tables.record_format(path):
            records = tables.placed_rows(path, [settings.text_field, *needed], others=False)
            yield from _record_texts(_with_hint(records, needed), settings, dropped)
        elif needed:
            raise UserError(f"{needs}, but {path} is plain text. Use JSONL.")
        else:
            yield from _plain_texts(path, settings.documents)


def _with_hint(
    records: Iterable[tuple[str, Mapping[str, Any]]], needed: Mapping[str, str]
) -> Iterator[tuple[str, Mapping[str, Any]]]:
    try:
        yield from records
    except MissingFieldError as error:
        hint = "".join(f" and {setting}" for setting in dict.fromkeys(needed.values()))
        raise UserError(f"{error} Check data.text_field{hint}.") from error


def _record_texts(
    records: Iterable[tuple[str, Mapping[str, Any]]], settings: DataSettings, dropped: Counter[str]
) -> Iterator[str]:
    hosts, numbers = {_host(host) for host in settings.clean.drop_hosts}, NumberStream()
    annotated = settings.unit_fields.items()
    for where, fields in records:
        text = "" if is_missing(cell := fields[settings.text_field]) else cell
        if not isinstance(text, str):
            raise UserError(
                f"{where}: {settings.text_field!r} holds {type(text).__name__}, not text. "
                "Set data.text_field."
            )
        if reason := _reason_to_drop(fields, settings.clean, hosts, numbers, where):
            dropped[reason] += 1
            continue
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise UserError(
                f"{where}: the text holds half a surrogate pair, which is not Unicode. Remove it."
            ) from error
        spans = {kind: read_spans(fields[name], text, f"{where}, {name}") for kind, name in annotated}
        yield AnnotatedText(text, spans) if annotated else text


def _reason_to_drop(
    fields: Mapping[str, Any], clean: CleaningSettings, hosts: set[str], numbers: NumberStream, where: str
) -> str | None:
    if clean.keep_field:
        value = fields[clean.keep_field]
        if is_missing(value) or str(value).strip().lower() in ("", "nan"):
            return f"without {clean.keep_field}"
        if numbers.parse(value, f"{where}, {clean.keep_field}") < clean.keep_minimum:
            return f"with {clean.keep_field} below {clean.keep_minimum:g}"
    if hosts:
        labels = _host(str(fields[clean.url_field] or "")).split(".")
        if any(".".join(labels[start:]) in hosts for start in range(len(labels))):
            return "from a listed host"
    return None


def _host(url: str) -> str:
    url = url.strip()
    try:
        return (
            urllib.parse.urlsplit(url if "//" in url.partition(".")[0] else f"//{url}").hostname or ""
        ).strip(".")
    except ValueError:  # crawls hold malformed addresses; they name no listed host
        return ""


def _plain_texts(path: epath.Path, unit: str) -> Iterator[str]:
    with open_text(path) as file:
        if unit == "file":
            yield from _whole_or_parts(iter(lambda: file.read(_READ_CHARS), ""))
            return
        lines = iter(lambda: file.readline(2 * LONG_DOCUMENT_CHARS), "")
        if unit == "line":
            yield from (line.removesuffix("\n") for line in lines if not line.isspace())
            return
        for is_blank, paragraph in itertools.groupby(lines, str.isspace):
            if not is_blank:
                yield from (text.removesuffix("\n") for text in _whole_or_parts(paragraph))


def _whole_or_parts(pieces: Iterable[str]) -> Iterator[str]:
    """Joins the pieces. If that would be too long, each part still counts as a long document."""
    held, size = [], 0
    for piece in pieces:
        held.append(piece)
        size += len(piece)
        while size > 2 * (LONG_DOCUMENT_CHARS + _READ_CHARS):
            text, least = "".join(held), LONG_DOCUMENT_CHARS + 1
            end = text.find("\n", least, least + _READ_CHARS) + 1 or least + 1
            yield text[:end]
            held, size = [text[end:]], size - end
    yield "".join(held)
