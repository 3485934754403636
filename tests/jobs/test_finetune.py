import contextlib
import csv
import json
import random
from unittest import mock

import jax
import numpy as np
import pytest
from etils import epath

from lmscale import results
from lmscale.cli import execute
from lmscale.data.tokenizer import ByteTokenizer
from lmscale.errors import UserError
from lmscale.hub.exporting import export_model
from lmscale.loading import find_model
from lmscale.training import checkpoints
from tests import commands
from tests.finetuning.examples import write
from tests.tiny_models import random_weights

LABELS = ("entailment", "neutral", "contradiction")
ENCODER = {"from_scratch": True, "model.causal": False, "model.pooler": "tanh", "model.segment_types": 2}


def finetune(model, workdir, **settings):
    """A double underscore in a name stands for a dot. Only the first run pays for a report."""
    overrides = [f"--config.{name.replace('__', '.')}={value}" for name, value in settings.items()]
    with (
        contextlib.nullcontext()
        if workdir.name == "first"
        else mock.patch("lmscale.jobs.running.training.build_report")
    ):
        return execute([f"--config=finetune.py:{model}", f"--workdir={workdir}", *overrides])


def scores(folder):
    return {(s.task, s.metric): s for s in results.read_summary(epath.Path(folder)).scores}


def predictions(folder, name):
    return [json.loads(line) for line in (folder / "predictions" / f"{name}.jsonl").read_text().splitlines()]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A decoder, and MNLI's files for a task whose label is the hypothesis's letter. One set has wrong labels."""
    root, rng = tmp_path_factory.mktemp("finetune"), random.Random(0)
    export_model(random_weights(layers=1, context=48), ByteTokenizer(), epath.Path(root / "gpt"))
    for name, count in {"train": 96, "dev_matched": 24, "dev_mismatched": 24}.items():
        rows = [
            (
                "x" * rng.randint(1, 5),
                "abc"[n % 3] * 3,
                LABELS[(n + (name == "dev_mismatched" and n < 6)) % 3],
            )
            for n in range(count)
        ]
        write(
            root / "MNLI" / f"{name}.tsv",
            "\n".join(map("\t".join, [("sentence1", "sentence2", "gold_label"), *rows])),
        )
    return root


@pytest.fixture(scope="module")
def encoder(root):
    settings = {
        "optimizer.learning_rate": 0.003,
        "report.bootstrap": 100,
        "epochs": 8,
        "train.validate_every": 24,
        "train.batch_size": 16,
    }
    assert (
        finetune(root / "gpt", root / "first", task="mnli", files__data_dir=root, **ENCODER, **settings) == 0
    )
    return root / "first" / "gpt"


def test_it_learns_and_reports_both_dev_sets(encoder):
    found = scores(encoder)
    matched, mismatched = found["mnli", "acc"], found["mnli_mismatched", "acc"]
    assert (matched.value, mismatched.value) == (1, 0.75)
    assert (matched.baseline, matched.protocol, matched.primary) == (
        pytest.approx(1 / 3),
        "best_on_dev",
        True,
    )
    assert mismatched.stderr == pytest.approx((0.75 * 0.25 / 23) ** 0.5)
    with (encoder.parent / "results.csv").open() as file:
        assert {"mnli", "mnli_mismatched"} <= {row["task"] for row in csv.DictReader(file)}
    assert sum(row["prediction"] == row["answer"] for row in predictions(encoder, "dev_mismatched")) == 18
    premises = (encoder.parent.parent / "MNLI/train.tsv").read_text().count("x")
    assert commands.summary(encoder)["tokens"] == 8 * (premises + 96 * 6)


def test_the_weights_that_did_best_first_are_kept(encoder):
    accuracies, losses = commands.metrics(encoder, "acc"), commands.metrics(encoder, "val_loss")
    best = max(accuracies, key=accuracies.get)
    assert best < 48 and scores(encoder)["validation", "val_loss"].value == pytest.approx(losses[best])


def test_a_run_scores_and_predicts_alike_whatever_the_order_of_the_labels(root, encoder):
    new = write(root / "new.csv", "id,premise,hypothesis\nfirst,xx,ccc\nsecond,x,aaa\n")
    given = {"epochs": 0, "files.data_dir": root, "files.predict": new, "labels": ",".join(LABELS[::-1])}
    assert finetune(encoder, root / "second", **given) == 0
    used = root / "second" / "first-gpt"
    values = [{key: score.value for key, score in scores(folder).items()} for folder in (used, encoder)]
    assert values[0] == pytest.approx(values[1], rel=1e-4)
    said = predictions(used, "for_new.csv")
    assert [(row["id"], row["prediction"]) for row in said] == [
        ("first", "contradiction"),
        ("second", "entailment"),
    ]
    assert not (used / "checkpoints").exists()


def changed_since(base, folder):
    """The names of the body's parameters that a run changed or added. It must have saved no others."""
    with pytest.raises(UserError, match="embedding is absent"):
        checkpoints.load_run(epath.Path(folder))
    before, after = (
        dict(jax.tree.leaves_with_path(find_model(x).read_weights(None).params)) for x in (base, folder)
    )
    return {path[-1].key for path, x in after.items() if not np.array_equal(x, before.get(path))}


def test_a_mix_of_frozen_layers_learns_a_new_task_and_saves_only_itself(root, encoder, caplog):
    caplog.set_level("INFO", "lmscale")
    name = write(
        root / "own.jsonl", [{"text": "x", "text_pair": own * 3, "label": own == "a"} for own in "abc" * 8]
    )
    given = {"files.train": name, "files.dev": name, "optimizer.learning_rate": 0.02, "train.steps": 16}
    assert finetune(encoder, root / "third", trained="mix", train__validate_every=16, **given) == 0
    folder = root / "third" / "first-gpt"
    assert scores(folder)["classes", "acc"].value == 1 and not changed_since(encoder, folder)
    weights = find_model(folder).read_weights(None)
    assert weights.labels == ("False", "True") and np.ptp(weights.heads["mix"]["weights"]) > 0
    assert "starts at random: the classes head, the mix head." in caplog.text


def test_a_decoder_learns_to_write_and_to_stop_with_lora(root):
    name = write(root / "write.csv", "prompt,completion\n" + "a,bc\nd,e\n" * 4)
    given = {
        "files.train": name,
        "files.dev": name,
        "train.steps": 40,
        "train.validate_every": 40,
        "answer_tokens": 4,
    }
    rates = {"optimizer.learning_rate": 0.03, "model.dropout": 0, "model.attention_dropout": 0}
    assert finetune(root / "gpt", root / "fourth", task="text", trained="lora", **given, **rates) == 0
    assert [row["prediction"] for row in predictions(root / "fourth/gpt", "dev")] == ["bc", "e"] * 4
    assert scores(root / "fourth/gpt")["text", "exact_match"].value == 1
    assert changed_since(root / "gpt", root / "fourth/gpt") == {"lora_down", "lora_up"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model.layers": 2}, "layers/attention/key/bias is (1, 32) there and (2, 32) here"),
        ({"model.qk_norm": True}, "layers/attention/key_norm/scale is absent there"),
        ({"model.bias": False}, "there and absent here"),
        ({"trained": "head", "model.adapter_width": 4}, "is for trained=adapters, but this is head"),
        ({"model.lora_rank": 4}, "is for trained=lora, but this is all"),
        ({"epochs": 0}, "has no head"),
        ({"epochs": 2, "train.steps": 5}, "only one of epochs"),
        ({"stride": 4}, "stride does not apply"),
        ({"metric": "bleu"}, "it has acc, macro_f1, mcc"),
        ({"labels": "yes,no"}, "in some order"),
        ({"trained": "head", "lm_weight": 0.5}, "lm_weight is for"),
        ({"train.length": 49}, "cannot exceed model.context"),
        ({"train.short_length": 8}, "is for pre-training"),
        ({"task": "mnl"}, "Did you mean mnli?"),
        ({"task": "rte"}, "lacks glue/RTE/train.tsv"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(root, tmp_path, capsys, settings, message):
    assert finetune(root / "gpt", tmp_path, **{"task": "mnli", "files.data_dir": root} | settings) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
