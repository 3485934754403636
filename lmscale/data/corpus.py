"""A tokenized corpus, and the rows that training and validation read from it."""

import dataclasses
import functools
import logging
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from etils import epath

from lmscale import files
from lmscale.data import order, sources
from lmscale.data.boundaries import Boundaries
from lmscale.data.build import build, describe_dropped
from lmscale.data.settings import UNIT_SETTINGS, CleaningSettings, DataSettings
from lmscale.data.store import Stream, cached, read_stream
from lmscale.data.tokenizer import Tokenizer, find_tokenizer, load_tokenizer
from lmscale.errors import UserError

__all__ = ["CleaningSettings", "Corpus", "CorpusSource", "DataSettings", "check_source", "prepare_corpus"]

logger = logging.getLogger(__name__)

BUILD_VERSION = 3  # raise it whenever the same input would give other tokens
PADDING = -1
_GOLDEN = (5**0.5 - 1) / 2  # its multiples spread most evenly
_KEYED_IF_SET = ("cased", "phrases", "entities")  # left alone, they are no part of a cached corpus's key
_ROUND_TRIP = "One  two\n\n\tcafé ² … 🦉."


@dataclass(frozen=True)
class CorpusSource:
    name: str
    weight: float  # its share of the training rows
    train_tokens: int


@dataclass(frozen=True, eq=False)
class Corpus:
    """A row is a window of `length + 1` tokens. Neighbours share one token, so each is a target once."""

    tokenizer: Tokenizer
    fingerprint: str  # of the tokens and weights, wherever they came from
    sources: tuple[CorpusSource, ...]
    train: tuple[Stream, ...]  # one a source
    validation: tuple[Stream, ...]  # one a source, or just data.validation_source

    @property
    def train_tokens(self) -> int:
        return sum(source.train_tokens for source in self.sources)

    @property
    def validation_tokens(self) -> int:
        return sum(len(stream.tokens) for stream in self.validation)

    def epochs(self, tokens: int) -> float:
        """Passes over the most repeated source after training on that many tokens."""
        return max(tokens * source.weight / source.train_tokens for source in self.sources)

    def remainder(self, length: int) -> int:
        """Training tokens that are never a target, because they do not fill a last row."""
        return sum((source.train_tokens - 1) % length for source in self.sources)

    def most_documents_in_a_row(self, length: int) -> int:
        """An upper bound, rounded to a power of two."""
        block, most = 2**22, 1
        for offsets in (stream.offsets for stream in (*self.train, *self.validation)):
            for start in range(0, len(offsets), block):
                rows = offsets[start : start + block + length] // length
                most = max(most, int(np.unique(rows, return_counts=True)[1].max()) + 1)
        return min(length, 1 << (most - 1).bit_length())

    def check_fits(self, length: int, vocab_size: int | None = None) -> None:
        """Refuses a model whose rows are longer than a source or whose vocabulary lacks some of the ids."""
        if vocab_size is not None and vocab_size < self.tokenizer.vocab_size:
            raise UserError(
                f"The tokenizer has {self.tokenizer.vocab_size:,} pieces but the model only {vocab_size:,}. "
                "Raise the model's vocabulary, or use a smaller tokenizer."
            )
        for source in self.sources:
            if source.train_tokens <= length:
                raise UserError(
                    f"The source {source.name!r} has {source.train_tokens:,} training tokens, "
                    f"but one row takes {length + 1:,}. Add text, or shorten the context."
                )

    def train_rows(self, seed: int, length: int, rows: np.ndarray) -> np.ndarray:
        """int32 (len(rows), length + 1). A pure function of the seed, the length and each row's number."""
        which, starts = self.train_places(seed, length, rows)
        batch = np.empty((len(which), length + 1), np.int32)
        for index in np.unique(which).tolist():
            windows = np.lib.stride_tricks.sliding_window_view(self.train[index].tokens, length + 1)
            batch[which == index] = windows[starts[which == index]]
        return batch

    def train_places(
        self, seed: int, length: int, rows: np.ndarray, shift: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """For each of those rows, its stream's index in `train`, and where in that stream it starts.

        With `shift`, each epoch cuts the stream at other places, and its last row goes round to the start.
        """
        self.check_fits(length)
        which, draws = order.mixed(np.asarray(rows, np.int64), tuple(s.weight for s in self.sources), seed)
        starts = np.empty_like(draws)
        for index in np.unique(which).tolist():
            size, own = len(self.train[index].tokens), draws[which == index]
            windows = (size - 1) // length
            moved = own // windows * round(_GOLDEN * size) if shift else 0
            starts[which == index] = (order.shuffled(own, windows, seed, index) * length + moved) % size
        return which, starts

    def validation_rows(self, length: int, max_tokens: int | None = None) -> np.ndarray:
        """int32 (n, length + 1), in a fixed order; each source's last row is padded with -1.

        With `max_tokens`, rows are taken at even intervals. The mixture's weights play no part, so runs
        that differ only in those are scored on the same text.
        """
        which, starts = self.validation_places(length, max_tokens)
        batch = np.full((len(which), length + 1), PADDING, np.int32)
        for row, index, start in zip(batch, which, starts, strict=True):
            window = self.validation[index].tokens[start : start + length + 1]
            row[: len(window)] = window
        return batch

    def validation_places(self, length: int, max_tokens: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        """For each of those rows, its stream's index in `validation`, and where in that stream it starts."""
        sizes = [len(range(0, len(stream.tokens) - 1, length)) for stream in self.validation]
        wanted = sum(sizes) if max_tokens is None else min(sum(sizes), max(1, max_tokens // length))
        counts = order.apportion(wanted, sizes)
        starts = [np.arange(n) * size // max(n, 1) * length for n, size in zip(counts, sizes, strict=True)]
        return np.repeat(np.arange(len(counts)), counts), np.concatenate(starts)

    @functools.cached_property
    def boundaries(self) -> Boundaries:
        return Boundaries(self.tokenizer)

    @functools.cached_property
    def byte_lengths(self) -> np.ndarray:
        """float64 bytes of text per id, for bits per byte. Over the validation set they sum to its true size.

        They equal the tokenizer's own, unless it adds spaces or normalises; then they are scaled.
        """
        lengths, chunk = self.tokenizer.byte_lengths, 2**22
        spelt = sum(
            int(lengths[stream.tokens[start : start + chunk]].sum())
            for stream in self.validation
            for start in range(0, len(stream.tokens), chunk)
        )
        return lengths * (sum(stream.text_bytes for stream in self.validation) / max(spelt, 1))

    def training_texts(self) -> Iterator[str]:
        """The training documents as the model sees them, decoded from the stored tokens."""
        return (self.tokenizer.decode(ids.tolist()) for stream in self.train for ids in stream.documents())


def check_source(settings: DataSettings) -> None:
    """Fails quickly if a source is misspelt or missing."""
    names = [name for name, _ in sources.parse_mixture(settings.source)]
    for name in filter(None, [*names, settings.validation_source, *settings.lexicons.values()]):
        sources.check(name, settings.data_dir)


def prepare_corpus(
    settings: DataSettings, store: epath.Path | None = None, tokenizer: Tokenizer | None = None
) -> Corpus:
    """Tokenizes the sources, unless `store` (by default the local cache) already holds the result.

    A `tokenizer` that is given stands in for data.tokenizer.
    """
    if not tokenizer and not settings.trains_tokenizer:
        tokenizer = _named_tokenizer(settings.tokenizer)
    mixture = sources.parse_mixture(settings.source)
    located = [sources.locate(name, settings.data_dir) for name, _ in mixture]
    validation = (
        sources.locate(settings.validation_source, settings.data_dir) if settings.validation_source else None
    )
    inputs = dataclasses.asdict(settings) | {
        "version": BUILD_VERSION,
        "source": [source.identity for source in located],
        "validation_source": validation and validation.identity,
        "data_dir": None,
        "tokenizer": tokenizer.fingerprint if tokenizer else settings.tokenizer,
        "vocab_size": None if tokenizer else settings.vocab_size,
    }
    for kind, path in settings.lexicons.items():
        inputs[UNIT_SETTINGS[kind].removeprefix("data.")] = sources.locate(path, None).identity
    inputs = {name: value for name, value in inputs.items() if value or name not in _KEYED_IF_SET}
    folder, manifest = cached(
        epath.Path(store or files.cache_dir()),
        files.fingerprint(inputs),
        lambda folder: build(folder, located, validation, settings, tokenizer),
    )
    for source, dropped in zip(located, manifest["dropped"], strict=True):
        if dropped:
            logger.info("Documents dropped from %s: %s.", source.name, describe_dropped(dropped))

    tokenizer = tokenizer or load_tokenizer(folder)
    sizes = [stream["tokens"] for stream in manifest["train"]]
    weights = [weight or size for (_, weight), size in zip(mixture, sizes, strict=True)]
    shares = [round(weight / sum(weights), 14) for weight in weights]  # so that 7:3 is the same as 0.7:0.3
    return Corpus(
        tokenizer,
        files.fingerprint([tokenizer.fingerprint, shares, manifest["train"], manifest["validation"]]),
        tuple(map(CorpusSource, [name for name, _ in mixture], shares, sizes)),
        train=tuple(read_stream(folder, stream, tokenizer) for stream in manifest["train"]),
        validation=tuple(read_stream(folder, stream, tokenizer) for stream in manifest["validation"]),
    )


def _named_tokenizer(name: str) -> Tokenizer:
    tokenizer = find_tokenizer(name)
    if tokenizer.end_id is None:
        raise UserError(
            f"The tokenizer {name!r} has no end-of-text token to separate documents with. "
            "Set data.tokenizer to sentencepiece, bytes or one that has."
        )
    if tokenizer.decode(tokenizer.encode([_ROUND_TRIP])[0]) != _ROUND_TRIP:
        logger.warning(
            "The tokenizer %s changes some text, such as spaces or letter case. "
            "Bits per byte will not be comparable with a lossless tokenizer's.",
            name,
        )
    return tokenizer
