"""Times a DPO step beside TRL, and a round of PPO's rollouts beside transformers, on the same records."""

import argparse
import json
import pathlib
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

from lmscale import runtime

if __name__ == "__main__":
    runtime.restart_with_allocator()
    runtime.tune_process()

import datasets
import jax
import numpy as np
import torch
import transformers
import trl
from etils import epath

from lmscale.alignment.splits import records_of
from lmscale.data.tokenizer import find_tokenizer
from lmscale.jobs.alignment import dpo, ppo
from lmscale.jobs.configuring.request import Request
from lmscale.jobs.configuring.sweep import expand
from lmscale.jobs.running import training
from lmscale.jobs.running.course import Snapshot, TrainingJob
from lmscale.jobs.running.training_run import Run
from lmscale.training.signals import Signals

PAIRS, PAIR_TOKENS = 4, 192  # in a step, and most in a prompt with one answer
ROLLOUTS, PROMPT_TOKENS, ANSWER_TOKENS = 64, 24, 16
RATE = 1e-6


def seconds(work: Callable[[int], Any], repeats: int) -> float:
    """The mean of the calls from 2 on. Call 1 warms up and compiles."""
    times = []
    for number in range(1, repeats + 2):
        started = time.perf_counter()
        work(number)
        times.append(time.perf_counter() - started)
    return statistics.mean(times[1:])


def started(job: TrainingJob, folder: pathlib.Path, rows: list[dict], settings: dict) -> tuple[Run, Any]:
    source = folder / f"{job.name}.jsonl"
    source.write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings |= {"data.source": str(source), "train.precision": "float32"}
    request = Request(settings, epath.Path(folder / job.name))
    (run,) = training.prepare(job, request, expand(request, job.settings, job.defaults), Signals()).values()
    with jax.set_mesh(run.trainer.mesh):
        return run, run.trainer.start(0, run.course.starting_values())


def torch_model(name: str) -> Any:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return model.to("cuda" if jax.default_backend() == "gpu" else "cpu")


def time_dpo(name: str, rows: list[dict], folder: pathlib.Path, repeats: int) -> tuple[float, float, str]:
    settings = {"base": name, "train.batch_size": PAIRS, "optimizer.learning_rate": RATE}
    run, state = started(dpo.JOB, folder, rows, settings)
    our_losses, their_losses = [], []

    def ours(step: int) -> None:
        nonlocal state
        with jax.set_mesh(run.trainer.mesh):
            state, metrics = run.trainer.step(
                state, run.batch(step), np.float32(RATE), np.uint32(0), np.uint32(step)
            )
        our_losses.append(float(jax.block_until_ready((state, metrics))[1]["loss"]))

    our_time = seconds(ours, repeats)
    members = run.course.packing.members[: repeats + 1].ravel()
    records = [run.course.split.training[member][0] for member in members]
    state = None
    model = torch_model(name)
    trainer = trl.DPOTrainer(
        model,
        torch_model(name),
        trl.DPOConfig(
            str(folder), use_cpu=model.device.type == "cpu", bf16=False, gradient_checkpointing=False
        ),
        train_dataset=datasets.Dataset.from_list(
            [{"prompt": r.prompt, "chosen": r.answers[0], "rejected": r.answers[1]} for r in records]
        ),
    )
    optimizer = torch.optim.AdamW(model.parameters(), RATE, (0.9, 0.95), weight_decay=0, fused=True)

    def theirs(step: int) -> None:
        batch = trainer.data_collator([trainer.train_dataset[(step - 1) * PAIRS + n] for n in range(PAIRS)])
        loss = trainer.compute_loss(model, {key: value.to(model.device) for key, value in batch.items()})
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        their_losses.append(loss.item())

    their_time = seconds(theirs, repeats)
    return their_time, our_time, f"losses within {np.abs(np.subtract(our_losses, their_losses)).max():.0e}"


def time_rollouts(
    name: str, rows: list[dict], folder: pathlib.Path, repeats: int
) -> tuple[float, float, str]:
    settings = {"base": name, "files.reward": "builtin", "rollouts": ROLLOUTS, "train.batch_size": ROLLOUTS}
    run, state = started(ppo.JOB, folder, rows, settings | {"sample.max_tokens": ANSWER_TOKENS})
    mesh, rounds = run.trainer.mesh, {}

    def ours(number: int) -> None:
        snapshot = Snapshot(number - 1, state.variables, mesh, run.trainer.batch_sharding, None, str, len)
        rounds[number] = run.course.refresh(snapshot)

    for number in range(2, repeats + 2):
        ours(
            number
        )  # The decoder has a few shapes, which a run compiles once, and one round may not meet them all.
    our_time = seconds(ours, repeats)
    policy, reference = torch_model(name), torch_model(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token

    @torch.inference_mode()
    def theirs(number: int) -> None:
        own = rounds[number]
        prompts = [
            tokens[: start + 1].tolist() for tokens, start in zip(own["tokens"], own["start"], strict=True)
        ]
        batch = tokenizer.pad({"input_ids": prompts}, return_tensors="pt").to(policy.device)
        tokens = policy.generate(
            **batch,
            max_new_tokens=ANSWER_TOKENS,
            do_sample=True,
            top_k=0,
            pad_token_id=tokenizer.eos_token_id,
        )
        answers = tokens[:, batch["input_ids"].shape[1] :]
        tokenizer.batch_decode(answers)
        mask = torch.cat([batch["attention_mask"], torch.ones_like(answers)], dim=1)[:, :-1]
        for model in (policy, reference):
            logits = model(
                tokens[:, :-1],
                attention_mask=mask,
                position_ids=(mask.cumsum(1) - 1).clamp(min=0),
                logits_to_keep=answers.shape[1],
                use_cache=False,
            ).logits
            trl.trainer.utils.selective_log_softmax(logits, answers).cpu()

    return seconds(theirs, repeats), our_time, "samples differ"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("preferences", help="such as a file of hh-rlhf")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", choices=["dpo", "rollouts"])
    given = parser.parse_args()
    records, tokenizer = records_of(given.preferences, "preferences"), find_tokenizer(given.model)

    def size(*texts: str) -> int:
        return max(map(len, tokenizer.encode(texts)))

    pairs = [
        {"prompt": r.prompt, "chosen": r.answers[0], "rejected": r.answers[1]}
        for r in records
        if size(*(r.prompt + answer for answer in r.answers)) < PAIR_TOKENS
    ]
    prompts = [{"prompt": r.prompt} for r in records if size(r.prompt) <= PROMPT_TOKENS]
    lines = ["| Work | Peer (s) | lmscale (s) | Speed-up | Agreement |", "|---|--:|--:|--:|---|"]
    for work, timer, rows in ("dpo", time_dpo, pairs), ("rollouts", time_rollouts, prompts):
        if given.only in (None, work):
            with tempfile.TemporaryDirectory() as folder:
                theirs, ours, agreement = timer(given.model, rows, pathlib.Path(folder), given.repeats)
            lines.append(f"| {work} | {theirs:.2f} | {ours:.2f} | {theirs / ours:.1f}× | {agreement} |")
    print(*lines, sep="\n")


if __name__ == "__main__":
    main()
