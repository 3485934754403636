"""Judges a policy's English, before and after, with a model that played no part: python fluency.py RUN PROMPTS"""

import itertools
import math
import pathlib
import sys

import numpy as np

import lmscale
from lmscale.training.validation import ratio

BASE, JUDGE, PROMPTS, TOKENS = "distilbert/distilgpt2", "openai-community/gpt2", 128, 16


def main(run: str, path: str) -> None:
    prompts = pathlib.Path(path).read_text().splitlines()
    prompts = prompts[:: max(1, len(prompts) // PROMPTS)][:PROMPTS]
    written = {
        name: lmscale.load(model).generate(prompts, TOKENS, temperature=1.0)
        for name, model in (("before", BASE), ("after", run))
    }
    judge = lmscale.load(JUDGE)
    for name, answers in written.items():
        scored = judge.score([pair for pair in zip(prompts, answers, strict=True) if pair[1]])
        loss, stderr = ratio([-each.logprob for each in scored], [each.tokens for each in scored])
        bigrams = [pair for words in map(str.split, answers) for pair in itertools.pairwise(words)]
        print(
            f"{name}: {loss:.2f} ± {stderr:.2f} nats a token under {JUDGE} (perplexity {math.exp(loss):.0f}), "
            f"{len(set(bigrams)) / len(bigrams):.1%} of word pairs distinct, "
            f"{np.mean([each.tokens for each in scored]):.1f} tokens an answer"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
