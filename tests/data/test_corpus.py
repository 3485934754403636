import json
from collections import Counter

import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from lmscale.data import order
from lmscale.errors import UserError


@pytest.fixture
def numbered(prepare, word_tokenizer, tmp_path):
    """One training document whose tokens count up from 2, so that a token names its place."""

    def corpus(tokens, vocab_size=2000, first=2):
        (tmp_path / "a.txt").write_text(" ".join(f"w{first + index}" for index in range(tokens)))
        (tmp_path / "v.txt").write_text("w5 w4 w3")
        tokenizer = word_tokenizer(vocab_size)
        return prepare(tmp_path / "a.txt", tokenizer=tokenizer, validation_source=str(tmp_path / "v.txt"))

    return corpus


def test_an_epoch_targets_every_token_once_but_for_the_reported_remainder(numbered):
    corpus = numbered(1000)
    assert corpus.remainder(128) == 1000 - 7 * 128
    for epoch in range(3):
        rows = corpus.train_rows(0, 128, 7 * epoch + np.arange(7))
        assert sorted(rows[:, 1:].ravel()) == list(range(2, 2 + 7 * 128))
    assert corpus.epochs(3003) == 3


def test_two_hosts_see_each_row_once_an_epoch(numbered):
    corpus = numbered(64 * 4)
    epochs = [[corpus.train_rows(3, 4, 64 * e + np.arange(host, 64, 2)) for host in (0, 1)] for e in (0, 1)]
    first, second = (np.concatenate(hosts)[:, 1].tolist() for hosts in epochs)
    assert sorted(first) == sorted(second) == list(range(2, 258, 4))
    assert first != second


def test_a_row_depends_only_on_the_seed_and_its_number(prepare, jsonl, texts):
    source = f"2:{jsonl('a.jsonl', texts(90))},1:{jsonl('b.jsonl', texts(40, 'b'))}"
    numbers = np.array([0, 1, 255, 256, 700, 2**31 + 5, 2**45, 1])
    rows = prepare(source).train_rows(7, 16, numbers)
    again = prepare(source)
    assert rows.dtype == np.int32
    assert rows.tolist() == [again.train_rows(7, 16, [number])[0].tolist() for number in numbers]
    assert rows.tolist() != again.train_rows(8, 16, numbers).tolist()


def test_ids_above_16_bits_survive_and_a_smaller_model_is_refused(numbered):
    corpus = numbered(4465, vocab_size=70_000, first=65_535)
    assert corpus.train_rows(0, 4465, [0])[0, 1:].tolist() == list(range(65_535, 70_000))
    with pytest.raises(UserError, match=r"70,000 .* 32,000"):
        corpus.check_fits(128, 32_000)


def test_a_source_shorter_than_a_row_is_refused(numbered):
    with pytest.raises(UserError, match="has 101 training tokens, but one row takes 129"):
        numbered(100).train_rows(0, 128, np.arange(2))


@pytest.mark.parametrize(("weights", "expected"), [(("3:", "1:"), 768), (("0.25:", ".75:"), 256)])
def test_weights_set_each_hosts_share_of_rows(prepare, jsonl, weights, expected):
    first, second = (jsonl(f"{c}.jsonl", [c * (50 + n) for n in range(40)]) for c in "ab")
    rows = prepare(f"{weights[0]}{first}, {weights[1]}{second}").train_rows(0, 8, np.arange(1024))
    from_first = (rows == ord("a")).any(axis=1)
    assert from_first.sum() == expected
    assert abs(from_first[::2].sum() - expected / 2) < 30


def test_without_weights_sources_count_by_size(prepare, jsonl, texts):
    corpus = prepare(f"{jsonl('a.jsonl', texts(300))},{jsonl('b.jsonl', texts(100, 'b'))}")
    assert corpus.sources[0].weight == pytest.approx(0.75, abs=0.04)
    assert corpus.epochs(corpus.train_tokens) == pytest.approx(1)


def test_validation_rows_target_every_token_once_whatever_the_weights(prepare, sides, jsonl, texts):
    first, second = jsonl("a.jsonl", texts(300)), jsonl("b.jsonl", texts(100, "b"))
    corpus, other = prepare(f"1:{first},9:{second}"), prepare(f"9:{first},1:{second}")
    rows = corpus.validation_rows(50)
    targets = rows[:, 1:][rows[:, 1:] >= 0]
    assert targets.tolist() == np.concatenate([stream.tokens[1:] for stream in corpus.validation]).tolist()
    assert corpus.byte_lengths[targets].sum() == len("".join(sides(corpus)[1]).encode())
    some = corpus.validation_rows(50, max_tokens=520)
    assert len({tuple(row) for row in some} & {tuple(row) for row in rows}) == len(some) == 10
    assert np.array_equal(some, other.validation_rows(50, max_tokens=520))
    assert corpus.fingerprint != other.fingerprint


def test_a_space_that_the_tokenizer_adds_is_not_counted_as_text(prepare, jsonl, tmp_path):
    pieces = ["</s>", "▁", "é", *(f"<0x{byte:02X}>" for byte in range(256))]
    model = tokenizers.models.BPE({piece: i for i, piece in enumerate(pieces)}, [], byte_fallback=True)
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    backend.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "config.json").write_text(json.dumps({"eos_token_id": 0}))
    held_out = str(jsonl("v.jsonl", ["é🦉"]))
    corpus = prepare(jsonl("a.jsonl", ["éé"]), tokenizer=str(tmp_path), validation_source=held_out)
    assert corpus.validation_tokens == 7
    assert corpus.byte_lengths[corpus.validation_rows(6)[0, 1:]].sum() == pytest.approx(6)


def test_a_lossy_tokenizer_is_reported(numbered, caplog):
    numbered(10)
    assert "changes some text" in caplog.text


def test_a_tokenizer_without_an_end_token_is_refused(prepare, word_tokenizer):
    with pytest.raises(UserError, match="no end-of-text token"):
        prepare("builtin", tokenizer=word_tokenizer(10, end=None))


@given(size=st.integers(1, 3000), epoch=st.integers(0, 2**40), seed=st.integers(-5, 2**64))
def test_every_epoch_is_a_permutation(size, epoch, seed):
    assert sorted(order.shuffled(epoch * size + np.arange(size), size, seed, 0)) == list(range(size))


def test_the_shuffle_is_even():
    rows = order.shuffled(np.arange(10 * 4000), 10, 0, 0).reshape(-1, 10)
    pairs = Counter(map(tuple, rows[:, :2]))
    assert len(pairs) == 90
    assert sum((count - 4000 / 90) ** 2 / (4000 / 90) for count in pairs.values()) < 136  # chi-square, 0.1%


def test_the_order_is_the_same_in_every_release():
    """A resumed run relies on it."""
    assert order.shuffled(np.arange(8), 1000, 0, 0).tolist() == [577, 768, 598, 983, 814, 278, 520, 82]
    assert order.mixed(np.arange(8), (0.5, 0.5), 0)[1].tolist() == [0, 0, 1, 1, 2, 3, 2, 3]


@given(st.lists(st.floats(1e-4, 1), min_size=1, max_size=6))
def test_a_mixture_draws_each_sources_rows_without_gap_or_repeat(weights):
    which, draws = order.mixed(np.arange(1024), tuple(weights), 0)
    for index, weight in enumerate(weights):
        assert draws[which == index].tolist() == list(range((which == index).sum()))
        assert abs((which == index).sum() - 1024 * weight / sum(weights)) < len(weights)
