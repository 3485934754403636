"""BertForMaskedLM as the Trainer would run it, on the text of lmscale's own rows. mlm.py runs it."""

import json
import sys
import time

import numpy as np
import torch
import transformers

from experiments.encoder_speed.mlm import Case
from lmscale import runtime
from lmscale.data.corpus import DataSettings, prepare_corpus

VOCAB = 30522


def step_seconds(case: Case, source: str, compiled: bool) -> float:
    on_gpu = torch.cuda.is_available()
    device, steps = "cuda" if on_gpu else "cpu", case.untimed_steps + case.timed_steps
    corpus = prepare_corpus(DataSettings(source, tokenizer="wordpiece", vocab_size=VOCAB))
    specials = {f"{name}_token": f"[{name.upper()}]" for name in ("cls", "sep", "mask", "pad", "unk")}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=corpus.tokenizer.backend, **specials)
    examples = []
    for text in corpus.train_rows(0, case.length - 2, np.arange(steps * case.batch))[:, :-1].tolist():
        ids = [tokenizer.cls_token_id, *text, tokenizer.sep_token_id]
        examples.append({"input_ids": ids, "special_tokens_mask": [int(token < 5) for token in ids]})
    batches = torch.utils.data.DataLoader(
        examples,
        case.batch,
        collate_fn=transformers.DataCollatorForLanguageModeling(tokenizer),
        num_workers=8 * on_gpu,
        pin_memory=on_gpu,
    )
    config = transformers.BertConfig(
        vocab_size=VOCAB,
        hidden_size=case.width,
        num_hidden_layers=case.layers,
        num_attention_heads=case.width // 64,
        intermediate_size=4 * case.width,
        attn_implementation="sdpa",
    )
    model = transformers.BertForMaskedLM(config).to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, eps=1e-6, fused=True)
    forward = torch.compile(model) if compiled else model
    times = []
    for step, batch in enumerate(batches, 1):
        with torch.autocast("cuda", torch.bfloat16, enabled=on_gpu):
            loss = forward(**{name: x.to(device, non_blocking=True) for name, x in batch.items()}).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if step in (case.untimed_steps, steps):
            if on_gpu:
                torch.cuda.synchronize()
            times.append(time.monotonic())
    return (times[1] - times[0]) / case.timed_steps


if __name__ == "__main__":
    runtime.restart_with_allocator()
    runtime.tune_process()  # The allocator's settings help PyTorch too, so it gets them.
    arguments = json.loads(sys.argv[1])
    print(step_seconds(Case(*arguments.pop("case")), **arguments))
