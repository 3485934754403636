"""BART (Lewis et al., 2020): restore a whole document from a damaged copy."""

import functools

import numpy as np

from lmscale.models.settings import ModelSettings
from lmscale.objectives.denoising_settings import NoiseSettings
from lmscale.objectives.reconstruction import Draws, Reconstruction, require_suitable
from lmscale.objectives.seq2seq import Pair
from lmscale.objectives.settings import ObjectiveSettings
from lmscale.scaling.accounting import Workload

DRAWS = 7


def damaged(
    text: np.ndarray, sentence_starts: np.ndarray, noise: NoiseSettings, mask_id: int, draws: Draws
) -> np.ndarray:
    """The noises in the order of their settings. The result is never longer than the text."""
    if noise.shuffle_sentences:
        text = text[np.argsort(draws[0, sentence_starts.cumsum() - 1], kind="stable")]
    if noise.rotate:
        text = np.roll(text, -int(draws[1, 0] * len(text)))
    if noise.infill:
        text = _infilled(text, noise, mask_id, draws[2:5])
    masked, deleted = draws[5:, : len(text)] < [[noise.mask], [noise.delete]]
    return np.where(masked, mask_id, text)[~deleted]


def _infilled(text: np.ndarray, noise: NoiseSettings, mask_id: int, draws: Draws) -> np.ndarray:
    # Rounded at random, so that short documents get their share too.
    lengths = _span_lengths(int(noise.infill * len(text) + draws[0, 0]), noise.span_mean, draws[1])
    if not len(lengths):
        return text
    # Spans go into different gaps between the tokens that stay, so they neither overlap nor touch.
    gaps = np.resize(np.argsort(draws[2, : len(text) - lengths.sum() + 1]), len(lengths))
    gaps, lengths = np.sort(gaps), lengths[np.argsort(gaps, kind="stable")]
    hidden = np.repeat(gaps, lengths) + np.arange(lengths.sum())
    return np.insert(np.delete(text, hidden), gaps, mask_id)


def _span_lengths(total: int, mean: float, draws: np.ndarray) -> np.ndarray:
    """Poisson lengths, the last cut to reach `total`. There are at most that many, so the text cannot grow."""
    ends = np.minimum(np.searchsorted(_poisson_cdf(mean), draws).cumsum(), total)
    lengths = np.diff(ends[: np.searchsorted(ends, total) + 1], prepend=0)
    return np.delete(lengths, np.flatnonzero(lengths == 0)[: max(0, len(lengths) - lengths.sum())])


@functools.cache
def _poisson_cdf(mean: float) -> np.ndarray:
    return np.cumprod([np.exp(-mean), *mean / np.arange(1, 256)]).cumsum()


class Denoising(Reconstruction):
    draws_per_token = DRAWS

    @staticmethod
    def workload(model: ModelSettings, settings: ObjectiveSettings) -> Workload:
        require_suitable(model, settings, unused=["fragment"])
        return Workload.of(model)

    def pair(self, text: np.ndarray, draws: Draws) -> Pair:
        noise = self.settings.noise
        mask_id = self.corpus.tokenizer.special("mask") if noise.infill or noise.mask else 0
        starts = self.corpus.boundaries.sentence_starts(text)
        starts[1:] |= text[:-1] == self.frame.end
        return Pair.of(self.frame, damaged(text, starts, noise, mask_id, draws), text)


METHOD = Denoising
