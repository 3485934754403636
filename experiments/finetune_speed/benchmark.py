"""Fine-tuning on MRPC beside transformers: python -m experiments.finetune_speed.benchmark --data_dir=DATA"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

import numpy as np
from etils import epath

from lmscale import runtime

BATCH, LENGTH, RATE = 32, 128, 3e-5


def timed(step: Callable[[int], None], wait: Callable[[], object], untimed: int, steps: int) -> float:
    """Seconds a step, with the making of its batch."""
    for numbers in (range(untimed), range(untimed, untimed + steps)):
        started = time.monotonic()
        for number in numbers:
            step(number)
        wait()
    return (time.monotonic() - started) / steps


def ours(options: argparse.Namespace) -> dict[str, float]:
    """The first steps of the command's own run, with the rows that all its three epochs need."""
    import jax

    from lmscale.jobs.configuring.config_file import load_config
    from lmscale.jobs.configuring.request import Request
    from lmscale.jobs.configuring.sweep import expand
    from lmscale.jobs.finetune.job import JOB
    from lmscale.jobs.running.training import prepare
    from lmscale.training.signals import Signals

    given = {"task": "mrpc", "files.data_dir": options.data_dir, "train.precision": options.precision}
    with tempfile.TemporaryDirectory() as workdir:
        request = Request(load_config(f"finetune.py:{options.model}").values, epath.Path(workdir), given)
        (run,) = prepare(JOB, request, expand(request, JOB.settings, JOB.defaults), Signals()).values()
    with jax.set_mesh(run.trainer.mesh):
        state = run.trainer.start(0, run.course.starting_values())

        def step(number: int) -> None:
            nonlocal state
            batch = run.batch(number + 1)
            if options.device == "cpu":  # as in the loop: every queued step would take its memory at once
                jax.block_until_ready(state)
            state, _ = run.trainer.step(state, batch, np.float32(RATE), np.uint32(0), np.uint32(number + 1))

        seconds = timed(step, lambda: jax.block_until_ready(state), options.untimed, options.steps)
    packing = run.course.packing
    real = packing.tokens_after(packing.steps) / packing.steps
    return {"seconds": seconds, "computed": packing.rows_per_step * packing.length, "real": real}


def theirs(options: argparse.Namespace) -> dict[str, float]:
    """The step of transformers' Trainer, without its bookkeeping."""
    import torch
    import transformers

    from lmscale.finetuning.settings import FileSettings, TaskSettings
    from lmscale.finetuning.splits import read_splits
    from lmscale.finetuning.tasks import TASKS

    settings = TaskSettings("mrpc", FileSettings(options.data_dir))
    items = read_splits(TASKS["mrpc"], settings, trains=True).items["train"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    rows = [
        {**tokenizer(*item.texts, truncation=True, max_length=LENGTH), "label": int(item.answer)}
        for item in items
    ]
    sizes = np.array([len(row["input_ids"]) for row in rows])
    batches = np.random.default_rng(0).permutation(len(rows))[: len(rows) // BATCH * BATCH].reshape(-1, BATCH)
    # A few batches stand for the epoch: those at even quantiles of its padded lengths. The longest warms up.
    batches = batches[np.argsort(sizes[batches].max(1))]
    chosen = batches[((np.arange(options.steps) + 0.5) / options.steps * len(batches)).astype(int)]
    order = [*[chosen[-1]] * options.untimed, *chosen]

    device = "cuda" if options.device == "gpu" else "cpu"
    model = transformers.AutoModelForSequenceClassification.from_pretrained(options.model).to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), RATE, eps=1e-6, weight_decay=0.01, fused=True)
    collate = transformers.DataCollatorWithPadding(tokenizer)

    def step(number: int) -> None:
        batch = collate([rows[index] for index in order[number]]).to(device)
        with torch.autocast(device, torch.bfloat16, enabled=options.precision == "bfloat16"):
            loss = model(**batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    seconds = timed(step, wait, options.untimed, options.steps)
    return {"seconds": seconds, "computed": BATCH * sizes[chosen].max(1).mean(), "real": BATCH * sizes.mean()}


SIDES = {"lmscale": ours, "transformers": theirs}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data_dir", required=True, help="as files.data_dir takes it")
    parser.add_argument("--model", default="google-bert/bert-base-uncased")
    parser.add_argument(
        "--device", choices=("cpu", "gpu"), default="gpu" if shutil.which("nvidia-smi") else "cpu"
    )
    parser.add_argument("--precision", choices=("float32", "bfloat16"), default="float32")
    parser.add_argument("--steps", type=int, help="that are timed; 8 on a CPU and 100 on a GPU")
    parser.add_argument("--side", choices=SIDES, help="time only this one, in this process")
    options = parser.parse_args()
    on_cpu = options.device == "cpu"
    options.steps, options.untimed = options.steps or (8 if on_cpu else 100), 2 if on_cpu else 10
    os.environ |= (
        {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"} if on_cpu else {"CUDA_VISIBLE_DEVICES": "0"}
    )
    if options.side:
        runtime.restart_with_allocator()
        runtime.tune_process()  # The allocator's settings help PyTorch too, so it gets them.
        print(json.dumps(SIDES[options.side](options)))
        return
    print(
        "| Trainer | Seconds a step | Examples/s | Tokens computed a step | Padding |\n|---|---|---|---|---|"
    )
    seconds = {}
    for side in SIDES:
        command = [
            sys.executable,
            "-m",
            "experiments.finetune_speed.benchmark",
            *sys.argv[1:],
            f"--side={side}",
        ]
        got = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1])
        seconds[side] = got["seconds"]
        print(
            f"| {side} | {got['seconds']:.3g} | {BATCH / got['seconds']:.1f} | {got['computed']:,.0f} "
            f"| {1 - got['real'] / got['computed']:.1%} |"
        )
    print(f"\nlmscale is {seconds['transformers'] / seconds['lmscale']:.2f} times as fast.")


if __name__ == "__main__":
    main()
