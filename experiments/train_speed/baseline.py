"""The PyTorch baseline: GPT-2 as nanoGPT trains it, on lmscale's own rows. benchmark.py runs it."""

import contextlib
import json
import math
import sys
import time

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from experiments.train_speed.cases import Case
from lmscale import runtime
from lmscale.data.corpus import prepare_corpus


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.attention_out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp_in, self.mlp_out = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        parts = self.qkv(self.attention_norm(x)).chunk(3, dim=-1)
        query, key, value = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.attention_out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp_out(functional.gelu(self.mlp_in(self.mlp_norm(x)), approximate="tanh"))


class Gpt2(nn.Module):
    def __init__(self, case: Case) -> None:
        super().__init__()
        self.embedding = nn.Parameter(0.02 * torch.randn(-(-case.vocab // 128) * 128, case.width))
        self.positions = nn.Parameter(0.01 * torch.randn(case.length, case.width))
        self.blocks = nn.Sequential(*(Block(case.width, case.heads) for _ in range(case.layers)))
        self.final_norm = nn.LayerNorm(case.width)
        for name, module in self.named_modules():
            if isinstance(module, nn.Linear):
                nn.init.normal_(
                    module.weight, std=0.02 / math.sqrt(2 * case.layers if name.endswith("_out") else 1)
                )
                nn.init.zeros_(module.bias)

    def forward(self, rows: Tensor) -> Tensor:
        """The summed loss."""
        x = functional.embedding(rows[:, :-1].clamp(min=0), self.embedding) + self.positions
        logits = functional.linear(self.final_norm(self.blocks(x)), self.embedding)
        return functional.cross_entropy(
            logits.flatten(0, 1), rows[:, 1:].flatten(), ignore_index=-1, reduction="sum"
        )


def rate_share(step: int, steps: int) -> float:
    warmup = max(1, steps // 10)
    return (
        step / warmup
        if step <= warmup
        else 0.55 + 0.45 * math.cos(math.pi * (step - warmup) / (steps - warmup))
    )


def train(case: Case, source: str, steps: int, rate: float, validate: bool) -> dict[str, float]:
    on_gpu = torch.cuda.is_available()
    device = "cuda" if on_gpu else "cpu"
    autocast = torch.autocast("cuda", torch.bfloat16) if on_gpu else contextlib.nullcontext()
    corpus = prepare_corpus(case.data(source))
    torch.manual_seed(0)
    torch.set_float32_matmul_precision("high" if on_gpu else "highest")
    model = Gpt2(case).to(device)
    compiled = torch.compile(model)
    groups = [
        {"params": [p for p in model.parameters() if (p.ndim > 1) == decayed], "weight_decay": 0.1 * decayed}
        for decayed in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups, rate, betas=(0.9, 0.95), fused=True)

    def on_device(rows: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(rows.astype(np.int64))
        return tensor.pin_memory().to(device, non_blocking=True) if on_gpu else tensor

    def now() -> float:
        if on_gpu:
            torch.cuda.synchronize()
        return time.monotonic()

    times = [now()]
    for step in range(1, steps + 1):
        rows = on_device(
            corpus.train_rows(0, case.length, np.arange((step - 1) * case.batch, step * case.batch))
        )
        for group in optimizer.param_groups:
            group["lr"] = rate * rate_share(step, steps)
        with autocast:
            loss = compiled(rows) / (case.batch * case.length)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if step in (1, case.untimed_steps, steps):
            times.append(now())
    step_seconds = (times[3] - times[2]) / (steps - case.untimed_steps)
    measured = {"step_seconds": step_seconds, "compile_seconds": times[1] - times[0] - step_seconds}
    if on_gpu:
        measured["device_bytes"] = torch.cuda.max_memory_allocated()
    if validate:
        held_out = corpus.validation_rows(case.length, case.validation_tokens)
        with torch.no_grad(), autocast:
            total = sum(model(part).item() for part in on_device(held_out).split(case.batch))
        measured["val_loss"] = total / int((held_out[:, 1:] >= 0).sum())
    return measured


if __name__ == "__main__":
    runtime.restart_with_allocator()
    runtime.tune_process()  # The allocator's settings help PyTorch too, so it gets them.
    arguments = json.loads(sys.argv[1])
    print(json.dumps(train(Case(**arguments.pop("case")), **arguments)))
