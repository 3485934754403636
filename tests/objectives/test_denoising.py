import functools
import itertools

import numpy as np
import pytest
import scipy.stats

from lmscale.data.corpus import prepare_corpus
from lmscale.data.settings import DataSettings
from lmscale.errors import UserError
from lmscale.models.settings import Execution, ModelSettings
from lmscale.objectives.denoising import DRAWS, damaged
from lmscale.objectives.denoising_settings import NoiseSettings
from lmscale.objectives.method import method_of
from lmscale.objectives.settings import ObjectiveSettings
from lmscale.scaling.accounting import flops_per_token

MASK, LENGTH = -7, 64
MODEL = ModelSettings(layers=1, encoder_layers=2, width=16, heads=2, context=LENGTH, vocab_size=300)


def noised(size, times, **noise):
    """Of the text 0, 1, 2, ..., in sentences of five."""
    settings = NoiseSettings(**{"shuffle_sentences": False, "infill": 0} | noise)
    text, rng = np.arange(size), np.random.default_rng(0)
    return [damaged(text, text % 5 == 0, settings, MASK, rng.random((DRAWS, size))) for _ in range(times)]


def test_infilling_hides_its_share_in_spans_of_poisson_lengths_with_one_mask_each():
    lengths = []
    for source in noised(5000, 20, infill=0.3):
        framed = np.concatenate([[-1], source, [5000]])
        masks = np.flatnonzero(framed == MASK)
        spans = framed[masks + 1] - framed[masks - 1] - 1
        assert spans.min() >= 0
        assert spans.sum() == 1500 == 5000 - (source != MASK).sum()
        lengths += spans.tolist()
    shares = np.bincount(lengths)[:9] / len(lengths)
    np.testing.assert_allclose(shares, scipy.stats.poisson(3).pmf(range(9)), atol=0.012)


def test_masking_keeps_the_places_and_deletion_closes_them():
    (masked,), (deleted,) = noised(10_000, 1, mask=0.15), noised(10_000, 1, delete=0.15)
    assert ((masked == np.arange(10_000)) | (masked == MASK)).all()
    assert (np.diff(deleted) > 0).all()
    assert [(masked == MASK).mean(), 1 - len(deleted) / 10_000] == pytest.approx([0.15, 0.15], abs=0.01)


def test_sentences_move_whole_into_every_order_and_rotation_starts_at_every_token():
    sentences = np.arange(15).reshape(3, 5)
    orders = {tuple(np.concatenate(order)) for order in itertools.permutations(sentences)}
    assert set(map(tuple, noised(15, 100, shuffle_sentences=True))) == orders
    assert set(map(tuple, noised(7, 100, rotate=True))) == {tuple(np.roll(range(7), n)) for n in range(7)}


@pytest.mark.parametrize("infill", [0.05, 0.5, 1])
def test_no_text_grows_however_short(infill):
    for size in range(1, 9):
        sources = noised(size, 40, infill=infill, span_mean=1, rotate=True, shuffle_sentences=True, mask=0.1)
        assert max(map(len, sources)) <= size


@pytest.fixture(scope="module")
def method(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "lines.txt"
    path.write_text("".join(f"Line {n} is here. {'It goes on. ' * (n % 4)}Stop.\n" for n in range(400)))

    @functools.cache
    def corpus(tokenizer):
        return prepare_corpus(DataSettings(str(path), "line", tokenizer=tokenizer, vocab_size=300))

    def make(name, tokenizer="bpe", isolate=True, seed=0, **noise):
        settings = ObjectiveSettings(name, noise=NoiseSettings(**noise))
        return method_of(settings)(MODEL, Execution(), settings, corpus(tokenizer), seed, LENGTH, 8, isolate)

    return make


def pairs_of(rows):
    """Each pair's source, and its decoder's tokens, positions and targets."""
    for row, (segments, theirs) in enumerate(zip(rows["segments"], rows["source"]["segments"], strict=True)):
        for segment in range(1, segments.max() + 1):
            decoder = (rows[name][row, segments == segment] for name in ("tokens", "positions", "targets"))
            yield rows["source"]["tokens"][row, theirs == segment], *decoder


@pytest.mark.parametrize("tokenizer", ["bpe", "wordpiece"])
def test_bart_restores_each_document_from_its_own_source(method, tokenizer):
    bart = method("denoising", tokenizer, infill=0)
    start, end = bart.corpus.tokenizer.special("cls"), bart.corpus.tokenizer.end_id
    rows = bart.train_rows(np.arange(20), LENGTH, 0)
    pairs = list(pairs_of(rows))
    for source, inputs, _, targets in pairs:
        text = inputs[2:].tolist()
        assert (inputs[:2].tolist(), targets.tolist()) == ([end, start], [-1, *text, end])
        assert (source[0], sorted(source[1:-1]), source[-1]) == (start, sorted(text), end)
        assert end not in text
    assert sum((source[1:-1] != inputs[2:]).any() for source, inputs, *_ in pairs) > len(pairs) / 3
    assert 1 < rows["segments"].max() < bart.objective.execution.most_segments


def test_without_isolation_an_epoch_restores_every_token_once(method):
    bart = method("denoising", isolate=False)
    tokens = bart.corpus.train[0].tokens[1:]
    count = len(tokens) // (LENGTH - 2)
    restored = bart.train_rows(np.arange(count), LENGTH, 0)["targets"][:, 1:-1]
    assert sorted(restored.ravel()) == sorted(tokens[: restored.size])


@pytest.mark.parametrize("name", ["denoising", "fragment"])
def test_a_row_follows_from_its_number_and_validation_from_no_seed(method, name):
    together, alone = (method(name).train_rows(np.array(n), LENGTH, 0) for n in ([3, -1, 9], [9]))
    assert (together["source"]["tokens"][2] == alone["source"]["tokens"][0]).all()
    assert (together["targets"][1] == -1).all()
    first, second = (method(name, seed=seed).held_out(500).rows["source"]["tokens"] for seed in (0, 1))
    assert (first == second).all()


@pytest.mark.parametrize("tokenizer", ["bpe", "wordpiece"])
def test_mass_predicts_one_half_from_the_shifted_fragment_at_its_own_positions(method, tokenizer):
    mass = method("fragment", tokenizer)
    vocabulary, fates, places = mass.corpus.tokenizer, [], []
    for source, inputs, positions, targets in pairs_of(mass.train_rows(np.arange(400), LENGTH, 0)):
        size = len(source) - 2
        assert len(targets) == max(1, round(size / 2))
        assert (inputs[1:] == targets[:-1]).all()
        assert (np.diff(positions) == 1).all()
        assert inputs[0] == source[positions[0] - 1]
        shown = source[positions]
        masked = shown == vocabulary.special("mask")
        assert masked.sum() == (source == vocabulary.special("mask")).sum()
        assert vocabulary.byte_lengths[shown[~masked]].all()
        fates += np.select([masked, shown == targets], [0, 2], 1).tolist()
        places += [(positions[0] == 1, positions[-1] == size)] * (size > 12)
    assert np.bincount(fates) / len(fates) == pytest.approx([0.8, 0.1, 0.1], abs=0.015)
    assert np.mean(places, axis=0) == pytest.approx([0.26, 0.26], abs=0.06)


def test_mass_counts_only_the_fragment_in_the_decoder():
    def flops(share):
        settings = ObjectiveSettings("fragment", noise=NoiseSettings(fragment=share))
        return method_of(settings).workload(MODEL, settings).flops_per_token(LENGTH)

    assert flops(1) == pytest.approx(flops_per_token(MODEL, LENGTH))
    assert 0.5 < flops(0.5) / flops(1) < 0.8


def test_what_does_not_apply_is_refused(method):
    for name, noise in ("fragment", {"rotate": True}), ("denoising", {"fragment": 0.3}):
        with pytest.raises(UserError, match=f"noise.{next(iter(noise))}"):
            method(name, **noise).workload(MODEL, ObjectiveSettings(name, noise=NoiseSettings(**noise)))
    settings = ObjectiveSettings("denoising")
    with pytest.raises(UserError, match="encoder_layers"):
        method_of(settings).workload(ModelSettings(), settings)
    with pytest.raises(UserError, match="mask token"):
        method("denoising", "bytes").held_out(1)
