"""The update rules against the papers' formulas, pair by pair."""

import collections
import math

import jax
import numpy as np
import pytest
from etils import epath

from lmscale.objectives.base import Variables
from lmscale.training.step import COMPILER_OPTIONS
from lmscale.word_vectors import cooccurrence, glove, ngrams
from lmscale.word_vectors.negative_sampling import NegativeSampling, sampling_tables
from lmscale.word_vectors.settings import VectorSettings
from lmscale.word_vectors.vocabulary import END, RARE

WORDS = [f"w{index}" + "é" * (index % 7) for index in range(60)]
NOISE = 7  # the one word that is ever drawn as noise, which makes a step's outcome certain
KEY = jax.random.key(0)


def sampler(name, **changes):
    settings = VectorSettings(name, **{"width": 8, "window": 1, "subsample": None, "buckets": 50} | changes)
    frozen = sampling_tables(np.where(np.arange(len(WORDS)) == NOISE, 1e30, 1), settings)
    if name == "fasttext":
        frozen |= ngrams.Spelling.of(WORDS, settings)._asdict()
    return NegativeSampling(settings, len(WORDS), len(frozen.get("tiles", ()))), frozen


def random_tables(settings):
    rng = np.random.default_rng(0)
    return {
        k: rng.normal(0, 0.3, shape).astype(np.float32) for k, shape in settings.shapes(len(WORDS)).items()
    }


def word2vec_changes(settings, params, row):
    """For a window of one, at a rate of one."""
    changes, losses = {name: np.zeros(table.shape) for name, table in params.items()}, []
    text = [word for word in row if word != RARE]
    for place, word in enumerate(text):
        near = [text[i] for i in (place - 1, place + 1) if 0 <= i < len(text) and text[i] != END]
        if word == END or not near:
            continue
        rows = [word]
        if settings.name == "fasttext":
            rows += [len(WORDS) + bucket for bucket in ngrams.buckets_of(WORDS[word], settings)]
        for inputs, true in [(near, word)] if settings.name == "cbow" else [(rows, other) for other in near]:
            hidden, loss = params["inputs"][inputs].mean(0), 0
            for target, label in [(true, 1), *[(NOISE, 0)] * settings.negatives]:
                chance = 1 / (1 + math.exp(-hidden @ params["outputs"][target]))
                np.add.at(changes["inputs"], inputs, (label - chance) * params["outputs"][target])
                changes["outputs"][target] += (label - chance) * hidden
                loss -= math.log(chance if label else 1 - chance)
            losses.append(loss)
    return changes, losses


@pytest.mark.parametrize("name", ["skipgram", "cbow", "fasttext"])
def test_a_step_is_the_sum_of_word2vecs_updates_and_touches_no_other_row(name):
    objective, frozen = sampler(name, at_once=128)
    params, rate = random_tables(objective.settings), 0.002
    rows = np.random.default_rng(1).choice([*range(40), END, END, RARE, RARE], (2, 50)).astype(np.int32)
    update = jax.jit(objective.update)
    after, metrics = update(Variables(params, frozen), {"words": rows[None]}, rate, KEY)
    (first, losses), (second, more) = (word2vec_changes(objective.settings, params, row) for row in rows)
    assert metrics["loss"] == pytest.approx(np.mean(losses + more), rel=1e-5)
    for table, values in params.items():
        np.testing.assert_allclose(
            after.params[table] - values, rate * (first[table] + second[table]), atol=3e-6
        )
        assert np.array_equal(after.params[table][40:60], values[40:60])

    untrained = Variables(params | {"outputs": 0 * params["outputs"]}, frozen)
    assert update(untrained, {"words": rows[None]}, rate, KEY)[1]["loss"] == pytest.approx(6 * math.log(2))

    # Three words over and over at a high rate, whose updates explode if they are simply summed.
    variables, repeated = Variables(params, frozen), {"words": np.resize(np.int32([1, 2, NOISE]), (1, 2, 50))}
    for _ in range(50):
        variables, metrics = update(variables, repeated, 0.2, KEY)
    assert metrics["loss"] < 20 and all(np.abs(table).max() < 20 for table in variables.params.values())


def test_windows_and_noise_are_drawn_as_in_word2vec():
    settings, counts = VectorSettings(window=5, subsample=0.01), np.array([9000, 900, 90, 10])
    objective, frozen = NegativeSampling(settings, 4), jax.device_put(sampling_tables(counts, settings))

    @jax.jit
    def draw(words):
        text = objective._text(frozen, words, 32, KEY)
        return text, objective._blocks(text, 0, *objective._draw(frozen, 1250, KEY))

    text, blocks = jax.device_get(draw(np.resize(np.arange(4, dtype=np.int32), (1, 40_000))))
    kept = np.bincount(text.words[text.passages >= 0]) / 10_000
    np.testing.assert_allclose(kept, [0.1165, 0.4444, 1, 1], atol=0.015)  # √(t/f) + t/f
    noise = blocks.targets[:, 42:].ravel()
    np.testing.assert_allclose(
        np.bincount(noise) / len(noise), counts**0.75 / (counts**0.75).sum(), atol=0.01
    )
    by_distance = [np.diagonal(blocks.true[:700], 5 + offset, 1, 2).mean() for offset in range(-5, 6)]
    np.testing.assert_allclose(by_distance, [0.2, 0.4, 0.6, 0.8, 1, 0, 1, 0.8, 0.6, 0.4, 0.2], atol=0.015)
    assert blocks.noise.sum() / blocks.true.sum() == pytest.approx(5, rel=1e-3)


def test_where_has_fourteen_ngrams():
    assert len(ngrams.ngrams("where", 3, 6)) == 14
    assert ngrams.ngrams("where", 3, 3) == ["<wh", "whe", "her", "ere", "re>"]


@pytest.mark.parametrize("shortest, longest", [(3, 6), (1, 2)])
def test_hashes_are_gensims(shortest, longest):
    peer = pytest.importorskip("gensim.models.fasttext", reason="needs the peers extra")
    settings = VectorSettings(shortest_ngram=shortest, longest_ngram=longest)
    for word in "where", "a", "naïve", "Привет", "日本語", "🦉s":
        theirs = peer.ft_ngram_hashes(word, shortest, longest, settings.buckets)
        assert sorted(ngrams.buckets_of(word, settings)) == sorted(theirs)


@pytest.mark.parametrize("chunk, parts", [(1000, 1), (2, 7)])
def test_cooccurrences_do_not_depend_on_the_memory_that_they_get(tmp_path, chunk, parts):
    ids = np.random.default_rng(0).choice([*range(12), 2**27, END, RARE], 500).astype(np.int32)
    expected, text = collections.Counter(), ids[ids != RARE].tolist()
    for place, word in enumerate(text):
        for distance, other in enumerate(reversed(text[max(place - 4, 0) : place]), 1):
            if END in (word, other):
                break
            expected[word, other] += 1 / distance
            expected[other, word] += 1 / distance
    path = epath.Path(tmp_path / "cells")
    count = cooccurrence.write_cells(path, np.split(ids, range(chunk, 500, chunk)), 4, parts)
    cells = np.fromfile(path, cooccurrence.CELL).tolist()
    assert count == len(cells) == len(expected)
    assert {(word, context): value for word, context, value in cells} == pytest.approx(expected)


def test_glove_descends_its_weighted_squares():
    settings = VectorSettings("glove", width=8)
    assert glove.weight(np.array([0, 10, 500]), settings) == pytest.approx([0, 0.178, 1], abs=1e-3)
    params, rate = random_tables(settings), 0.001
    cells = {"word": [1, 1, 2, 0], "context": [2, 3, 2, 0], "count": [10.0, 0.5, 300.0, 0.0]}

    def loss(params):
        words, contexts = params["inputs"][np.array([1, 1, 2])], params["outputs"][np.array([2, 3, 2])]
        predicted = (words[:, :8] * contexts[:, :8]).sum(1) + words[:, 8] + contexts[:, 8]
        return (np.array([0.1, 0.005, 1]) ** 0.75 * (predicted - np.log([10, 0.5, 300])) ** 2).sum()

    variables = Variables(params, carried=jax.tree.map(np.ones_like, params))
    batch = {name: np.array([[values]]) for name, values in cells.items()}
    after, metrics = jax.jit(glove.Glove(settings, len(WORDS)).update)(variables, batch, rate, KEY)
    value, gradients = jax.jit(jax.value_and_grad(loss))(params)
    assert metrics["loss"] == pytest.approx(float(value) / 3, rel=1e-5)
    for name, table in params.items():
        np.testing.assert_allclose(after.params[name] - table, -rate / 2 * gradients[name], atol=1e-6)
        assert np.array_equal(after.params[name][4:], table[4:])


@pytest.mark.parametrize("name", ["cbow", "fasttext", "glove"])
def test_a_step_copies_no_table(name):
    settings, words = VectorSettings(name), 1_000_000
    objective = NegativeSampling(settings, words, tiles=100 * (name == "fasttext"))
    ids = np.zeros((1, 8, 1000), np.int32)
    batch = {"words": ids}
    if name == "glove":
        objective, batch = glove.Glove(settings, words), {"word": ids, "context": ids, "count": ids + 1.0}
    step = jax.jit(objective.update, donate_argnums=0, compiler_options=COMPILER_OPTIONS["cpu"])
    memory = step.lower(jax.eval_shape(objective.init, KEY), batch, 0.1, KEY).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 0.1 * 4 * words * settings.width
