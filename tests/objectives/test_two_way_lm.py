import dataclasses
from types import SimpleNamespace

import numpy as np

from lmscale.cli import execute
from lmscale.data.corpus import PADDING
from lmscale.data.forms import written_forms
from lmscale.data.whole_units import UNKNOWN, train_words
from lmscale.loading import find_model
from lmscale.models.settings import Execution, ModelSettings
from lmscale.objectives.settings import ObjectiveSettings
from lmscale.objectives.two_way_lm import TwoWay
from tests import commands

MODEL = ModelSettings(body="lstm", causal=False, tied=False, input="characters")


def test_each_word_predicts_its_neighbours_and_a_rare_one_is_unknown():
    tokenizer = train_words([" one two"], 600)
    (one, two), rare, end = *tokenizer.encode([" one two", " ox"]), tokenizer.end_id
    method = TwoWay(
        MODEL, Execution(), ObjectiveSettings("two_way"), SimpleNamespace(tokenizer=tokenizer), 0, 8, 2, True
    )
    rows = np.array([[one, *rare, two, end, one, *rare[:2]], [two, one, *[PADDING] * 7]])
    after, before = method.make_batch(rows)["targets"].reshape(2, 8, 2).transpose(2, 0, 1).tolist()
    assert after == [[UNKNOWN, -1, -1, two, end, one, UNKNOWN, -1], [one, *[-1] * 7]]
    assert before == [[-1, one, -1, -1, UNKNOWN, -1, end, one], [-1, two, *[-1] * 6]]
    by_pieces = dataclasses.replace(method, model=dataclasses.replace(MODEL, input="table"))
    assert by_pieces.make_batch(rows)["targets"][0, :-2:2].tolist() == rows[0, 1:-1].tolist()


def test_elmo_learns_from_its_words_spellings(tmp_path):
    changes = {"train__steps": 40, "model__filters": 64, "eval__tasks": None, "mesh__data": 8}
    assert execute(commands.arguments(tmp_path / "elmo", "elmo.py:tiny", **changes)) == 0
    losses = commands.metrics(tmp_path / "elmo" / "tiny")
    assert losses[40] < losses[1] - 2
    run = find_model(tmp_path / "elmo")
    assert np.array_equal(run.read_weights(None).params["forms"], written_forms(run.model, run.tokenizer))
