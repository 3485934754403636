"""Each kind of job: its two sizes, its command, and the same work from Python."""

import functools
import json
import pathlib
from collections.abc import Callable
from typing import Any, NamedTuple

import lmscale
from experiments.job_speed import inputs
from lmscale import cli

MODEL = "EleutherAI/pythia-14m"
IMPORTED = {14: MODEL, 135: "HuggingFaceTB/SmolLM2-135M"}
SHAPES = {3: (4, 256), 30: (6, 640)}  # layers and width, by millions of parameters


class Job(NamedTuple):
    """The functions get a size, and the path of the input for it."""

    sizes: tuple[int, int]
    unit: str
    command: Callable[[int, pathlib.Path], list[str]]
    write: Callable[[pathlib.Path, str, int], None] | None = None  # the input, from a text
    suffix: str = ""
    call: Callable[[int, pathlib.Path], Any] | None = None  # without one, Python runs the command

    def from_python(self, size: int, path: pathlib.Path, workdir: pathlib.Path) -> None:
        if self.call:
            self.call(size, path)
        elif code := cli.execute([f"--workdir={workdir}", *self.command(size, path)]):
            raise SystemExit(code)


def flags(config: str, **settings: Any) -> list[str]:
    """A double underscore in a name stands for a dot."""
    return [f"--config={config}", *(f"--config.{k.replace('__', '.')}={v}" for k, v in settings.items())]


def training(**settings: Any) -> list[str]:
    tiny = {"model__layers": 2, "model__width": 32, "model__context": 64, "train__batch_size": 8}
    return flags("gpt2_family.py:tiny", **tiny | settings, eval__tasks="", train__validation_tokens=512)


def tokenizing(_: int, path: pathlib.Path) -> list[str]:
    return training(
        data__source=path, data__tokenizer="sentencepiece", data__vocab_size=32000, train__steps=1
    )


def checkpointing(millions: int, _: pathlib.Path) -> list[str]:
    layers, width = SHAPES[millions]
    shape = {"model__layers": layers, "model__width": width, "model__context": 8}
    return training(**shape, train__batch_size=1, train__steps=4, train__checkpoint_every=1)


def tokenize(_: int, path: pathlib.Path) -> Any:
    from lmscale.data.corpus import DataSettings, prepare_corpus

    return prepare_corpus(DataSettings(str(path)))


@functools.cache
def model() -> Any:
    return lmscale.load(MODEL)


def score(_: int, path: pathlib.Path) -> Any:
    rows = map(json.loads, path.read_text().splitlines())
    return model().score([(row["text"], f" {option}") for row in rows for option in row["options"]])


JOBS = {
    "start-up": Job(
        (20, 200),
        "runs planned",
        lambda runs, _: [
            *flags("gpt2_family.py:small", sweep__seed=",".join(map(str, range(runs)))),
            "--plan",
        ],
    ),
    "tokenizing": Job((2, 20), "MB", tokenizing, inputs.write_corpus, ".jsonl", tokenize),
    "training": Job((200, 2000), "steps", lambda steps, _: training(train__steps=steps)),
    "scoring": Job(
        (200, 2000),
        "questions",
        lambda _, path: flags(
            f"evaluate.py:{MODEL}", eval__tasks=path, eval__template="{text} {answer:options}", eval__shots=0
        ),
        inputs.write_questions,
        ".jsonl",
        score,
    ),
    "generating": Job(
        (30, 300),
        "samples",
        lambda samples, _: flags(f"generate.py:{MODEL}", prompt="Once", samples=samples, max_tokens=32),
        call=lambda samples, _: model().generate(["Once"] * samples, 32, temperature=1.0),
    ),
    "fine-tuning": Job(
        (200, 2000),
        "examples",
        lambda _, path: flags(f"finetune.py:{MODEL}", files__train=path, columns__label="label", epochs=1),
        inputs.write_questions,
        ".jsonl",
    ),
    "fitting": Job(
        (245, 2450),
        "runs",
        lambda _, path: flags(f"fit.py:{path}"),
        lambda path, _, count: inputs.write_run_table(path, count),
        ".csv",
    ),
    "reporting": Job(
        (20, 200),
        "runs",
        lambda _, path: ["--report", f"--workdir={path}"],
        lambda path, _, count: inputs.write_workdir(path, count),
    ),
    "importing": Job(
        (14, 135),
        "million parameters",
        lambda millions, _: flags(f"generate.py:{IMPORTED[millions]}", prompt="Once", max_tokens=1),
        call=lambda millions, _: lmscale.load(IMPORTED[millions]),
    ),
    "checkpointing": Job((3, 30), "million parameters", checkpointing),
}
