import csv
import gzip
import json
import shutil
import weakref

import huggingface_hub.constants
import numpy as np
import pytest
import safetensors.numpy
import tokenizers

import lmscale
from lmscale import cli, files, results
from lmscale.data.tokenizer import HubTokenizer
from lmscale.evaluation.model import Model
from lmscale.files import locked
from lmscale.jobs.evaluate import job
from lmscale.jobs.running.score_table import print_scores
from lmscale.loading import Source
from lmscale.report import build
from lmscale.results import RunSummary, Score
from tests.tiny_models import hub_folder

WRITE_REPORT = build.write_report


@pytest.fixture(autouse=True)
def two_models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(build, "write_report", lambda *_: None)  # plots are slow; results.csv is still built
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    for seed, name in enumerate(("a", "b")):
        hub_folder(tmp_path / name, seed)


def evaluate(models, *flags, workdir="out", **settings):
    settings = {"tasks": "rule_copy", "shots": 1, "limit": 3} | settings
    flags += tuple(f"--config.eval.{name}={value}" for name, value in settings.items())
    return cli.execute([f"--config=evaluate.py:{models}", *flags, *[f"--workdir={workdir}"] * bool(workdir)])


def reported(workdir):
    with open(workdir / "results.csv") as file:
        return {(row["run"], int(row["items"])) for row in csv.DictReader(file)}


def records(folder):
    with gzip.open(folder / results.read_summary(folder).scores[0].records) as file:
        return [json.loads(line) for line in file]


def test_each_model_is_scored_printed_and_reported(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(build, "write_report", WRITE_REPORT)
    assert evaluate("a, b,./a/") == 0
    out = tmp_path / "out"
    assert capsys.readouterr().out.split()[:7] == [
        "task",
        "shots",
        "metric",
        "baseline",
        "a",
        "b",
        "rule_copy",
    ]
    assert reported(out) == {("a", 3), ("b", 3)}
    assert (out / "report.html").exists()
    assert results.read_experiment(out).runs == ("a", "b")
    for name in "ab":
        stored = safetensors.numpy.load_file(tmp_path / name / "model.safetensors")
        summary = results.read_summary(out / name)
        assert (summary.params, summary.precision) == (sum(x.size for x in stored.values()), "float32")
        record = records(out / name)[0]
        (scored,) = lmscale.load(name).score([(record["prompt"], record["answers"][0] + "\n")])
        assert record["choices"][0]["logprob"] == pytest.approx(scored.logprob, abs=1e-4)


def test_a_repeat_scores_nothing_but_new_weights_are_scored_afresh(tmp_path, monkeypatch):
    evaluate("a")
    first = records(tmp_path / "out" / "a")
    with monkeypatch.context() as patch:
        patch.delattr(Model, "score")
        assert evaluate("a") == 0
    shutil.copy("b/model.safetensors", "a")
    evaluate("a")
    assert records(tmp_path / "out" / "a") != first


def test_a_report_holds_only_scores_made_one_way_and_nothing_is_lost(tmp_path, monkeypatch):
    evaluate("a")
    evaluate("b")
    assert reported(tmp_path / "out") == {("a", 3), ("b", 3)}
    evaluate("b", limit=2)
    assert reported(tmp_path / "out") == {("b", 2)}
    monkeypatch.delattr(Model, "score")
    assert evaluate("a,b") == 0
    assert reported(tmp_path / "out") == {("a", 3), ("b", 3)}


def test_an_edited_task_file_counts_as_another_setting(tmp_path):
    for model, answer in zip("ab", "xy", strict=True):
        (tmp_path / "task.jsonl").write_text(json.dumps({"q": "?", "a": answer}))
        assert evaluate(model, tasks="task.jsonl", shots=0, template="{q} {a}") == 0
    assert reported(tmp_path / "out") == {("b", 1)}


def test_default_workdirs_keep_commands_apart(tmp_path):
    for models, limit in (("a", 3), ("a", 2), ("b", 3), ("a", 3)):
        evaluate(models, workdir=None, limit=limit)
    found = sorted(sorted(reported(folder)) for folder in tmp_path.glob("experiments/runs/evaluate/*"))
    assert found == [[("a", 2)], [("a", 3)], [("b", 3)]]


def test_models_of_one_name_never_share_a_folder(tmp_path):
    for seed, name in enumerate(("x/tiny", "y/tiny", "z/tiny", "w/plots")):
        hub_folder(tmp_path / name, seed)
    evaluate("x/tiny")
    evaluate("y/tiny,z/tiny,w/plots,x/tiny")
    assert results.read_experiment(tmp_path / "out").runs == ("y-tiny", "z-tiny", "w-plots", "tiny")


def test_a_model_is_freed_before_the_next_is_loaded(monkeypatch):
    load, loaded = Source.load, []

    def watched(source, **options):
        assert not any(model() for model in loaded)
        model = load(source, **options)
        loaded.append(weakref.ref(model))
        return model

    monkeypatch.setattr(Source, "load", watched)
    assert (evaluate("a,b"), len(loaded)) == (0, 2)


@pytest.mark.parametrize(
    ("models", "settings", "message"),
    [
        ("", {}, "Name the models"),
        ("a,./missing/model", {}, "There is no folder"),
        ("a", {"tasks": "rule_copy,lambda"}, "no task 'lambda'"),
        ("a", {"tasks": ""}, "Name the tasks"),
        ("a", {"every": 5}, "eval.every is for training"),
        ("a", {"contamination": True}, "data.source"),
        ("a,starts", {}, "--config.eval.start_token"),
        ("a,words", {"start_token": True}, "words cannot do rule_copy"),
        ("a,words", {"tasks": "arithmetic"}, "cannot write the stop string '\\n'"),
    ],
)
def test_mistakes_show_before_anything_is_scored(models, settings, message, tmp_path, capsys):
    hub_folder(tmp_path / "starts", start_token=True)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "a": 1}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    hub_folder(tmp_path / "words", tokenizer=HubTokenizer(words, None))
    assert evaluate(models, **settings) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_a_broken_model_fails_alone(tmp_path, capsys):
    path = tmp_path / "a" / "model.safetensors"
    broken = {name: x * np.nan for name, x in safetensors.numpy.load(path.read_bytes()).items()}
    safetensors.numpy.save_file(broken, path)
    assert evaluate("a,b") == 3
    assert "a failed: Cannot import" in capsys.readouterr().out
    assert reported(tmp_path / "out") == {("b", 3)}


def test_other_files_and_other_processes_are_respected(tmp_path, capsys):
    assert evaluate("a", workdir="a") == 2
    with locked(tmp_path / "out"):
        assert evaluate("a") == 2
    assert "Another process" in capsys.readouterr().err
    (tmp_path / "out" / "results.csv").write_text("mine")
    assert evaluate("a") == 2
    assert (tmp_path / "out" / "results.csv").read_text() == "mine"


def test_only_the_primary_host_writes(tmp_path, monkeypatch, capsys):
    decided = iter([None, ["a"], None, None])
    monkeypatch.setattr(job.hosts, "is_primary", lambda: False)
    monkeypatch.setattr(job.hosts, "from_primary", lambda _: next(decided))
    monkeypatch.delattr(files, "write_atomically")
    assert evaluate("a") == 0
    assert not (tmp_path / "out").exists()
    assert not capsys.readouterr().out


def test_the_contamination_check_reads_the_given_text(tmp_path):
    evaluate("a")
    leaked = records(tmp_path / "out" / "a")[0]["answers"][0]
    (tmp_path / "corpus.txt").write_text(f"The word {leaked} is here.")
    assert evaluate("a", "--config.data.source=corpus.txt", contamination=True) == 0
    scores = {score.metric: score.value for score in results.read_summary(tmp_path / "out" / "a").scores}
    assert scores["clean_fraction"] == pytest.approx(2 / 3)


def test_a_table_too_wide_for_the_terminal_is_split_or_turned(monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", "50")
    piqa = [Score("piqa", shots, "acc", 0.62894, 0.0113, 0.5, primary=True) for shots in (0, 1)]
    runs = [RunSummary(name, name, "finished", 1, 1, "float32", scores=tuple(piqa)) for name in "abc"]
    print_scores([*runs[:2], RunSummary("d", "d", "diverged", 1, 1, "float32", reason="NaN at step 3")])
    table = "\ntask  shots  metric  baseline                {}\n"
    table += "".join(f"piqa      {shots}  acc       0.5000  0.6289 ± 0.0113\n" for shots in (0, 1))
    assert capsys.readouterr().out == table.format("a") + table.format("b") + "d diverged: NaN at step 3\n"
    print_scores(runs)
    assert [line.split() for line in capsys.readouterr().out.splitlines()[1:]] == [
        *(["task", "piqa", "piqa"], ["shots", "0", "1"], ["metric", "acc", "acc"]),
        *([name, *["0.6289", "±", "0.0113"] * 2] for name in "abc"),
        ["baseline", "0.5000", "0.5000"],
    ]
