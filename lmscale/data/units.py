"""The token store's optional column of phrases and entities: a byte of flags for each token."""

import dataclasses
import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import cast

import numpy as np

from lmscale.data import lexicon, sources
from lmscale.data.annotations import AnnotatedText, Spans
from lmscale.data.documents import read_documents
from lmscale.data.settings import CleaningSettings, DataSettings
from lmscale.data.store import CONTINUES, INSIDE
from lmscale.data.tokenizer import HubTokenizer

logger = logging.getLogger(__name__)

Finder = Callable[[str], Spans]


def given_finders(settings: DataSettings) -> dict[str, Finder]:
    """By kind of unit, for all but mined phrases."""
    plain = dataclasses.replace(
        settings, documents="line", clean=CleaningSettings(), phrases=None, entities=None
    )
    finders: dict[str, Finder] = {
        kind: lexicon.Lexicon(read_documents(sources.locate(path, None), plain, Counter())).find
        for kind, path in settings.lexicons.items()
    }
    for kind in settings.unit_fields:
        finders[kind] = lambda text, kind=kind: cast(AnnotatedText, text).spans[kind]  # type: ignore[misc]
    return finders | ({"entity": lexicon.capitalised_runs} if settings.entities == "capitals" else {})


def mined_finder(texts: Sequence[str]) -> Finder:
    phrases = lexicon.mine_phrases(texts)
    examples = ", ".join(phrases[len(phrases) // 8 :: len(phrases) // 4 + 1])
    logger.info("Mined %s phrases, such as: %s.", f"{len(phrases):,}", examples)
    return lexicon.Lexicon(phrases).find


def encode_with_units(
    tokenizer: HubTokenizer, finders: Mapping[str, Finder], texts: Sequence[str]
) -> list[tuple[np.ndarray, np.ndarray | None]]:
    """A token belongs to a unit if they share a character. Units of one kind that overlap become one."""
    rows: list[tuple[np.ndarray, np.ndarray | None]] = []
    for text, (ids, offsets) in zip(texts, tokenizer.encode_with_offsets(texts), strict=True):
        flags = np.zeros(len(ids), np.uint8)
        for kind, find in finders.items():
            spans = np.array(find(text), np.int64).reshape(-1, 2)
            firsts = np.searchsorted(offsets[:, 1], spans[:, 0], side="right")
            ends = np.searchsorted(offsets[:, 0], spans[:, 1])
            for first, end in zip(firsts.tolist(), ends.tolist(), strict=True):
                flags[first:end] |= INSIDE[kind]
                flags[first + 1 : end] |= CONTINUES[kind]
        rows.append((ids, flags))
    return rows
