import dataclasses
import math

import jax
import numpy as np
import pytest
from etils import epath

from lmscale.alignment.advantages import estimate_advantages, token_rewards, whiten
from lmscale.alignment.examples import Framing
from lmscale.alignment.policy import Policy
from lmscale.alignment.ppo import Proximal
from lmscale.alignment.preferences import DirectPreference, RewardModel, compare, rewards_at
from lmscale.alignment.records import Record
from lmscale.alignment.supervised import Supervised
from lmscale.data.tokenizer import ByteTokenizer, HubTokenizer
from lmscale.finetuning.packing import Packing
from lmscale.hub.exporting import export_model
from lmscale.models.settings import Execution
from lmscale.objectives.base import Variables
from tests.tiny_models import random_weights

END = ByteTokenizer.end_id
BYTES = Framing(ByteTokenizer(), start_token=False, room=48)
OWN, REFERENCE = (random_weights(seed=seed, layers=1, context=48, vocab_size=257) for seed in (0, 1))
POLICY = Policy(OWN.model, Execution(), 257, "float32", OWN.model)
PAIRS = [("The sky is", " blue", " a lid of tin"), ("2+2=", "4", "22"), ("Q", " and A", " B")]
KEY = jax.random.key(0)


def one_row(examples, unit=32):
    """All the examples side by side, and then padding."""
    packing = Packing(examples, len(examples), unit=unit)
    assert packing.rows_per_step == 1
    return packing.rows()


def preferences(framing=BYTES):
    return one_row(
        framing.preferences([Record.of([prompt], answers, [1, 0]) for prompt, *answers in PAIRS]), 96
    )


def mean(term):
    return term.sum / term.count


def test_a_demonstration_trains_on_its_answer_and_one_end_token_though_padding_has_that_id():
    import tokenizers

    vocabulary = {word: token for token, word in enumerate(["<end>", "ask", "me", "yes", "sir"])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    framing = Framing(HubTokenizer(backend, end_id=0), start_token=True, room=48)
    records = [Record.of(["ask me"], [" yes sir"]), Record.of(["ask"], [" yes <end>"])]
    rows = one_row(framing.demonstrations(records))
    assert rows["tokens"][0].tolist() == [0, 1, 2, 3, 4, 0, 1, 3] + [0] * 24
    assert rows["targets"][0].tolist() == [-1, -1, 3, 4, 0, -1, 3, 0] + [-1] * 24

    counted = jax.jit(lambda: Supervised(POLICY).terms(Variables(OWN.params), rows, KEY)[0]["answers"].count)
    assert counted() == 5


@pytest.mark.parametrize("shares_prompt", [True, False])
def test_a_packed_answer_gets_the_reward_that_it_gets_alone_after_its_prompt(shares_prompt):
    head = {"kernel": np.linspace(-1, 1, 32, dtype=np.float32)[:, None], "bias": np.zeros(1, np.float32)}
    params, rows = (
        OWN.params | {"heads": {"classes": head}},
        preferences(dataclasses.replace(BYTES, shares_prompt=shares_prompt)),
    )
    packed = jax.jit(lambda: RewardModel(POLICY).rewards(POLICY, Variables(params), rows, None))()
    texts = [[*(PAIRS[n][0] + answer).encode(), END] for n in rows["example"][0] for answer in PAIRS[n][1:]]
    tokens = np.array([text + [END] * (32 - len(text)) for text in texts])
    last = np.array([len(text) - 1 for text in texts])
    alone = jax.jit(rewards_at, static_argnums=0)(POLICY, params, {"tokens": tokens}, last)
    np.testing.assert_allclose(packed.ravel(), alone, atol=1e-5)
    assert np.ptp(alone) > 0.1


def test_each_prompt_counts_once_however_many_answers_it_ranks():
    ranked = Record.of(["a"], ["w", "x", "y", "z"], [3, 2, 2, 1])
    pairs = np.stack([e.values["pairs"] for e in BYTES.preferences([ranked, Record.of(["b"], "xy", [0, 1])])])
    level = jax.jit(compare)(np.zeros((1, 2, 4)), pairs[None])
    np.testing.assert_allclose(level["loss"].sums, [[math.log(2)] * 2], rtol=1e-6)
    # Of the first prompt's five pairs, the one that has y below z is wrong.
    tallies = jax.jit(compare)(np.array([[[4.0, 3, 0, 1], [1, 0, 9, 9]]]), pairs[None])
    np.testing.assert_allclose(tallies["acc"].sums, [[0.8, 0]], rtol=1e-6)


def test_dpo_has_the_loss_and_gradient_of_trl(tmp_path):
    trl = pytest.importorskip("trl", reason="needs the peers extra")
    import datasets
    import transformers

    folders = [str(tmp_path / name) for name in ("own", "reference")]
    for weights, folder in zip((OWN, REFERENCE), folders, strict=True):
        export_model(weights, ByteTokenizer(), epath.Path(folder))
    own, reference = map(transformers.AutoModelForCausalLM.from_pretrained, folders)
    trainer = trl.DPOTrainer(
        own,
        reference,
        trl.DPOConfig(str(tmp_path), beta=0.3, use_cpu=True, bf16=False, gradient_checkpointing=False),
        train_dataset=datasets.Dataset.from_list(
            [dict(zip(("prompt", "chosen", "rejected"), pair, strict=True)) for pair in PAIRS]
        ),
        processing_class=transformers.AutoTokenizer.from_pretrained(folders[0], split_special_tokens=False),
    )
    theirs = trainer.compute_loss(own, trainer.data_collator(list(trainer.train_dataset)))
    theirs.backward()

    def loss(params):
        variables = Variables(params, REFERENCE.params)
        return mean(DirectPreference(POLICY, 0.3).terms(variables, preferences(), KEY)[0]["pairwise"])

    ours, gradients = jax.jit(jax.value_and_grad(loss))(OWN.params)
    assert abs(ours - math.log(2)) > 0.1
    assert ours == pytest.approx(theirs.item(), abs=1e-5)
    np.testing.assert_allclose(gradients["embedding"][:257], own.transformer.wte.weight.grad, atol=1e-5)


def test_ppo_learns_nothing_from_a_ratio_that_is_past_its_clip_or_from_padding():
    objective = Proximal(dataclasses.replace(POLICY, frozen=OWN.model), 2, 8, 3, 0.7, 0.2, 0.0, 0.0)
    head = {"kernel": np.zeros((32, 1), np.float32), "bias": np.zeros(1, np.float32)}
    variables = jax.device_put(Variables(OWN.params | {"aides": {"tokens": head}}, OWN.params))
    rows = objective.rows([[1, 2], [3]], [[4, END], [5, 6, 7]])
    now = jax.jit(objective.assess)(variables, rows)["logprobs"]

    @jax.jit
    def loss_and_slope(ratio, advantage):
        def loss(logprobs):
            advantages = advantage * np.ones((2, 3))
            carried = rows | {"logprobs": logprobs, "advantages": advantages, "returns": advantages}
            carried |= {"reward": np.zeros(2), "kl": np.zeros(2)}
            batch = {"episode": np.array([0, -1])}
            return mean(
                objective.terms(variables._replace(carried=jax.device_put(carried)), batch, KEY)[0]["policy"]
            )

        return jax.value_and_grad(loss)(now - jax.numpy.log(ratio))

    for ratio, advantage, expected in (1.1, 1.0, -1.1), (1.5, 1.0, -1.2), (1.5, -1.0, 1.5), (0.5, -1.0, 0.8):
        loss, slope = loss_and_slope(ratio, advantage)
        assert loss == pytest.approx(expected, abs=1e-5)
        moves = abs(expected) == ratio
        assert (np.asarray(slope) != 0).tolist() == [[moves, moves, False], [False] * 3]


def test_the_score_reaches_the_last_real_token_whichever_side_is_padded():
    real = np.array([[1, 1, 0, 0], [0, 0, 1, 1], [0, 1, 0, 0]], bool)
    rewards = token_rewards(np.array([5.0, 6, 7]), np.ones((3, 4)), real)
    assert rewards.tolist() == [[-1, 4, 0, 0], [0, 0, -1, 5], [0, 6, 0, 0]]


def test_advantages_ignore_padding():
    real, rewards = np.array([[1, 1, 0, 0], [0, 0, 1, 1]], bool), np.array([[1.0, 2, 9, 9], [9, 9, 1, 2]])
    for values in np.zeros((2, 4)), 9.0 * ~real:
        assert estimate_advantages(rewards, values, real, 1, 1).tolist() == [[3, 2, 0, 0], [0, 0, 3, 2]]


def test_advantages_are_the_discounted_sums_of_td_errors():
    rewards, values = np.random.default_rng(0).normal(size=(2, 1, 5))
    errors = rewards[0] + 0.9 * np.append(values[0, 1:], 0) - values[0]
    expected = [sum((0.9 * 0.8) ** k * error for k, error in enumerate(errors[t:])) for t in range(5)]
    np.testing.assert_allclose(
        estimate_advantages(rewards, values, np.ones((1, 5), bool), 0.9, 0.8)[0], expected
    )


def test_whitening_ignores_padding_and_stays_finite_for_one_token():
    values = np.array([[1.0, 3, 100]])
    np.testing.assert_allclose(whiten(values, np.array([[True, True, False]])), [[-1, 1, 0]])
    assert whiten(values, np.array([[True, False, False]])).tolist() == [[0, 0, 0]]
