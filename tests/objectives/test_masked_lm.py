"""The encoders' losses against transformers and their invariants, and their configs against the papers."""

import dataclasses

import jax
import numpy as np
import pytest
from etils import epath
from flax import linen as nn

from lmscale import cli
from lmscale.data.corpus import DataSettings, prepare_corpus
from lmscale.jobs.configuring.config_file import load_config
from lmscale.jobs.configuring.request import Request
from lmscale.jobs.configuring.sweep import expand
from lmscale.jobs.running import training
from lmscale.loading import find_model
from lmscale.models.settings import Execution
from lmscale.objectives.base import Variables
from lmscale.objectives.method import method_of
from lmscale.objectives.replaced_tokens import generator_of, sample, with_samples
from lmscale.scaling.accounting import count_params
from tests.commands import arguments, summary

KEY = jax.random.key(0)


def settings_of(config, **overrides):
    overrides = {name.replace("__", "."): value for name, value in overrides.items()}
    request = Request(load_config(config).values, epath.Path(), {"data.source": "builtin", **overrides})
    return [point.settings for point in expand(request)]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Each document has a subject of its own, so that a masked token can be told from the others."""
    path = tmp_path_factory.mktemp("text") / "a.txt"
    path.write_text(
        "".join(
            f"{f'{letter} {letter} {letter} {letter}. ' * (9 + n)}\n"
            for letter in "abcdefgh"
            for n in range(12)
        )
    )
    return path


@pytest.fixture(scope="module")
def corpus(source):
    settings = DataSettings(str(source), "line", tokenizer="wordpiece", vocab_size=256, validation_share=0.2)
    return prepare_corpus(settings)


def method_for(corpus, config, **overrides):
    sizes = {"model__layers": 1, "model__width": 32, "model__context": 32, "model__vocab_size": 256}
    (settings,) = settings_of(config, **sizes | overrides)
    return method_of(settings.objective)(
        settings.model, Execution(), settings.objective, corpus, 0, 32, 4, False
    )


def random_params(objective):
    """Drawn on the host, which spares compiling the initialisation."""
    rng, shapes = np.random.default_rng(0), nn.unbox(jax.eval_shape(objective.init, KEY).params)
    return jax.tree.map(lambda x: jax.device_put(rng.normal(0, 0.3, x.shape).astype(np.float32)), shapes)


@pytest.mark.parametrize(
    ("config", "overrides", "params"),
    [
        ("bert_family.py:base,large", {}, [109_482_240, 335_141_888]),
        ("albert.py:base,large,xlarge,xxlarge", {}, [11_683_584, 17_683_968, 58_724_864, 222_595_584]),
        (
            "albert.py:base",
            {"sweep__model__shared": "attention,mlp,none"},
            [63_647_232, 37_686_528, 89_650_176],
        ),
        ("electra.py:small,base,large", {}, [13_483_008, 108_891_648, 334_092_288]),
        ("spanbert.py:base,large", {}, [107_719_680, 332_529_664]),
        ("ernie.py:base", {}, [99_837_696]),
    ],
)
def test_the_published_sizes(config, overrides, params):
    found = [
        method_of(s.objective).workload(s.model, s.objective).params.total
        for s in settings_of(config, **overrides)
    ]
    assert found == params


def test_electras_generators_have_the_released_sizes():
    runs = settings_of("electra.py:small,base,large")
    generators = [generator_of(s.model, s.objective.masking.generator_share) for s in runs]
    assert [(g.width, g.num_heads, g.mlp_dim) for g in generators] == [
        (64, 1, 256),
        (256, 4, 1024),
        (256, 4, 1024),
    ]
    assert count_params(generators[1]).total == 33_511_168


@pytest.mark.parametrize("recipe", ["paper", "modern"])
@pytest.mark.parametrize("config", ["albert.py:tiny", "spanbert.py:tiny", "electra.py:tiny"])
def test_the_counts_are_those_of_the_trained_tree(corpus, config, recipe):
    method = method_for(corpus, config, recipe=recipe)
    workload = method.workload(method.model, method.settings)
    leaves = jax.tree.leaves(jax.eval_shape(method.objective.init, KEY).params)
    assert sum(leaf.size for leaf in leaves) == workload.params.total + workload.other_params


def test_berts_loss_on_packed_rows_is_that_of_transformers_on_each_pair(corpus, tmp_path):
    transformers = pytest.importorskip(
        "transformers", reason="compares with transformers: install lmscale[peers]"
    )
    torch = pytest.importorskip("torch", reason="compares with transformers: install lmscale[peers]")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
    config = transformers.BertConfig(vocab_size=corpus.tokenizer.vocab_size, initializer_range=0.3, **sizes)
    theirs = transformers.BertForPreTraining(config).eval()
    torch.nn.init.normal_(theirs.cls.predictions.bias)
    theirs.save_pretrained(tmp_path)
    corpus.tokenizer.save(tmp_path)
    weights = find_model(tmp_path).read_weights(None)
    method = method_for(corpus, "bert_family.py:tiny")
    model = dataclasses.replace(weights.model, dropout=0, attention_dropout=0)
    objective, rows = (
        dataclasses.replace(method.objective, model=model),
        method.train_rows(np.arange(8), 32, 0),
    )

    @jax.jit
    def losses(variables):
        terms, tallies = objective.terms(variables, rows, KEY)[0], objective.held_out(variables, rows)
        return [
            terms["masked"].sum,
            terms["pair"].sum,
            tallies["val_loss"].sums.sum(),
            tallies["val_pair_loss"].sums.sum(),
        ]

    found = losses(Variables(weights.params | {"heads": weights.heads}))

    labels = np.full(rows["tokens"].shape, -1)
    np.put_along_axis(labels, rows["places"], rows["targets"], 1)
    expected = np.zeros(2)
    for row in range(8):
        for slot in range(rows["segments"][row].max()):
            tokens, types, wanted = (
                torch.tensor(x[row, rows["segments"][row] == slot + 1]).long()
                for x in (rows["tokens"], rows["types"], labels)
            )
            words, pair = theirs(tokens[None], token_type_ids=types[None]).to_tuple()
            expected += [
                torch.nn.functional.cross_entropy(logits, answers, ignore_index=-1, reduction="sum").item()
                for logits, answers in (
                    (words[0], wanted),
                    (pair, torch.tensor([int(rows["pair_labels"][row, slot])])),
                )
            ]
    assert rows["segments"].max() > 1
    assert np.array(found) == pytest.approx(np.tile(expected, 2), rel=1e-4)


def test_the_boundary_head_reads_only_the_states_around_a_span(corpus):
    method = method_for(corpus, "spanbert.py:tiny")
    objective, rows = method.objective, method.train_rows(np.arange(4), 32, 0)

    def loss(states):
        output = objective.outputs(random_params(objective), states, rows)["boundary"]
        return objective.term(output, rows).sum

    read = np.asarray(jax.jit(jax.grad(loss))(np.ones((4, 32, 32), np.float32))).any(-1)
    chosen = np.zeros((4, 32), bool)
    np.put_along_axis(chosen, rows["places"], rows["targets"] >= 0, 1)
    assert np.array_equal(read, ~chosen & (np.roll(chosen, 1, 1) | np.roll(chosen, -1, 1)))


def test_samples_follow_the_generators_chances_and_never_pad_the_vocabulary():
    logits = np.random.default_rng(0).normal(0, 2, 384).astype(np.float32)
    logits[300:] = 50
    draws = np.linspace(0, 1, 20_000, dtype=np.float32).reshape(-1, 4)
    found = jax.jit(sample, static_argnums=1)(
        (np.ones((*draws.shape, 1), np.float32), logits[:, None]), 300, draws
    )
    odds = np.exp(logits[:300])
    assert np.bincount(np.ravel(found)) / draws.size == pytest.approx(odds / odds.sum(), abs=2 / draws.size)


def test_a_sample_that_equals_the_original_is_original(corpus):
    rows = method_for(corpus, "electra.py:tiny").train_rows(np.array([0, 1, 2, -1]), 32, 0)
    tokens, replaced = jax.jit(with_samples)(rows, rows["targets"])
    assert not replaced.any()
    assert corpus.tokenizer.special("mask") in rows["tokens"]
    assert corpus.tokenizer.special("mask") not in np.asarray(tokens)
    wrong, replaced = jax.jit(with_samples)(rows, rows["targets"] + 1)
    assert np.array_equal(replaced, wrong != tokens)
    assert replaced.sum() == (rows["targets"] >= 0).sum()


def test_the_discriminators_gradient_reaches_the_shared_embeddings_but_not_the_generator(corpus):
    method = method_for(corpus, "electra.py:tiny")
    objective, rows = method.objective, method.train_rows(np.arange(4), 32, 0)

    def loss(params):
        return objective.terms(Variables(params), rows, KEY)[0]["replaced"].sum

    found = jax.jit(jax.grad(loss))(random_params(objective))
    assert found["embedding"].any()
    assert "embedding" not in found["aides"]["generator"]
    assert not any(np.any(leaf) for leaf in jax.tree.leaves(jax.device_get(found["aides"])))


def test_a_sharded_run_beats_its_baselines(source, tmp_path, monkeypatch):
    monkeypatch.setattr(training, "build_report", lambda workdir: None)
    changes = {"data__source": source, "data__documents": "line", "data__validation_share": 0.2}
    changes |= {
        "data__vocab_size": 256,
        "model__width": 32,
        "mesh__tensor": 2,
        "recipe": "modern",
    }
    changes |= {"train__steps": 60, "train__batch_size": 16, "train__validation_tokens": 1024}
    assert cli.execute(arguments(tmp_path, "electra.py:tiny", **changes)) == 0
    scores = {score["metric"]: score for score in summary(tmp_path / "tiny")["scores"]}
    for score in scores["val_generator_acc"], scores["val_replaced_auc"]:
        assert score["value"] > score["baseline"] + 3 * score["stderr"]
    assert 0.85 < scores["val_replaced_acc"]["baseline"] < 1  # at most 15% of the tokens are replaced
