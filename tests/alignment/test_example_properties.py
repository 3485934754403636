"""Whatever the records, packed rows teach each answer and its end, and nothing of a prompt."""

import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from lmscale.alignment.examples import Framing
from lmscale.alignment.records import Record
from lmscale.data.tokenizer import ByteTokenizer
from lmscale.finetuning.packing import Packing, by_token

END = 256
TEXT = st.text("aé\n🦉", min_size=1, max_size=5)


def packed(examples, batch_size, *columns):
    rows = Packing(examples, batch_size).rows()
    assert (rows["targets"][rows["segments"] == 0] == -1).all()
    return zip(*(by_token(rows, rows[name]) for name in columns), strict=True)


@given(
    st.lists(
        st.lists(st.tuples(TEXT, TEXT.map("b".__add__)), min_size=1, max_size=3), min_size=1, max_size=8
    ),
    st.booleans(),
    st.integers(1, 5),
)
def test_demonstrations(talks, start_token, batch_size):
    turns = [list(itertools.chain(*talk)) for talk in talks]
    records = [Record.of(own[:-1], own[-1:]) for own in turns]
    examples = Framing(ByteTokenizer(), start_token, 999).demonstrations(records)
    for talk, own, (tokens, targets) in zip(
        talks, turns, packed(examples, batch_size, "tokens", "targets"), strict=True
    ):
        assert tokens.tolist() == [END] * start_token + list("".join(own).encode())
        assert targets[targets >= 0].tolist() == [n for _, answer in talk for n in (*answer.encode(), END)]
        is_text = (targets >= 0) & (targets != END)
        assert (targets[is_text] == np.roll(tokens, -1)[is_text]).all()


@given(
    st.lists(st.tuples(TEXT, st.lists(TEXT, min_size=2, max_size=4, unique=True)), min_size=1, max_size=6),
    st.booleans(),
    st.booleans(),
    st.integers(1, 5),
)
def test_preferences(rankings, start_token, shares_prompt, batch_size):
    records = [Record.of([prompt], answers, range(len(answers))) for prompt, answers in rankings]
    examples = Framing(ByteTokenizer(), start_token, 999, shares_prompt).preferences(records)
    columns = packed(examples, batch_size, "tokens", "targets", "positions", "part")
    for (prompt, answers), example, (tokens, targets, positions, parts) in zip(
        rankings, examples, columns, strict=True
    ):
        for part, answer in enumerate(answers, 1):
            seen = (parts == 0) | (parts == part)
            assert tokens[seen].tolist() == [END] * start_token + [*(prompt + answer).encode(), END]
            assert positions[seen].tolist() == list(range(seen.sum()))
            assert targets[seen & (targets >= 0)].tolist() == [*answer.encode(), END]
        weights, count = example.values["pairs"], len(answers)
        np.testing.assert_allclose(
            weights[:count, :count], np.tri(count, k=-1) * 2 / (count * (count - 1)), rtol=1e-6
        )
