import math

import pytest

import lmscale
from lmscale.errors import UserError
from tests.tiny_models import hub_folder

lm_eval = pytest.importorskip("lm_eval", reason="needs lm-evaluation-harness: install lmscale[harness]")

from lm_eval.api.instance import Instance  # noqa: E402
from lm_eval.api.registry import get_model  # noqa: E402

from lmscale.harness import HarnessModel  # noqa: E402

LONG = "The quick brown fox jumps over the lazy dog, né 🦉. " * 3


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return hub_folder(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="module")
def ours(folder):
    return HarnessModel(lmscale.load(folder))


@pytest.fixture(scope="module")
def theirs(folder):
    for peer in ("torch", "transformers", "accelerate"):
        pytest.importorskip(peer, reason="compares with the harness's own backend: install lmscale[peers]")
    return get_model("hf")(folder, device="cpu")


def requests(kind, *arguments):
    return [Instance(kind, {}, each, index) for index, each in enumerate(arguments)]


def test_scores_equal_the_harness_own_backend(ours, theirs):
    pairs = requests("loglikelihood", ("The sky is", " blue"), ("", "Hi"), ("A: ", "yes"), (LONG, "end"))
    for mine, other in zip(ours.loglikelihood(pairs), theirs.loglikelihood(pairs), strict=True):
        assert mine == (pytest.approx(other[0], abs=1e-3), other[1])
    texts = requests("loglikelihood_rolling", ("Short.",), (LONG,))
    assert ours.loglikelihood_rolling(texts) == pytest.approx(theirs.loglikelihood_rolling(texts), abs=1e-2)


def test_generations_equal_the_harness_own_backend(ours, theirs):
    free = {"until": [], "max_gen_toks": 12, "do_sample": False}
    (text,) = ours.generate_until(requests("generate_until", ("Once", free)))
    stopped = {"until": text[-2:], "max_new_tokens": 12}
    asked = requests("generate_until", ("Once", stopped), (LONG, free), ("Once", free))
    outputs = ours.generate_until(asked)
    assert outputs == theirs.generate_until(asked)
    assert len(outputs[0]) < len(outputs[2]) == 12


@pytest.mark.parametrize("option", ["repetition_penalty", "num_beams", "max_length"])
def test_options_that_would_be_ignored_are_refused(ours, option):
    with pytest.raises(UserError, match=f"{option}=2"):
        ours.generate_until(requests("generate_until", ("Once", {"until": ["\n"], option: 2})))


def test_the_harness_runs_a_task_of_its_own_by_the_backend_name(folder, ours):
    from datasets import Dataset
    from lm_eval.tasks import TaskManager

    task = {
        "task": "mine",
        "custom_dataset": lambda **_: {"test": Dataset.from_list([{"text": LONG}])},
        "test_split": "test",
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "text",
        "metric_list": [{"metric": "bits_per_byte"}],
    }
    manager = TaskManager(include_defaults=False)
    found = lm_eval.simple_evaluate(
        "lmscale", f"pretrained={folder}", [task], batch_size=8, task_manager=manager
    )
    (scored,) = ours.model.score_documents([LONG])
    bits = -scored.logprob / math.log(2) / len(LONG.encode())
    assert found["results"]["mine"]["bits_per_byte,none"] == pytest.approx(bits, abs=1e-4)
    assert found["config"]["model_dtype"] == "float32"
