import dataclasses

import jax
import numpy as np
import pytest
from flax import linen as nn
from scipy.special import log_softmax

from lmscale.finetuning.objective import TaskObjective
from lmscale.finetuning.packing import Packing, by_example, by_token
from lmscale.models.settings import Execution
from tests.finetuning.examples import material, template

SENTENCES = ["Anna left", "The ferry left Oslo", "Berg", "It stood on the deck", "At noon"]
TASKS = {
    "classes": [{"text": text, "text_pair": text[::-1], "label": n % 3} for n, text in enumerate(SENTENCES)],
    "number": [{"text": text, "label": n} for n, text in enumerate(SENTENCES)],
    "tags": [{"tokens": text.split(), "tags": [word[0] for word in text.split()]} for text in SENTENCES],
    "span": [{"question": "?", "context": text, "answer": text.split()[-1]} for text in SENTENCES],
    "choice": [{"question": "?", "choices": text.split() * 2, "label": "B"} for text in SENTENCES],
    "text": [{"prompt": text, "completion": text.upper()} for text in SENTENCES],
}
held_out = jax.jit(TaskObjective.held_out, static_argnums=0)


def objective_of(found, **rest):
    objective = TaskObjective(
        found.template.model, Execution(), found.shape, found.template.summary, 257, **rest
    )
    rng, shapes = np.random.default_rng(0), nn.unbox(jax.eval_shape(objective.init, jax.random.key(0)))
    return objective, jax.tree.map(lambda x: rng.normal(0, 0.5, x.shape).astype(np.float32), shapes)


def packed_and_alone(examples):
    """Rows of one shape, so that one program computes them: all examples in the first, then a row for each."""
    packing = Packing(examples, len(examples), width=10**9, unit=512)
    assert packing.rows_per_step == 1
    together, alone = packing.rows(), []
    for member in packing.members[0]:
        packing.members = np.where(np.arange(len(examples)) == 0, member, -1)[None]
        alone.append(packing.rows())
    return together, jax.tree.map(lambda *rows: np.concatenate(rows), *alone)


def plain_loss(task, example, logits):
    label, text = example.values.get("label"), example.texts[0]
    if task == "tags":
        return -log_softmax(logits, -1)[np.arange(len(logits)), text["tag"]][text["word"] > 0].sum()
    if task == "span":
        return -log_softmax(logits, 0)[label, [0, 1]].mean()
    return (
        (logits[0] - label) ** 2
        if task == "number"
        else -log_softmax(logits[: len(example.texts) * 3])[label]
    )


@pytest.mark.parametrize(
    ("task", "body"),
    [
        *[("classes", "encoder_decoder"), ("number", "decoder"), ("tags", "encoder")],
        *[("span", "encoder"), ("choice", "encoder"), ("text", "encoder_decoder")],
    ],
)
def test_packing_changes_neither_logits_nor_the_loss(tmp_path, task, body):
    found = material(tmp_path / "a.jsonl", TASKS[task], task, template(body))
    (objective, variables), examples = objective_of(found), found.examples["train"]
    together, alone = packed_and_alone(examples)
    tally, logits = jax.device_get(
        held_out(objective, variables, jax.tree.map(lambda *rows: np.concatenate(rows), together, alone))
    )
    assert tally.counts[0] == tally.counts[1:].sum() > 0
    assert tally.sums[0] == pytest.approx(tally.sums[1:].sum(), rel=1e-4)
    if task != "text":
        unpack = by_token if found.shape.per_token else by_example
        each = unpack(alone, logits[1:])
        np.testing.assert_allclose(
            np.concatenate(unpack(together, logits[:1])), np.concatenate(each), atol=1e-3
        )
        wanted = sum(plain_loss(task, *pair) for pair in zip(examples, each, strict=True))
        assert tally.sums[0] == pytest.approx(wanted, rel=1e-4)


def test_with_both_orders_swapping_the_texts_changes_nothing(tmp_path):
    rows = [
        {"text": a, "text_pair": b, "label": a} for a, b in [("one", "two"), ("two", "one"), ("one", "six")]
    ]
    found = material(tmp_path / "a.jsonl", rows, "classes", template("decoder"), both_orders=True)
    batch = Packing(found.examples["train"], 4).rows()
    logits = by_example(batch, np.asarray(held_out(*objective_of(found), batch)[1]))
    np.testing.assert_allclose(logits[0], logits[1], atol=1e-4)
    assert np.abs(logits[0] - logits[2]).max() > 1e-2


def test_the_auxiliary_loss_predicts_each_texts_own_next_tokens(tmp_path):
    found = material(tmp_path / "a.jsonl", TASKS["number"], "number", template("decoder", predicts=True))
    objective, variables = objective_of(found, lm_weight=0.5)
    batch = Packing(found.examples["train"], 8).rows()

    @jax.jit
    def compute():
        terms, _ = objective.terms(variables, batch, jax.random.key(0))
        assert {name: term.weight for name, term in terms.items()} == {"task": 1, "next_token": 0.5}
        return terms["next_token"].sum, terms["next_token"].count, objective.states(variables.params, batch)

    total, count, states = jax.device_get(compute())
    logprobs = by_token(batch, log_softmax(states @ variables.params["embedding"][:257].T, -1))
    wanted = [
        own[n, token]
        for own, text in zip(logprobs, SENTENCES, strict=True)
        for n, token in enumerate(f"{text}=".encode())
    ]
    assert (total, count) == pytest.approx((-sum(wanted), len(wanted)), rel=1e-4)


def test_no_gradient_passes_through_a_frozen_body(tmp_path):
    found = material(tmp_path / "a.jsonl", TASKS["tags"], "tags")
    objective, variables = objective_of(found, trained="head", mixes=True)
    batch = Packing(found.examples["train"], 8).rows()

    def loss(params):
        return objective.terms(variables._replace(params=params), batch, jax.random.key(0))[0]["task"].sum

    flops = [jax.jit(f).lower(variables.params).cost_analysis()["flops"] for f in (loss, jax.grad(loss))]
    assert flops[1] < 1.3 * flops[0] and set(variables.params["heads"]) == {"tokens", "mix"}


def test_adapters_of_bert_base_train_under_four_percent(tmp_path):
    found = material(tmp_path / "a.jsonl", TASKS["classes"], "classes")
    sizes = {
        "layers": 12,
        "width": 768,
        "heads": 12,
        "context": 512,
        "vocab_size": 30522,
        "adapter_width": 64,
    }
    model = dataclasses.replace(found.template.model, post_norm=True, embedding_norm=True, **sizes)
    objective = TaskObjective(model, Execution(), found.shape, "first", 30522, "adapters")
    trained, frozen, _ = nn.unbox(jax.eval_shape(objective.init, jax.random.key(0)))
    count = sum(x.size for x in jax.tree.leaves(trained))
    # Houlsby's 2md + d + m twice a layer, 25 norms, the pooler and a head of three classes.
    assert count == 24 * 99_136 + 25 * 2 * 768 + 769 * 768 + 769 * 3
    assert count < 0.04 * sum(x.size for x in jax.tree.leaves(frozen))
