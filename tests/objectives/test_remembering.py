"""Transformer-XL's memory: the rows that feed it, what it holds, and that nothing depends on how a step is cut."""

import dataclasses
import functools
import shutil

import jax
import numpy as np
import optax
import pytest
from etils import epath

import lmscale
from lmscale.cli import execute
from lmscale.data.corpus import PADDING, Corpus, CorpusSource
from lmscale.data.store import Stream
from lmscale.data.tokenizer import ByteTokenizer
from lmscale.models.settings import Execution, ModelSettings
from lmscale.objectives.base import Variables
from lmscale.objectives.causal_lm import CausalLM
from lmscale.objectives.permutation_settings import PermutationSettings
from lmscale.objectives.permutations import Permutations
from lmscale.objectives.permuted_lm import PermutedOrder
from lmscale.objectives.segment_recurrence import SegmentRecurrence
from lmscale.objectives.settings import ObjectiveSettings
from lmscale.objectives.stretches import Stretches
from lmscale.parallel.mesh import MeshShape, build_mesh
from lmscale.training.batches import Feeder
from lmscale.training.step import Trainer
from tests import commands
from tests.trainers import fresh_state, noisy_params, step

MODEL = ModelSettings(
    layers=2, width=16, heads=2, context=32, vocab_size=257, positions="relative", memory=24
)


def corpus_of(*texts):
    streams = tuple(Stream(text, np.array([0, len(text)]), len(text)) for text in texts)
    sources = tuple(CorpusSource("", 1 / len(texts), len(text)) for text in texts)
    return Corpus(ByteTokenizer(), "", sources, streams, streams)


@functools.cache
def recurrence():
    """Its text has 4 rows for each of 3 lanes, and a few documents."""
    text = np.random.default_rng(0).integers(0, 256, 97)
    text[[5, 43, 56, 77]] = 256
    return SegmentRecurrence(
        MODEL, Execution(), ObjectiveSettings("recurrent"), corpus_of(text), 0, 8, 3, True
    )


@functools.cache
def losses_without_memory():
    """Of each stretch, as one long row."""
    plain = CausalLM(MODEL, Execution(), 257, isolate_at=256)
    batch = plain.make_batch(recurrence().corpus.validation_rows(32)) | {"bytes": np.ones(3)}
    return jax.jit(plain.held_out)(Variables(noisy_params(MODEL)), batch)["val_loss"].sums


def test_each_lane_reads_on_and_an_epoch_has_every_row():
    stretches = Stretches(corpus_of(np.arange(2561), 10_000 + np.arange(2561)), lanes=4, stride=10, window=11)
    rows, places = stretches.train(7, np.arange(256 * 32))
    continues = rows[4:, 0] == rows[:-4, -1]
    assert continues.mean() >= 31 / 32
    assert np.array_equal(continues, places["place"][4:] == places["next_place"][:-4])
    assert set(np.unique(rows[:, 0], return_counts=True)[1]) == {16}
    assert np.array_equal(stretches.train(7, np.array([99, PADDING]))[0], [rows[99], [PADDING] * 11])


def test_rows_with_a_memory_score_as_one_long_row_though_cut_into_passes_and_devices():
    method, shape, layout = recurrence(), MeshShape(2, 1, 2), (2, 2)
    trainer = Trainer(method.objective, optax.identity(), build_mesh(shape, jax.devices()[: shape.devices]))
    feeder = Feeder(lambda numbers: method.train_rows(numbers, 8, 0), trainer.batch_sharding)
    state, losses = fresh_state(trainer, noisy_params(MODEL)), []
    for turn in range(8):
        state, metrics = step(trainer, state, feeder(range(3 * turn, 3 * turn + 3), layout), rate=0)
        losses.append(24 * metrics["loss"])
    # The second epoch's stretches must not remember the first's.
    np.testing.assert_allclose(np.reshape(losses, (2, 4)).sum(1), losses_without_memory().sum(), rtol=2e-6)


def test_validation_uses_the_memory(monkeypatch):
    monkeypatch.setattr("lmscale.objectives.stretches.FEWEST_HELD_OUT", 3)
    method = recurrence()
    tallies = jax.jit(method.objective.held_out)(Variables(noisy_params(MODEL)), method.held_out(1000).rows)
    np.testing.assert_allclose(tallies["val_loss"].sums, losses_without_memory(), rtol=2e-6)


def test_xlnet_s_rows_are_pairs_with_a_sixth_of_targets_in_spans():
    permutations = Permutations(PermutationSettings(), ByteTokenizer(), 512, True, True, False)
    text = np.tile(np.arange(509) % 100, (200, 1))
    batch = permutations.batch(0, np.arange(200), text, text + 100)
    tokens, ranks, places = batch["tokens"], batch["ranks"], batch["places"]
    assert (batch["targets"] >= 0).sum(1).tolist() == [85] * 200 and batch["targets"].max() < 256
    assert np.array_equal(tokens[tokens < 256].reshape(200, -1) % 100, text)
    assert (tokens[:, -3] >= 100).mean() == pytest.approx(0.5, abs=0.1)
    assert tokens[batch["types"] == 0].clip(100).tolist().count(256) == 200
    assert ranks[:, :256].max() < ranks[:, 256:].min() and tokens[:, :257].max() < 100
    assert np.array_equal(
        np.sort(np.take_along_axis(ranks, places, 1) % 512), np.tile(np.arange(1, 86), (200, 1))
    )
    chosen = ranks % 512 > 0
    spans = (chosen[:, 1:] & ~chosen[:, :-1]).sum()
    assert chosen.sum() / spans == pytest.approx(5 / sum(1 / n for n in range(1, 6)), abs=0.1)
    alone = permutations.batch(0, np.array([17]), text[:1], text[:1] + 100)
    assert all(np.array_equal(alone[name][0], batch[name][17]) for name in batch)


def test_xlnet_s_next_row_starts_where_its_memory_ends():
    model = dataclasses.replace(MODEL, causal=False, segment_types=2)
    method = PermutedOrder(
        model, Execution(), ObjectiveSettings("permuted"), corpus_of(np.arange(250)), 0, 16, 1, False
    )
    trained, held_out = (
        method.train_rows(np.arange(3), 16, 0)["tokens"],
        method.held_out(64).rows["tokens"][0],
    )
    for rows in (trained, held_out):
        assert len(rows) > 1 and (np.diff(rows[:, :8].ravel()) == 1).all()


def test_the_first_of_a_document_s_tokens_is_never_a_target():
    permutations = Permutations(PermutationSettings(one_in=2), ByteTokenizer(), 16, False, False, True)
    text = np.tile([1, 256, 2, 256, 3, 4, 5, 6, 7, 8, *[PADDING] * 6], (50, 1))
    targets = permutations.batch(0, np.arange(50), text, text)["targets"]
    assert set(targets.ravel()) == {PADDING, *range(2, 9)} and set((targets >= 0).sum(1)) == {4}


def test_a_run_resumes_with_its_memory_and_loads(tmp_path):
    changes = {
        "model__memory": 16,
        "train__length": 16,
        "train__checkpoint_every": 7,
        "train__keep_checkpoints": 3,
    }
    words = commands.arguments(tmp_path, "transformer_xl.py:tiny", mesh__data=8, **changes)
    assert execute(words) == 0
    run = tmp_path / "tiny"
    losses, weights = commands.metrics(run), commands.weights(run)
    for later in ("14", "20"):
        shutil.rmtree(run / "checkpoints" / later)
    folder = epath.Path(run)
    summary = dataclasses.replace(lmscale.results.read_summary(folder), status="running")
    lmscale.results.write_summary(folder, summary)
    assert execute(words) == 0
    assert commands.metrics(run) == losses and np.array_equal(commands.weights(run), weights)
    assert lmscale.load(run).weights.model.memory == 16
