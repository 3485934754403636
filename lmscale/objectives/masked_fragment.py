"""MASS (Song et al., 2019): the encoder reads a text with one fragment masked, and the decoder writes the fragment."""

import functools
import math
from dataclasses import asdict, replace

import numpy as np

from lmscale.models.settings import ModelSettings
from lmscale.objectives.reconstruction import Draws, Reconstruction, require_suitable
from lmscale.objectives.seq2seq import Pair
from lmscale.objectives.settings import ObjectiveSettings
from lmscale.scaling.accounting import Workload, count_params, flops_per_token

AT_EACH_END = 0.2  # how often the fragment opens the text, and how often it closes it
MASKED, RANDOM = 0.8, 0.1  # of the fragment's tokens; the rest stay


class MaskedFragment(Reconstruction):
    draws_per_token = 4

    @staticmethod
    def workload(model: ModelSettings, settings: ObjectiveSettings) -> Workload:
        require_suitable(model, settings, unused=asdict(settings.noise).keys() - {"fragment"})
        return Workload(count_params(model), functools.partial(_flops, model, settings.noise.fragment))

    def target_length(self, length: int) -> int:
        return math.ceil(self.settings.noise.fragment * length)

    def pair(self, text: np.ndarray, draws: Draws) -> Pair:
        size = max(1, round(self.settings.noise.fragment * len(text)))
        last, side = len(text) - size, draws[0, 0]
        start = 0 if side < AT_EACH_END else last if side < 2 * AT_EACH_END else int(draws[1, 0] * (last + 1))
        fragment = slice(start, start + size)
        fate, random = draws[2, fragment], self._words[(draws[3, fragment] * len(self._words)).astype(int)]
        source = text.copy()
        source[fragment] = np.select(
            [fate < MASKED, fate < MASKED + RANDOM],
            [self.corpus.tokenizer.special("mask"), random],
            text[fragment],
        )
        # The decoder's inputs keep the positions that they would have if it wrote the whole text.
        first = start + len(self.frame.decoder_start) - 1
        return Pair(
            self.frame.source(source), self.frame.target(text)[first : first + size], text[fragment], first
        )

    @functools.cached_property
    def _words(self) -> np.ndarray:
        return np.flatnonzero(self.corpus.tokenizer.byte_lengths)


def _flops(model: ModelSettings, share: float, length: int) -> float:
    """For each token of the source. Only the fragment goes through the decoder."""
    written = math.ceil(share * length)
    decoder = flops_per_token(replace(model, encoder_layers=None), written)
    queries = 12 * model.layers * model.width * (model.width + length)
    keys_and_values = 12 * model.layers * model.width * model.num_kv_heads * model.head_dim
    encoder = flops_per_token(model.encoder, length, predicted=0)
    return encoder + keys_and_values + (decoder + queries) * written / length


METHOD = MaskedFragment
