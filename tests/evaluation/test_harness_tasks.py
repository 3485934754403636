"""Both evaluators get the same rows and the same model, and must send the same requests and score alike."""

import itertools
import pathlib
import sys
import types

import pytest

from lmscale.evaluation.methods import Generate, Perplexity
from lmscale.evaluation.tasks import TASKS
from tests.evaluation.fakes import FakeModel, by_metric, noise, suite_of

lm_eval = pytest.importorskip(
    "lm_eval", reason="compares with lm-evaluation-harness: install the peers extra"
)

import datasets  # noqa: E402
import transformers.data  # noqa: E402
from lm_eval.api.model import LM  # noqa: E402
from lm_eval.api.task import ConfigurableTask  # noqa: E402
from lm_eval.evaluator import evaluate  # noqa: E402
from lm_eval.tasks._yaml_loader import load_yaml  # noqa: E402
from lm_eval.tasks.qasper import metrics as squad_script  # noqa: E402

ITEMS = 30
DEFINITIONS = {
    "lambada": "lambada/lambada_openai",
    "storycloze": "storycloze/storycloze_2016",
    "winogrande": "winogrande/default",
    "winograd": "wsc273/default",
    "commonsenseqa": "commonsense_qa/default",
    "squad": "squadv2/squadv2",
    "tldr": "cnn_dailymail/cnn_dailymail",
    "wmt14_fr_en": "translation/wmt14_fr-en",
    "wmt14_en_fr": "translation/wmt14_en-fr",
    **{name: f"{name}/default" for name in ("triviaqa", "coqa", "drop")},
    **{
        n: f"super_glue/{n}/default"
        for n in ("boolq", "cb", "copa", "multirc", "record", "rte", "wic", "wsc")
    },
}
SHARED = [name for name, task in TASKS.items() if task.harness]
NO_FEW_SHOT = {"wikitext", "webqs", "squad"}  # the harness raises an error on the last two


@pytest.fixture(autouse=True)
def squad_metrics(monkeypatch):
    """CoQA and ReCoRD import SQuAD's script, which transformers has dropped. The harness has a copy."""
    script = types.SimpleNamespace(
        compute_exact=lambda a, b: int(squad_script.normalize_answer(a) == squad_script.normalize_answer(b)),
        compute_f1=lambda a, b: squad_script.f1_abstractive([b], [a]),
    )
    metrics = types.SimpleNamespace(squad_metrics=script)
    monkeypatch.setattr(transformers.data, "metrics", metrics, raising=False)
    monkeypatch.setitem(sys.modules, "transformers.data.metrics", metrics)
    monkeypatch.setitem(sys.modules, "transformers.data.metrics.squad_metrics", script)


def definition(name):
    root = pathlib.Path(lm_eval.__file__).parent / "tasks"
    path = root / f"{DEFINITIONS[name]}.yaml" if name in DEFINITIONS else next(root.glob(f"*/{name}.yaml"))
    return load_yaml(path)


def data_of(name):
    return TASKS[name].harness.data or TASKS[name].data


def harness_task(name, data_dir, shots, monkeypatch):
    config, data = definition(name), data_of(name)
    test = [row for _, row in itertools.islice(data.test(data_dir)[0], None if shots else ITEMS)]
    train = [row for _, row in (shots and data.train(data_dir)[0]) or ()] or test
    scored = config.get("test_split") or config.get("validation_split", "validation")
    others = (config.get(f"{kind}_split") for kind in ("training", "validation", "fewshot"))
    splits = dict.fromkeys(["train", *filter(None, others)], datasets.Dataset.from_list(train))
    splits[scored] = datasets.Dataset.from_list(test if train is test else test[:ITEMS])
    monkeypatch.setattr(ConfigurableTask, "download", lambda self, *_: setattr(self, "dataset", splits))
    task = config["class"]() if "class" in config else ConfigurableTask(config=config)
    task.set_config("num_fewshot", shots)
    task.set_fewshot_seed(1234)
    return task


class Peer(LM):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def loglikelihood(self, requests):
        return [(s.logprob, s.is_greedy) for s in self.model.score([r.args for r in requests])]

    def loglikelihood_rolling(self, requests):
        return [s.logprob for s in self.model.score_documents([r.args[0] for r in requests])]

    def generate_until(self, requests):
        return [self.model.generate([r.args[0]], stop=r.args[1]["until"])[0] for r in requests]


def half_right_model(trial):
    """Writes right answers, near misses and wrong ones, so that no metric is trivially 0 or 1."""
    outputs = {}
    for number, fitted in enumerate(itertools.chain.from_iterable(trial.chunks(None))):
        prompt, answers = fitted.prompt, fitted.prompt.item.answers or ("",)
        right = answers[int(noise(number) * len(answers))].split(" | ")[0].strip()
        styles = [
            right,
            f"The {right.upper()}!",
            f"{right}, or 12 more. No\nQ:",
            right[: len(right) // 2],
            "a",
        ]
        outputs[prompt.prefix + prompt.item.question] = " " + styles[number % len(styles)]
    return FakeModel(write=outputs.__getitem__)


@pytest.mark.parametrize("name", SHARED)
def test_names_and_splits_are_the_harness_s(name):
    config, hub = definition(name), data_of(name).hub
    assert config["task"] == (TASKS[name].harness_name or name)
    if name == "storycloze":
        assert hub is None
    elif name == "squad":
        assert hub.repo == config["class"].DATASET_PATH
    elif config["dataset_path"] == "json":
        assert config["dataset_kwargs"]["data_files"]["validation"] == f"hf://datasets/{hub.repo}/{hub.test}"
    else:
        assert (hub.repo, hub.config) == (config["dataset_path"], config.get("dataset_name") or "*")
        assert hub.test == (config.get("test_split") or config["validation_split"])
        assert name == "wikitext" or hub.train == config.get("fewshot_split", config.get("training_split"))


@pytest.mark.parametrize(
    ("name", "shots"), [(n, k) for n in SHARED for k in (0, 2) if not k or n not in NO_FEW_SHOT]
)
def test_requests_equal_the_harness_s(name, shots, data_dir_of, monkeypatch):
    suite = suite_of(name, shots=(shots,), protocol="harness", limit=ITEMS, data_dir=data_dir_of(name))
    trial, task = suite.trial(name, shots), harness_task(name, data_dir_of(name), shots, monkeypatch)
    task.build_all_requests(limit=ITEMS)
    method, compared = trial.form.method, 0
    theirs = [list(group) for _, group in itertools.groupby(task.instances, lambda request: request.doc_id)]
    for fitted, requests in zip(itertools.chain.from_iterable(trial.chunks(None)), theirs, strict=True):
        ours, first = method.pairs(fitted.prompt), requests[0].args
        if shots and fitted.prompt.item.solved in first[0]:  # the harness shows an item its own answer
            assert fitted.prompt.item.solved not in fitted.prompt.prefix
            continue
        compared += 1
        if isinstance(method, Perplexity):
            assert ours == [("", first[0])]
        elif isinstance(method, Generate):
            assert ours == [(first[0], "")]
            assert (list(method.stop), method.beams) == (first[1]["until"], 1)
            assert method.max_tokens == first[1].get("max_gen_toks", 256)
        else:
            assert ours == [request.args for request in requests]
    assert compared > len(theirs) / 2


@pytest.mark.parametrize("name", [name for name in SHARED if name != "squad"])  # its metric is a download
def test_scores_and_errors_equal_the_harness_s(name, data_dir_of, monkeypatch):
    suite = suite_of(name, protocol="harness", limit=ITEMS, data_dir=data_dir_of(name))
    model, task = (
        half_right_model(suite.trial(name, 0)),
        harness_task(name, data_dir_of(name), 0, monkeypatch),
    )
    ours = by_metric(suite.evaluate(model, None))
    # The harness resamples these in a pool of processes, which is slow.
    resampled = {"perplexity", "bleu", "cb"} & {name, *ours}
    tasks = {"tasks": {task.task_name: task}, "groups": {}}
    results = evaluate(
        Peer(model), tasks, limit=ITEMS, bootstrap_iters=0 if resampled else 10, log_samples=False
    )
    theirs = {
        key.split(",")[0]: value for key, value in results["results"][task.task_name].items() if "," in key
    }
    metrics = [m for m in theirs if not m.endswith(("_stderr", "_length")) and not m.startswith("bertscore")]
    assert metrics
    for metric in metrics:
        score = ours["exact_match" if metric == "em" else metric]
        assert score.value == pytest.approx(theirs[metric], rel=1e-9), metric
        assert score.value not in (0, 1), metric
        if isinstance(error := theirs.get(f"{metric}_stderr"), float):
            assert score.stderr == pytest.approx(error, rel=1e-9), metric


def test_squad_scores_equal_squad_s_script(shared_data):
    suite = suite_of("squad", protocol="harness", limit=ITEMS, data_dir=str(shared_data))
    model = half_right_model(suite.trial("squad", 0))
    said = model.generate([prompt for prompt, _ in suite.requests("squad", 0)], stop=["\n"])
    rows = (row for _, row in TASKS["squad"].data.test(str(shared_data))[0])
    f1 = [
        squad_script.f1_abstractive([text], row["answers"]["text"])
        for text, row in zip(said, rows, strict=False)
    ]
    assert by_metric(suite.evaluate(model, None))["f1"].value == pytest.approx(sum(f1) / ITEMS)
