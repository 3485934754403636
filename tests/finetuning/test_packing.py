import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from lmscale.finetuning.packing import Example, Packing, by_example, by_token, deal


def examples_of(sizes):
    """Every token tells its example."""
    return [
        Example(
            [{"tokens": np.full(size, index + 1), "targets": np.arange(size)} for size in own],
            {"half": index / 2},
        )
        for index, own in enumerate(sizes)
    ]


@given(
    st.lists(st.lists(st.integers(1, 40), min_size=1, max_size=3), min_size=1, max_size=50),
    st.integers(1, 12),
    st.sampled_from([1, 2, 8]),
)
def test_an_epoch_holds_each_example_once_and_whole(sizes, batch_size, shards):
    packing = Packing(examples_of(sizes), batch_size, shards=shards)
    rows = packing.rows()
    assert packing.rows_per_step % shards == 0
    assert packing.tokens_after(packing.steps) == sum(map(sum, sizes)) == np.count_nonzero(rows["segments"])
    assert packing.epochs_after(packing.steps) == 1
    assert by_example(rows, rows["half"]).tolist() == [index / 2 for index in range(len(sizes))]
    for index, (tokens, positions, segments) in enumerate(
        zip(*(by_token(rows, rows[name]) for name in ("tokens", "positions", "segments")), strict=True)
    ):
        assert tokens.tolist() == [index + 1] * sum(sizes[index])
        assert positions.tolist() == [place for size in sizes[index] for place in range(size)]
        assert np.unique(segments, return_counts=True)[1].tolist() == sizes[index]
    assert (rows["targets"][rows["segments"] == 0] == -1).all()
    assert rows["segments"].max() < packing.most_segments


def test_a_row_follows_from_its_number_and_a_step_does_not_depend_on_the_devices():
    examples = examples_of([[size] for size in np.random.default_rng(0).integers(5, 60, 100)])
    one, eight = (Packing(examples, 16, 20, seed=3, shards=shards) for shards in (1, 8))
    assert (one.members == eight.members).all()
    everything, some = eight.rows(), eight.rows(np.array([41, -1, 3]))
    assert (some["tokens"][[0, 2]] == everything["tokens"][[41, 3]]).all()
    assert not some["segments"][1].any() and (some["example"][1] == -1).all()


def test_batches_are_random_in_every_epoch_and_for_every_seed():
    sizes = np.random.default_rng(0).integers(5, 60, 640)
    dealt, other = (deal(sizes, 32, 20 * 50, seed).reshape(50, 20, 32) for seed in (0, 1))
    assert (
        len({frozenset(batch) for batch in np.concatenate([dealt, other]).reshape(-1, 32).tolist()}) == 2000
    )
    # Long and short examples come equally early.
    steps = np.argsort(dealt.reshape(50, -1), axis=1) // 32
    assert abs(np.corrcoef(sizes, steps.mean(0))[0, 1]) < 0.15


def test_little_is_spent_on_padding():
    sizes = np.clip(np.random.default_rng(0).normal(53, 14, 3668), 19, 103).astype(int)
    packing = Packing(examples_of(sizes[:, None]), 32, 345)
    assert packing.tokens_after(345) / (345 * packing.rows_per_step * packing.length) > 0.96
