import collections
import dataclasses

import jax
import numpy as np
import pytest

from lmscale.data.tokenizer import ByteTokenizer
from lmscale.errors import UserError
from lmscale.evaluation import model as model_module
from lmscale.evaluation.model import Model
from lmscale.evaluation.network import Network


def beam_search(plain, prompt, max_tokens, stop, beams, alpha):
    """With lists, no cache and no early exit."""
    alive, finished = [(0.0, b"")], []
    for length in range(1, max_tokens + 1):
        candidates = [
            (total + logprob, text + (bytes([token]) if token < 256 else stop.encode()))
            for total, text in alive
            for token, logprob in enumerate(plain.logprobs(list(prompt.encode() + text))[-1].tolist())
        ]
        candidates.sort(reverse=True)
        for total, text in candidates[:beams]:
            if stop.encode() in text or length == max_tokens:
                finished.append((total / ((5 + length) / 6) ** alpha, text))
        alive = [candidate for candidate in candidates if stop.encode() not in candidate[1]][:beams]
    return max(finished)[1].decode().split(stop)[0]


def common_letters(outputs):
    return [
        letter
        for letter, _ in collections.Counter(
            "".join(map("".join, map(sorted, map(set, outputs))))
        ).most_common()
    ]


def test_cached_batches_equal_plain_decoding(each_plain, texts):
    prompts = ["ab", "abcdefghijklmnopqrst", "a", "", "q" * 300, *texts(15, each_plain.weights.model.context)]
    expected = [each_plain.greedy(prompt, 12) for prompt in prompts]
    assert len(set(expected)) > 5
    assert each_plain.model().generate(prompts, 12) == expected


def test_paused_batches_equal_plain_decoding(make_plain, texts, as_if_large):
    plain = make_plain("rotary-grouped-banded")
    prompts = texts(30, 16)
    stop = common_letters([plain.greedy(prompt, 4) for prompt in prompts])[:1]
    expected = [plain.greedy(prompt, 40, stop) for prompt in prompts]
    assert min(map(len, expected)) < 3 and max(map(len, expected)) > 16
    assert plain.model().generate(prompts, 40, stop) == expected


def test_a_long_prefix_is_computed_once_for_all_batches(make_plain, monkeypatch):
    plain, computed, run_row = make_plain("post-norm-long"), [], Network.run_row

    def counting(network, tokens, positions, wanted, path):
        computed.append((positions < path[0][0].shape[2]).sum())
        return run_row(network, tokens, positions, wanted, path)

    monkeypatch.setattr(Network, "run_row", counting)
    prompts = ["abc" * 60 + letter + "?" for letter in "abcdefghijklmnopqrst"]
    assert plain.model().generate(prompts, 3) == [plain.greedy(prompt, 3) for prompt in prompts]
    assert len(computed) > 2 and sum(computed) == 180 + 20


def test_a_stop_string_ends_its_own_row_and_is_ignored_in_the_prompt(plain, texts):
    prompts = texts(8, 20)
    whole = [plain.greedy(prompt, 12) for prompt in prompts]
    stop = next(text[n : n + 2] for text in whole for n in range(1, 10) if text.find(text[n : n + 2]) == n)
    prompts += [stop, "x" + stop[0]]
    outputs = plain.model().generate(prompts, 12, stop)
    assert outputs == [plain.greedy(prompt, 12).split(stop)[0] for prompt in prompts]
    assert len(set(map(len, outputs))) > 2


def test_the_end_of_text_token_ends_an_answer(make_plain):
    plain = make_plain("rotary-grouped-banded")
    whole, table = plain.greedy("abc", 12), plain.weights.params["unembedding"].copy()
    table[256] = 1.001 * table[ord(whole[5])]
    assert plain.with_params(unembedding=table).model().generate(["abc"], 12) == [whole.split(whole[5])[0]]


@pytest.mark.parametrize("options", [{}, {"temperature": 1.0}, {"beams": 3}], ids=str)
def test_padding_rows_are_never_emitted(make_plain, options):
    plain = make_plain("rotary-grouped-banded")
    table = plain.weights.params["unembedding"].copy()
    table[257:] *= 100
    assert plain.with_params(unembedding=table).model().generate(["abc"], 8, **options) == (
        plain.model().generate(["abc"], 8, **options)
    )


def test_rows_that_the_tokenizer_lacks_are_never_emitted(plain):
    table = plain.weights.params["embedding"].copy()
    table[257:] *= 100
    weights = dataclasses.replace(plain.with_params(embedding=table).weights, live_vocab=300)
    assert Model(weights, ByteTokenizer(), batch_tokens=128).generate(["abc"], 8) == [plain.greedy("abc", 8)]


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0, "top_k": 5},
        {"temperature": 1, "top_k": 1},
        {"temperature": 1, "top_p": 0},
        {"temperature": 1, "top_p": 1e-6},
        {"temperature": 1e-20},
    ],
    ids=str,
)
def test_the_limits_of_sampling_are_greedy(plain, options):
    assert plain.model().generate(["abc", "x"], 8, **options) == [
        plain.greedy("abc", 8),
        plain.greedy("x", 8),
    ]


def test_samples_follow_the_seed_and_not_the_batch(plain, texts, monkeypatch):
    prompts = [*dict.fromkeys(texts(12, 20)), "same", "same"]
    samples = plain.model().generate(prompts, 10, temperature=1.0, seed=3)
    assert samples[-1] != samples[-2]
    assert samples != plain.model().generate(prompts, 10, temperature=1.0, seed=4)
    assert samples[2:3] == plain.model().generate(prompts[2:3], 10, temperature=1.0, seed=3)
    monkeypatch.setattr(model_module, "PORTION_CHARACTERS", 1)
    assert samples == plain.model().generate(prompts, 10, temperature=1.0, seed=3)


@pytest.mark.parametrize("alpha", [0.0, 0.6, 2.0])
def test_beam_search_equals_a_plain_one(make_plain, texts, alpha):
    plain = make_plain("rotary-grouped-banded")
    prompts = ["a" + text for text in texts(5, 12)]
    stop = common_letters([plain.greedy(prompt, 8) for prompt in prompts])[1]
    outputs = plain.model().generate(prompts, 8, [stop], beams=3, length_penalty=alpha)
    assert outputs == [beam_search(plain, prompt, 8, stop, 3, alpha) for prompt in prompts]
    assert outputs != [plain.greedy(prompt, 8, [stop]) for prompt in prompts]


def test_a_paused_beam_search_resumes_exactly(plain, texts, as_if_large):
    prompts = ["a" + text for text in texts(5, 6)]
    outputs = plain.model().generate(prompts, 20, ["z"], beams=2, length_penalty=2.0)
    assert max(map(len, outputs)) > 16
    assert outputs == [beam_search(plain, prompt, 20, "z", 2, 2.0) for prompt in prompts]


def test_new_weights_and_other_requests_compile_nothing(make_plain, texts, caplog):
    def use(seed, count, stop):
        model = make_plain("learned", seed).model()
        model.generate(texts(count, 40, seed), 5 + seed, stop)
        return model.score([(text, "a") for text in texts(count, 40, seed)])[0]

    first = use(0, 3, [])
    make_plain("learned", 1)
    with jax.log_compiles():
        assert use(1, 50, ["\n", "Q:"]) != first
    assert not [record for record in caplog.records if "Compiling" in record.getMessage()]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompts": "Once"}, "list of texts"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": 64}, "context of 64"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": np.nan}, "temperature"),
        ({"top_k": 0}, "top_k"),
        ({"top_p": 1.5}, "top_p"),
        ({"beams": 0}, "beams"),
        ({"beams": 2, "temperature": 1}, "does not sample"),
        ({"stop": [""]}, "not empty"),
        ({"stop": ["x" * 2000]}, "at most 1024"),
    ],
)
def test_bad_options_are_refused(plain, options, message):
    with pytest.raises(UserError, match=message):
        plain.model().generate(**{"prompts": ["Once"], "max_tokens": 4} | options)
