"""What BART and MASS share: a corpus's windows become pairs of a damaged text and what is to be restored."""

import abc
from collections.abc import Collection, Iterator
from dataclasses import asdict, replace
from functools import cached_property
from typing import ClassVar

import numpy as np
from jaxtyping import Float

from lmscale.data import order
from lmscale.data.corpus import PADDING
from lmscale.data.framing import Frame
from lmscale.errors import UserError
from lmscale.models.settings import ModelSettings
from lmscale.objectives.base import Batch
from lmscale.objectives.cross_entropy import IGNORED
from lmscale.objectives.denoising_settings import NoiseSettings
from lmscale.objectives.method import HeldOut, Method, unigram_loss
from lmscale.objectives.seq2seq import Pair, Seq2Seq, pair_rows
from lmscale.objectives.settings import ObjectiveSettings

Draws = Float[np.ndarray, "draws tokens"]  # uniform on [0, 1)

_TRAINING, _VALIDATION = range(2)  # streams of randomness


class Reconstruction(Method):
    draws_per_token: ClassVar[int]

    @abc.abstractmethod
    def pair(self, text: np.ndarray, draws: Draws) -> Pair:
        """Its source is no longer than the framed text."""

    def target_length(self, length: int) -> int:
        return length

    @cached_property
    def frame(self) -> Frame:
        return Frame.of(self.corpus.tokenizer)

    @cached_property
    def objective(self) -> Seq2Seq:
        documents = self.corpus.most_documents_in_a_row(self.length) if self.isolate_documents else 1
        # A window is not aligned with the rows that were counted, so it may span two of them.
        execution = replace(self.execution, most_segments=min(self.length, 2 * documents))
        return Seq2Seq(self.model, execution, self.corpus.tokenizer.vocab_size)

    def train_rows(self, numbers: np.ndarray, length: int, progress: float) -> Batch:
        windows = self.text_rows(numbers, self._text_length(length))
        return self._rows(windows, length, self.seed, _TRAINING, numbers)

    def held_out(self, most_tokens: int) -> HeldOut:
        windows = self.corpus.validation_rows(self._text_length(self.length), most_tokens)
        rows = self._rows(windows, self.length, 0, _VALIDATION, np.arange(len(windows)))
        targets = rows["targets"][rows["targets"] != IGNORED]
        return HeldOut(rows, {"val_loss": unigram_loss(targets)}, len(targets))

    def _text_length(self, length: int) -> int:
        if length < self.frame.overhead + 2:
            raise UserError(f"Rows of {length} tokens leave no room for text. Raise train.length.")
        return length - self.frame.overhead

    def _rows(self, windows: np.ndarray, length: int, seed: int, stream: int, numbers: np.ndarray) -> Batch:
        packs = []
        # A window's first token is the last of the one before it.
        for window, number in zip(windows[:, 1:], numbers, strict=True):
            draws = order.uniform(seed, stream, number[None], self.draws_per_token * len(window))
            packs.append(list(self._pairs(window[window != PADDING], draws.reshape(-1, len(window)), length)))
        return pair_rows(packs, length, self.target_length(length))

    def _pairs(self, text: np.ndarray, draws: Draws, length: int) -> Iterator[Pair]:
        """Each document brings its own frame, so the last of several may lose a few tokens."""
        ends = np.flatnonzero(text == self.frame.end).tolist() if self.isolate_documents else []
        room, target_room = length, self.target_length(length)
        for before, end in zip([-1, *ends], [*ends, len(text)], strict=True):
            span = slice(before + 1, min(end, before + 1 + room - self.frame.overhead))
            if span.start >= span.stop:
                continue
            pair = self.pair(text[span], draws[:, span])
            room -= span.stop - span.start + self.frame.overhead
            target_room -= len(pair.targets)
            if target_room >= 0:
                yield pair


def require_suitable(model: ModelSettings, settings: ObjectiveSettings, unused: Collection[str]) -> None:
    if not model.encoder_layers:
        raise UserError(f"objective.name={settings.name} needs an encoder-decoder: set model.encoder_layers.")
    for name, value in asdict(settings.noise).items():
        if name in unused and value != getattr(NoiseSettings, name):
            raise UserError(f"objective.noise.{name} does not apply to objective.name={settings.name}.")
