"""Input files of any size, cut from one English text or made up."""

import csv
import itertools
import json
import pathlib
import random
import re
from collections.abc import Iterator

from etils import epath

from lmscale import results
from lmscale.results import Experiment, RunSummary, Score


def documents(text: str) -> Iterator[str]:
    """Without end, and all different: mostly short, a few long, and about 3 kB on average, as on the web."""
    rng = random.Random(0)
    while True:
        start = rng.randrange(len(text))
        yield text[start : start + 50 + int(rng.lognormvariate(7.3, 1.2))]


def write_corpus(path: pathlib.Path, text: str, megabytes: int) -> None:
    size = 0
    with path.open("w") as file:
        for document in documents(text):
            file.write(json.dumps({"text": document}) + "\n")
            if (size := size + len(document.encode())) >= megabytes * 1e6:
                return


def write_questions(path: pathlib.Path, text: str, count: int) -> None:
    """Some words, and four choices for the next. `label` serves as a class too."""
    rng, words = random.Random(0), re.findall("[A-Za-z]+", text[: 2**22])
    with path.open("w") as file:
        for _ in range(count):
            end = rng.randrange(40, len(words))
            options = list(dict.fromkeys([words[end], *rng.sample(words, 8)]))[:4]
            question = " ".join(words[end - rng.randint(5, 30) : end])
            row = {"text": question, "options": sorted(options), "answer": words[end]}
            file.write(json.dumps(row | {"label": "long" if len(words[end]) > 4 else "short"}) + "\n")


def _loss(params: float, tokens: float) -> float:
    return 1.7 + 400 / params**0.34 + 410 / tokens**0.28


def write_run_table(path: pathlib.Path, count: int) -> None:
    rng = random.Random(0)
    with path.open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["params", "tokens", "loss"])
        for _ in range(count):
            params, tokens = round(10 ** rng.uniform(7, 10)), round(10 ** rng.uniform(9, 12))
            table.writerow([params, tokens, _loss(params, tokens) * rng.gauss(1, 0.005)])


def write_workdir(folder: pathlib.Path, count: int) -> None:
    """Finished runs, each with 2,000 logged steps and scores on five tasks at three numbers of shots."""
    rng, workdir = random.Random(0), epath.Path(folder)
    results.write_experiment(workdir, Experiment("pretrain", "made up"))
    for index in range(count):
        params, tokens = round(1e7 * 300 ** (index // 4 * 4 / count)), 10**9 * 4 ** (index % 4)
        loss = _loss(params, tokens) * rng.gauss(1, 0.002)
        scores = [Score("validation", None, "val_loss", loss)] + [
            Score(task, shots, "acc", 0.25 + (2.8 + shots / 10) / loss**3, 0.01, 0.25, "gpt3", True, 1000)
            for task, shots in itertools.product("abcde", (0, 1, 5))
        ]
        size, run = f"size{index // 4}", workdir / f"run{index}"
        summary = RunSummary(
            *(run.name, size, "finished", params, params, "float32", tokens, 6.0 * params * tokens, 0),
            variant={"train.tokens": tokens},
            scores=tuple(scores),
        )
        results.write_summary(run, summary)
        seen = {step: tokens * step // 2000 for step in range(1, 2001)}
        lines = [
            {"step": s, "tokens": n, "flops": 6.0 * params * n, "loss": _loss(params, n)}
            for s, n in seen.items()
        ]
        (run / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
