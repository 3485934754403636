"""Times lmscale and lm-evaluation-harness on the same requests, and checks that they answer alike."""

import argparse
import importlib.metadata
import os
import pathlib
import platform
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

sys.path.insert(0, str(pathlib.Path(__file__).resolve().parents[2]))  # measure this checkout

from lmscale import runtime

if __name__ == "__main__":
    runtime.restart_with_allocator()
# Before JAX starts. Programs compiled by earlier runs must not shorten the time with compilation.
os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU
runtime.tune_process()

import jax  # noqa: E402

import lmscale  # noqa: E402
from lmscale.errors import UserError  # noqa: E402
from lmscale.evaluation.entries import load_entries  # noqa: E402
from lmscale.evaluation.methods import Generate  # noqa: E402
from lmscale.evaluation.model import Model  # noqa: E402
from lmscale.evaluation.settings import EvalSettings  # noqa: E402
from lmscale.evaluation.tasks import TASKS  # noqa: E402

TOLERANCE = 2e-3  # nats per request: float32 rounding, summed over a continuation
HARNESS_BATCH = 8


class Work(NamedTuple):
    title: str
    task: str
    shots: int
    demonstrations: Literal["redrawn", "fixed"]
    items: int
    target: float  # times faster on the CPU, compilation excluded


ROWS = {
    "lambada": Work("LAMBADA, zero-shot", "lambada", 0, "redrawn", 128, 3),
    "arc": Work("ARC-Easy, zero-shot", "arc_easy", 0, "redrawn", 128, 8),
    "arc5": Work("ARC-Easy, 5 shots redrawn per item", "arc_easy", 5, "redrawn", 32, 10),
    "arc10": Work("ARC-Easy, 10 fixed shots", "arc_easy", 10, "fixed", 48, 40),
    "nq": Work("Natural Questions, 5 fixed shots, generation", "nq_open", 5, "fixed", 64, 4),
}


@dataclass(frozen=True)
class Requests:
    pairs: Sequence[tuple[str, str]]
    generation: Generate | None

    def ask_lmscale(self, model: Model) -> list[Any]:
        if self.generation:
            prompts = [prompt for prompt, _ in self.pairs]
            return model.generate(prompts, self.generation.max_tokens, self.generation.stop)
        return [(score.logprob, score.is_greedy) for score in model.score(self.pairs)]

    def ask_harness(self, harness: Any) -> list[Any]:
        from lm_eval.api.instance import Instance

        arguments: Sequence[tuple[str, Any]]
        kind, arguments = "loglikelihood", self.pairs
        if self.generation:
            options = {"until": list(self.generation.stop), "max_gen_toks": self.generation.max_tokens}
            kind, arguments = "generate_until", [(prompt, options) for prompt, _ in self.pairs]
        instances = [Instance(kind, {}, argument, index) for index, argument in enumerate(arguments)]
        return getattr(harness, kind)(instances, disable_tqdm=True)

    def compare(self, ours: list[Any], theirs: list[Any]) -> tuple[bool, str]:
        both = list(zip(ours, theirs, strict=True))
        if self.generation:
            equal = sum(a == b for a, b in both)
            return equal == len(both), f"{equal} of {len(both)} texts equal"
        gap, flips = max(abs(a[0] - b[0]) for a, b in both), sum(a[1] != b[1] for a, b in both)
        return gap <= TOLERANCE and not flips, f"within {gap:.0e}" + f", {flips} greedy flags differ" * (
            flips > 0
        )


def requests_of(work: Work, items: int, data_dir: str | None) -> tuple[Requests, int]:
    """The first items' requests, as the `harness` protocol words them, and how many items there were."""
    settings = EvalSettings(
        shots=(work.shots,),
        limit=items,
        protocol="harness",
        data_dir=data_dir,
        demonstrations=work.demonstrations,
    )
    (entry,) = load_entries(TASKS[work.task], settings)
    (trial,) = entry.trials
    method = trial.form.method
    pairs = [pair for chunk in trial.chunks(None) for fitted in chunk for pair in method.pairs(fitted.prompt)]
    return Requests(pairs, method if isinstance(method, Generate) else None), len(trial.items)


def timed(ask: Callable[[Any], list[Any]], model: Any) -> tuple[list[Any], float]:
    start = time.perf_counter()
    return ask(model), time.perf_counter() - start


def measure(work: Work, requests: Requests, items: int, model: Model, harness: Any) -> tuple[bool, str]:
    Requests(requests.pairs[:2], requests.generation).ask_harness(harness)  # PyTorch's first call is slower
    theirs, harness_seconds = timed(requests.ask_harness, harness)
    jax.clear_caches()
    first, cold = timed(requests.ask_lmscale, model)
    ours, warm = timed(requests.ask_lmscale, model)
    agree, agreement = requests.compare(ours, theirs)
    cells = [
        work.title,
        items,
        *(f"{seconds:.1f}" for seconds in (harness_seconds, warm, cold)),
        f"**{harness_seconds / warm:.1f}×**",
        f"{harness_seconds / cold:.1f}×",
        f"{work.target:g}×",
        agreement,
    ]
    return agree and requests.compare(first, theirs)[0], "| " + " | ".join(map(str, cells)) + " |"


def heading(model_name: str) -> str:
    device = jax.local_devices()[0]
    hardware = (
        f"{os.cpu_count()} {platform.machine()} cores" if device.platform == "cpu" else device.device_kind
    )
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("lm-eval", "torch", "jax"))
    return (
        f"{model_name} in float32 on {hardware}; {versions}.\n\n"
        "| Work | Items | lm-eval (s) | lmscale (s) | With compilation (s) | Speed-up | With compilation "
        "| CPU target | Agreement |\n|---|--:|--:|--:|--:|--:|--:|--:|---|"
    )


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2", help="a Hugging Face name or folder")
    parser.add_argument("--data_dir", help="local copies of the task data; by default they are downloaded")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS), help="by default all")
    parser.add_argument("--items", type=int, help="items per row; by default 32 to 128, depending on the row")
    parser.add_argument("--output", type=pathlib.Path, help="also write the Markdown table to this file")
    arguments = parser.parse_args()
    if arguments.items is not None and arguments.items < 1:
        parser.error("--items must be at least 1")
    if arguments.output and not arguments.output.parent.is_dir():
        parser.error(f"--output: there is no folder {arguments.output.parent}")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    works = [ROWS[name] for name in arguments.rows]
    prepared = [requests_of(work, arguments.items or work.items, arguments.data_dir) for work in works]
    try:
        import torch
        from lm_eval.models.huggingface import HFLM
    except ImportError as error:
        raise UserError(f"{error.name} is missing: pip install -e '.[peers]'") from error
    on_gpu = jax.default_backend() == "gpu"
    if on_gpu != torch.cuda.is_available():
        raise UserError(
            "Only one of JAX and PyTorch sees the GPU. To compare on the CPU, set CUDA_VISIBLE_DEVICES=''."
        )
    model = lmscale.load(arguments.model)
    harness = HFLM(
        arguments.model, dtype="float32", batch_size=HARNESS_BATCH, device="cuda" if on_gpu else "cpu"
    )

    lines, all_agree = [heading(arguments.model)], True
    print(lines[0], flush=True)
    for work, (requests, items) in zip(works, prepared, strict=True):
        agree, line = measure(work, requests, items, model, harness)
        all_agree &= agree
        lines.append(line)
        print(line, flush=True)
        if arguments.output:
            arguments.output.write_text("\n".join(lines) + "\n", encoding="utf-8")
    if not all_agree:
        print("The two disagree: see the last column.", file=sys.stderr)
    return 0 if all_agree else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except UserError as error:
        print(error, file=sys.stderr)
        sys.exit(2)
