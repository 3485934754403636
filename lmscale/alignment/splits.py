"""A stage's records, as tokens, divided so that no held-out prompt was ever trained on."""

import collections
import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from etils import epath

from lmscale import files
from lmscale.alignment import builtin
from lmscale.alignment.examples import Framing, LeftOut
from lmscale.alignment.records import Kind, Record, read_records
from lmscale.alignment.settings import RecordSettings
from lmscale.data import sources
from lmscale.errors import UserError

TOPICS_FILE = "trained_prompts.txt"
FEWEST_HELD_OUT = 2  # prompts, for a standard error

Item = tuple[Record, Any]  # and what the `Framing` made of it


@dataclass(frozen=True, eq=False)
class Split:
    training: Sequence[Item]
    held_out: Sequence[Item]  # in an order that follows from the prompts alone, so stages share their first
    trained: frozenset[str]  # the topics of this stage's training and of those before it
    notes: Sequence[str]

    @functools.cached_property
    def fingerprint(self) -> str:
        return files.fingerprint([record for record, _ in self.training])

    def save_topics(self, folder: epath.Path) -> None:
        files.write_atomically(folder / TOPICS_FILE, "".join(f"{topic}\n" for topic in sorted(self.trained)))


def trained_topics(folder: epath.Path | None) -> frozenset[str]:
    """Of the run that the folder is or holds, and of the stages before it."""
    paths = (
        [*folder.glob(TOPICS_FILE), *folder.glob(f"*/{TOPICS_FILE}")] if folder and folder.is_dir() else []
    )
    return frozenset(topic for path in paths for topic in path.read_text().split())


def records_of(source: str, kind: Kind) -> list[Record]:
    if source == "builtin":
        return builtin.records(kind, held_out=False)
    records = [record for path in _located(source).paths for record in read_records(path, kind)]
    if not records:
        raise UserError(f"{source} holds no records.")
    return records


def load_split(data: RecordSettings, kind: Kind, framing: Framing, seen: frozenset[str]) -> Split:
    """`seen` are the topics that earlier stages trained on."""
    if not data.source:
        raise UserError(f"Name the {kind}: --config.data.source=PATH, or builtin for a toy task.")
    return _split(data, kind, framing, seen, identity_of(data.source) + identity_of(data.validation_source))


def identity_of(source: str | None) -> str:
    """Changes with the content of its files."""
    return files.fingerprint(_located(source).identity if source and source != "builtin" else source)


def _located(source: str) -> sources.Source:
    if source.startswith("tfds:"):
        raise UserError(f"Alignment reads files, not {source}. Save its records as JSONL or Parquet.")
    return sources.locate(source, None)


@functools.lru_cache(maxsize=4)
def _split(data: RecordSettings, kind: Kind, framing: Framing, seen: frozenset[str], content: str) -> Split:
    notes: list[str] = []

    def usable(records: Sequence[Record], source: str | None) -> list[Item]:
        items = list(zip(records, getattr(framing, kind)(records), strict=True))
        reasons = collections.Counter(item for _, item in items if isinstance(item, LeftOut))
        said = [
            f"{count:,} of the {len(items):,} records of {source} are left out because {reason}."
            for reason, count in reasons.items()
        ]
        if reasons.total() == len(items):
            raise UserError(f"{' '.join(said)} None is left.")
        notes.extend(said)
        return [item for item in items if not isinstance(item[1], LeftOut)]

    items = candidates = usable(records_of(str(data.source), kind), data.source)
    if own := data.validation_source or (data.source == "builtin" and "builtin"):
        records = builtin.records(kind, held_out=True) if own == "builtin" else records_of(own, kind)
        candidates, topics = usable(records, own), {record.topic for record in records}
    else:
        topics = _share({record.topic for record, _ in items} - seen, data.validation_share)
    training = [item for item in items if item[0].topic not in topics]
    held_out = [item for item in candidates if item[0].topic in topics and item[0].topic not in seen]
    if not training:
        raise UserError(f"Every prompt of {data.source} is held out, so none is left to train on. Add more.")
    if not held_out:
        raise UserError(
            f"An earlier stage trained on every prompt of {own or data.source}, so none can be held out. "
            "Give other prompts as data.validation_source."
        )
    if own and len(training) < len(items) and data.source != "builtin":
        notes.append(
            f"{len(items) - len(training):,} records of {data.source} are left out because their prompt is held out."
        )
    if own and len(held_out) < len(candidates):
        notes.append(
            f"{len(candidates) - len(held_out):,} records of {own} are left out because an earlier stage "
            "trained on their prompt."
        )
    scored = sorted(held_out, key=lambda item: item[0].topic)[: data.validation_items]
    notes.append(
        f"{data.source} gives {len(training):,} {kind} to train on; {len(scored):,} held-out ones are scored."
    )
    return Split(training, scored, seen | {record.topic for record, _ in training}, notes)


def _share(topics: Collection[str], share: float) -> set[str]:
    """By their hash, so that a prompt is on the same side in every file and stage."""
    ranked = sorted(topics)
    return {
        *ranked[:FEWEST_HELD_OUT],
        *(topic for topic in ranked if int(topic, 16) < share * 16 ** len(topic)),
    }
