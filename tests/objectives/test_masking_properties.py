"""What masking and BART's noises keep true of any row."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from lmscale.data.boundaries import Boundaries
from lmscale.data.store import CONTINUES, INSIDE
from lmscale.data.tokenizer import ByteTokenizer
from lmscale.objectives.denoising import DRAWS, damaged
from lmscale.objectives.denoising_settings import NoiseSettings
from lmscale.objectives.masked_rows import draws_for
from lmscale.objectives.masking import Masker
from lmscale.objectives.masking_settings import MaskingSettings

END, MASK, LENGTH = 256, 257, 32
BOUNDARIES = Boundaries(ByteTokenizer())
ROW = st.lists(st.sampled_from([*b"aaab .", END]), min_size=1, max_size=LENGTH)
SHARE = st.sampled_from([0, 0.15, 0.5, 1])


@given(
    st.lists(ROW, min_size=1, max_size=4),
    st.sampled_from([0.05, 0.15, 0.4, 1]),
    st.integers(0, 99),
)
def test_masking_changes_only_whole_units_of_text_within_its_share(rows, rate, seed):
    ids, numbers = np.array([row + [-1] * (LENGTH - len(row)) for row in rows]), np.arange(len(rows))
    text, word_starts = (ids >= 0) & (ids != END), BOUNDARIES.word_starts(ids)
    in_entity = text & (np.arange(LENGTH) < 8)
    continues = in_entity & np.pad(in_entity, ((0, 0), (1, 0)))[:, :-1]
    flags = in_entity * INSIDE["entity"] + continues * CONTINUES["entity"]
    for unit in ("token", "word", "ngram", "span", "entity"):
        masker = Masker(MaskingSettings((unit,), rate=rate), BOUNDARIES, MASK, 257)
        masked = masker(ids, unit, draws_for(seed, numbers), flags)
        row, slot = np.nonzero(masked.targets >= 0)
        places, chosen = masked.places[row, slot], np.zeros(ids.shape, bool)
        chosen[row, places] = True
        assert (masked.targets[row, slot] == ids[row, places]).all() and chosen.sum() == len(places)
        assert (masked.shown == ids)[~chosen].all() and END not in masked.shown[chosen] and text[chosen].all()
        assert (chosen.sum(1) <= np.ceil(rate * text.sum(1))).all()
        if unit == "token":
            assert (chosen.sum(1) >= np.floor(rate * text.sum(1))).all()
        else:
            joined = ~word_starts | (continues & (unit == "entity"))
            assert (chosen[:, 1:] == chosen[:, :-1])[joined[:, 1:]].all()
        for own, first, last in zip(
            row, masked.span_firsts[row, slot], masked.span_lasts[row, slot], strict=True
        ):
            assert np.pad(chosen[own], 1)[first : last + 3].tolist() == [0, *[1] * (last - first + 1), 0]
        alone = masker(ids[-1:], unit, draws_for(seed, numbers[-1:]), flags[-1:])
        assert all((whole[-1:] == part).all() for whole, part in zip(masked, alone, strict=True))


@given(st.integers(1, 40), st.booleans(), st.booleans(), SHARE, SHARE, SHARE, st.integers(0, 99))
def test_barts_noises_invent_and_repeat_no_token(size, shuffle, rotate, infill, mask, delete, seed):
    text, noise = np.arange(size), NoiseSettings(shuffle, rotate, infill, mask=mask, delete=delete)
    source = damaged(text, text % 5 == 0, noise, MASK, np.random.default_rng(seed).random((DRAWS, size)))
    kept = source[source != MASK].tolist()
    assert len(source) <= size and len(set(kept)) == len(kept) and set(kept) <= set(range(size))
    assert shuffle or rotate or kept == sorted(kept)
    assert mask or delete or abs(size - len(kept) - infill * size) < 1
