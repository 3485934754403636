"""Every kind of job through `--launch`, as far as a dry run goes."""

import re
import shlex

import pytest

from lmscale import cli
from tests import teachers
from tests.tiny_models import hub_folder

TEXT = "".join(f"the word {number % 7} is a word\n" for number in range(400))
FILES = {
    "a.txt": TEXT,
    "b.txt": TEXT,
    "labels.csv": "text,label\n" + "".join(f"word {number},{number % 2}\n" for number in range(20)),
    "choices.jsonl": "".join(
        f'{{"question": "{n}?", "choices": ["a", "b"], "answer": "a"}}\n' for n in range(20)
    ),
    "graph.csv": "head,relation,tail\na,is,b\n",
    "answers.csv": "prompt,completion\n" + "".join(f"{number},yes\n" for number in range(20)),
    "pairs.csv": "prompt,chosen,rejected\n" + "".join(f"{number},yes,no\n" for number in range(20)),
    "reward.py": "def score(prompts, answers):\n    return [len(answer) for answer in answers]\n",
}
# LAB/NAME is a local input.
COMMANDS = {
    "xlnet.py:tiny": "data.source=2:LAB/a.txt,1:LAB/b.txt",
    "transformer.py:tiny": "data.source=LAB/a.txt,LAB/b.txt",
    "word_vectors.py:tiny": "data.source=LAB/a.txt data.documents=line train.length=20",
    "finetune.py:LAB/bert": "files.train=LAB/labels.csv",
    "distill.py:LAB/bert": "data.source=LAB/a.txt",
    "kagnet.py:LAB/bert": "task=choice files.train=LAB/choices.jsonl files.graph=LAB/graph.csv",
    "sft.py:LAB/gpt": "data.source=LAB/answers.csv",
    "reward.py:LAB/gpt": "data.source=LAB/pairs.csv files.demonstrations=LAB/answers.csv",
    "dpo.py:LAB/gpt": "data.source=LAB/pairs.csv",
    "ppo.py:LAB/gpt": "data.source=LAB/answers.csv files.reward=LAB/reward.py:score sample.max_tokens=8",
}
ON_A_TPU = ["--launch=tpu", "--target=v5e-16", "--workdir=gs://bucket/sweep", "--dry_run"]


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    lab = tmp_path_factory.mktemp("lab")
    for name, text in FILES.items():
        (lab / name).write_text(text)
    hub_folder(lab / "gpt")
    teachers.exported(teachers.random_encoder(teachers.bert(), {"masked": None}), lab / "bert")
    return lab


def flags_of(config, settings, lab):
    flags = [f"--config={config}", *(f"--config.{setting}" for setting in settings.split())]
    return [flag.replace("LAB", str(lab)) for flag in flags]


@pytest.mark.parametrize("config", COMMANDS)
def test_a_slice_gets_each_local_input_and_a_command_that_names_the_copies(lab, config, capsys):
    assert cli.execute([*flags_of(config, COMMANDS[config], lab), *ON_A_TPU, "--stall_timeout=99"]) == 0
    printed = capsys.readouterr().out
    copied = re.search(r"# Copies (.*) \(", printed)[1].split(", ")
    assert {f"{lab}/{name}" for name in re.findall(r"LAB/([\w.]+)", f"{config} {COMMANDS[config]}")} <= {
        *copied
    }
    there = flags_of(f"../code/configs/{config}", COMMANDS[config], f"root{lab}")
    assert {*there, "--stall_timeout=99.0"} <= {*shlex.split(re.search(r"FLAGS=\((.*)\)", printed)[1])}


@pytest.mark.parametrize(
    ("config", "settings", "flag", "message"),
    [
        ("gpt2_family.py:tiny", "data.source=LAB/typo.txt", "--yes", "typo.txt matches no file"),
        ("gpt2_family.py:tiny", "eval.tasks=lambda", "--yes", "Did you mean lambada"),
        (
            "kagnet.py:LAB/bert",
            "task=choice files.train=LAB/choices.jsonl files.graph=g",
            "--yes",
            "g matches no",
        ),
        (
            "gpt2_family.py:tiny",
            "sweep.data.source=LAB/a.txt,LAB/b.txt",
            "--slices=2",
            "below the current folder",
        ),
        ("gpt2_family.py:tiny", "", "--cluster=tpu", "leave out --cluster"),
    ],
)
def test_a_mistake_shows_before_anything_is_rented(lab, config, settings, flag, message, capsys):
    assert cli.execute([*flags_of(config, settings, lab), *ON_A_TPU, flag]) == 2
    assert message in capsys.readouterr().err
