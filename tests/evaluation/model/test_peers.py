"""Request by request against lm-evaluation-harness and transformers, on published weights."""

import pytest

import lmscale

SHOTS = "Q: What is the capital of France?\nA: Paris\nQ: Who wrote Hamlet?\nA: William Shakespeare\n"
PROMPTS = [
    SHOTS + "Q: Where is Oslo?\nA:",
    SHOTS + "Q: Which river is the longest?\nA:",
    "Once",
    "The café 🦉 is",
]


@pytest.fixture(scope="module", params=["EleutherAI/pythia-14m", "openai-community/gpt2"])
def both(request, hub_model):
    folder = hub_model(request.param)
    peer = pytest.importorskip("lm_eval.models.huggingface", reason="needs the peers extra")
    return lmscale.load(folder, batch_tokens=64), peer.HFLM(
        folder, dtype="float32", device="cpu", batch_size=2
    )


def ask(harness, kind, arguments):
    from lm_eval.api.instance import Instance

    return getattr(harness, kind)([Instance(kind, {}, one, 0) for one in arguments], disable_tqdm=True)


def test_scores_equal_the_harness(both):
    model, harness = both
    pairs = [(prompt, rest) for prompt in PROMPTS for rest in (" Norway", " the River Nile")]
    pairs += [
        ("", "Hello there"),
        ("A: ", "yes"),
        ("Line one\n\n", "Line two"),
        ("The United States of", " America"),
    ]
    scores, expected = model.score(pairs), ask(harness, "loglikelihood", pairs)
    assert [score.logprob for score in scores] == pytest.approx(
        [logprob for logprob, _ in expected], abs=5e-3
    )
    assert [score.is_greedy for score in scores] == [greedy for _, greedy in expected]
    assert scores[-1].is_greedy
    (document,) = ask(harness, "loglikelihood_rolling", [(SHOTS,)])
    assert model.score_documents([SHOTS])[0].logprob == pytest.approx(document, abs=5e-3)


def test_greedy_text_equals_the_harness(both):
    model, harness = both
    options = {"until": ["\nQ", ","], "max_gen_toks": 10}
    assert model.generate(PROMPTS, 10, options["until"]) == ask(
        harness, "generate_until", [(prompt, options) for prompt in PROMPTS]
    )


@pytest.mark.parametrize("both", ["EleutherAI/pythia-14m"], indirect=True)
@pytest.mark.parametrize("beams", [1, 4])
def test_text_equals_transformers(both, beams):
    model, harness = both
    # The two define the length penalty differently, so it is off.
    options = {"num_beams": beams, "length_penalty": 0.0} if beams > 1 else {}
    for prompt, ours in zip(PROMPTS, model.generate(PROMPTS, 10, beams=beams, length_penalty=0), strict=True):
        inputs = harness.tokenizer(prompt, return_tensors="pt")
        (ids,) = harness.model.generate(**inputs, max_new_tokens=10, do_sample=False, **options)
        assert ours == harness.tokenizer.decode(ids[inputs.input_ids.shape[1] :], skip_special_tokens=True)
