"""A model that needs no weights. Its tokens are words, and its scores are a hash of the request."""

import json
import zlib

from lmscale.evaluation.interface import Scored
from lmscale.evaluation.suite import EvalSettings, load_suite
from lmscale.evaluation.trial import read_records


def noise(*texts):
    return zlib.crc32(repr(texts).encode()) / 2**32


class FakeModel:
    def __init__(self, context=10**6, fingerprint="fake", logprob=None, greedy=None, write=None):
        self.context, self.fingerprint = context, fingerprint
        self.logprob = logprob or (lambda *pair: -1 - 9 * noise(fingerprint, *pair))
        self.greedy = greedy or (lambda *pair: noise(*pair) < 0.4)
        self.write = write or (lambda prompt: " nothing")
        self.calls = 0
        self.generated_with = None

    def spare_tokens(self, texts):
        return [self.context - max(len(text.split()), 1) for text in texts]

    def score(self, pairs):
        self.calls += 1
        return [Scored(self.logprob(*pair), self.greedy(*pair), len(pair[1].split()) or 1) for pair in pairs]

    def score_documents(self, texts, stride=None):
        return [Scored(self.logprob("", text) * len(text) / 9, False, len(text.split())) for text in texts]

    def generate(self, prompts, max_tokens=64, stop=(), **options):
        self.calls += 1
        self.generated_with = {"max_tokens": max_tokens, "stop": tuple(stop), **options}
        outputs = [self.write(prompt) for prompt in prompts]
        return [min([text, *(text.split(end)[0] for end in stop)], key=len) for text in outputs]


def suite_of(*tasks, shots=(0,), **settings):
    return load_suite(EvalSettings(tuple(map(str, tasks)), shots, **settings))


def by_metric(scores):
    return {score.metric: score for score in scores}


def records_of(folder, score):
    return list(read_records(folder / score.records))


def write_jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
