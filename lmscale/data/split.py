"""Which text is held out for validation. The text alone decides, so copies of it land on one side."""

import array
import zlib
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lmscale.data.annotations import AnnotatedText
from lmscale.data.documents import LONG_DOCUMENT_CHARS, text_hash

FEW_DOCUMENTS = 20  # with fewer, whole documents make no usable validation set
BLOCK_CHARS = (256, 8192)  # for the shortest documents and the longest
_BUCKET_SHIFT = 44  # text is tallied by the top 20 bits of its key


class Passage(NamedTuple):
    """What goes to one side as a whole: a document, or a block of one."""

    text: str
    key: int
    continues: bool  # the passage before it, within one document


def split_key(text: str) -> int:
    return text_hash(text.strip())


def keys_if_few(documents: Iterable[str]) -> set[int]:
    """The documents' keys, or none if there are enough different documents to hold some out whole."""
    keys = set()
    for text in documents:
        keys.add(split_key(text))
        if len(keys) == FEW_DOCUMENTS:
            return set()
    return keys


def passages(documents: Iterable[str], cut: Collection[int] = ()) -> Iterator[Passage]:
    """Long documents, and those whose key is in `cut`, come in blocks."""
    for text in documents:
        key = split_key(text)
        if key in cut or len(text) > LONG_DOCUMENT_CHARS:
            for index, block in enumerate(blocks(text)):
                yield Passage(block, split_key(block), continues=index > 0)
        else:
            yield Passage(text, key, continues=False)


def blocks(text: str) -> Iterator[str]:
    """Runs of lines that join up to the text: about a hundred, or more for a long text."""
    size = int(np.clip(2 ** len(text).bit_length() // 128, *BLOCK_CHARS))
    start, last = 0, len(text.rstrip())
    while start < len(text):
        end = _block_end(text, start, size)
        end = end if end < last else len(text)  # trailing blanks make no block of their own
        yield text.part(start, end) if isinstance(text, AnnotatedText) else text[start:end]
        start = end


def _block_end(text: str, start: int, size: int) -> int:
    """A line's own hash decides whether a block ends after it, so an edit moves no distant boundary."""
    limit = start + 3 * size
    line_start = max(start, text.rfind("\n", start, start + size // 2) + 1)
    while end := text.find("\n", line_start, limit) + 1:
        if zlib.crc32(text[line_start:end].encode()) % size < 2 * (end - line_start):
            return end
        line_start = end
    if limit >= len(text):
        return len(text)
    if line_start >= start + size:
        return line_start
    space = text.rfind(" ", start + size, limit)
    return space if space > 0 else limit


@dataclass(frozen=True)
class Split:
    threshold: int = 0
    always: frozenset[int] = frozenset()
    never: frozenset[int] = frozenset()

    def is_validation(self, key: int) -> bool:
        return (key < self.threshold or key in self.always) and key not in self.never


def choose_split(sources: Iterable[Iterable[Passage]], share: float, max_bytes: float) -> Split:
    """Holds out the lowest `share` of all keys, or fewer if their text would exceed `max_bytes`."""
    bucket_bytes = array.array("q", [0]) * 2 ** (64 - _BUCKET_SHIFT)
    always, never = set(), set()
    for source in sources:
        total, largest, lowest = 0, (0, 0), [2**64, 2**64]
        for text, key, _ in source:
            size = len(text.encode())
            bucket_bytes[key >> _BUCKET_SHIFT] += size
            total, largest = total + size, max(largest, (size, key))
            if key < lowest[1] and key != lowest[0]:
                lowest = sorted([lowest[0], key])
        if 2 * largest[0] > total:  # most of a source must stay in training
            never.add(largest[1])
        always.add(lowest[lowest[0] in never])  # however small a source is, some of it is held out
    capped = int(np.searchsorted(np.cumsum(bucket_bytes), max_bytes, side="right")) << _BUCKET_SHIFT
    return Split(min(int(share * 2**64), capped), frozenset(always), frozenset(never))
