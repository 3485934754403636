import math

import pytest

from lmscale.errors import UserError
from lmscale.evaluation.methods import Choose, Continue
from lmscale.evaluation.task import Item, Prompt, multiple_choice
from tests.evaluation.fakes import FakeModel


def judge(method, item, logprobs):
    model = FakeModel(logprob=lambda context, rest: logprobs.get((context, rest), logprobs.get(rest)))
    return method.run(model, [Prompt("", item)])[0]


def test_each_normalisation_divides_by_its_own_unit():
    # "né" has two characters but three bytes; both choices are one token.
    measures = judge(Choose(), multiple_choice("Q", ["né", "no"], 0), {" né": -2.4, " no": -2.0})["measures"]
    assert measures == {"acc": 0, "acc_norm": 0, "acc_per_token": 0, "acc_per_byte": 1, "tied": 0}
    measures = judge(Choose(), multiple_choice("Q", ["a b", "abcdefg"], 0), {" a b": -3, " abcdefg": -2})[
        "measures"
    ]
    assert measures == {"acc": 0, "acc_norm": 0, "acc_per_token": 1, "acc_per_byte": 0, "tied": 0}


def test_unconditional_normalisation_discounts_a_choice_that_is_likely_anyway():
    method = Choose(("acc_unconditional", "acc"), unconditional="Answer:")
    logprobs = {
        ("Q", " rare"): -5,
        ("Q", " common"): -2,
        ("Answer:", " rare"): -9,
        ("Answer:", " common"): -2,
    }
    record = judge(method, multiple_choice("Q", ["common", "rare"], 1), logprobs)
    assert (record["prediction"], record["measures"]["acc_unconditional"], record["measures"]["acc"]) == (
        "rare",
        1,
        0,
    )
    assert record["choices"][1] == {"text": "rare", "logprob": -5, "tokens": 1, "unconditional_logprob": -9}


def test_partial_scoring_scores_only_the_shared_ending():
    item = multiple_choice("So ", ["Ann", "Bob"], 1, ending=" won.")
    assert Choose().pairs(Prompt("Demo\n\n", item)) == [
        ("Demo\n\nSo Ann", " won."),
        ("Demo\n\nSo Bob", " won."),
    ]
    assert item.solved == "So Bob won."


@pytest.mark.parametrize(("logprobs", "tied"), [((-1, -1, -2), 1), ((-1, -2, -2), 0)])
def test_a_tie_for_first_place_is_counted(logprobs, tied):
    record = judge(
        Choose(), multiple_choice("Q", "abc", 1), dict(zip([" a", " b", " c"], logprobs, strict=True))
    )
    assert (record["measures"]["tied"], record["prediction"]) == (tied, "a")


@pytest.mark.parametrize("wrong_piece", [None, 0, 1, 2])
def test_a_last_word_of_three_pieces_is_right_only_if_all_three_are(wrong_piece):
    written = ["x" if n == wrong_piece else piece for n, piece in enumerate([" un", "believ", "able"])]
    model = FakeModel(greedy=lambda context, rest: "".join(written).startswith(rest))
    (record,) = Continue().run(model, [Prompt("", Item("It was", ("unbelievable",)))])
    assert record["measures"] == {"acc": wrong_piece is None}


def test_a_diverged_model_gets_no_accuracy():
    with pytest.raises(UserError, match="NaN"):
        judge(Choose(), multiple_choice("Q", "ab", 0), {" a": math.nan, " b": math.nan})
