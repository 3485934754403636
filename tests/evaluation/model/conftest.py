"""Tiny random models, and the plainest way to run them: one sequence at a time, with no cache."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
from flax import linen as nn

from lmscale.data.tokenizer import ByteTokenizer
from lmscale.evaluation import network
from lmscale.evaluation.model import Model
from lmscale.models import transformer
from lmscale.models.settings import Execution, ModelSettings
from lmscale.models.weights import Weights

BASE = ModelSettings(layers=2, width=32, heads=4, context=64, vocab_size=257)
FORMS = {
    "learned": BASE,
    "rotary-grouped-banded": dataclasses.replace(
        BASE, positions="rotary", kv_heads=2, window=5, norm="rms", gated=True, qk_norm=True, tied=False
    ),
    "post-norm-long": dataclasses.replace(BASE, post_norm=True, window=70, context=200),
    "uniform": dataclasses.replace(BASE, layers=1, context=4),
}


@functools.partial(jax.jit, static_argnums=(0, 1))
def _log_softmax(settings, scan, params, tokens):
    hidden, _ = transformer.Transformer(settings, Execution(scan=scan)).apply(
        {"params": params}, tokens[None]
    )
    return jax.nn.log_softmax(transformer.logits(params, hidden[0], settings.vocab))


@dataclasses.dataclass(frozen=True)
class Plain:
    weights: Weights
    scan: bool = False

    def model(self, mesh=None, batch_tokens=128, **options):
        return Model(self.weights, ByteTokenizer(), mesh, batch_tokens=batch_tokens, **options)

    def with_params(self, **changes):
        return Plain(dataclasses.replace(self.weights, params=self.weights.params | changes))

    def logprobs(self, ids):
        settings = self.weights.model
        tokens = np.zeros(settings.context, np.int32)
        tokens[: len(ids)] = ids
        return np.asarray(_log_softmax(settings, self.scan, self.weights.params, tokens))[: len(ids), :257]

    def score(self, context, continuation):
        rest = list(continuation.encode())
        ids = ((list(context.encode()) or [256]) + rest)[-self.weights.model.context - 1 :]
        rows = self.logprobs(ids[:-1])[-len(rest) :]
        return rows[np.arange(len(rest)), rest].sum(), rows.argmax(-1).tolist() == rest

    def greedy(self, prompt, max_tokens, stop=()):
        ids, new = (list(prompt.encode()) or [256])[max_tokens - self.weights.model.context :], []
        while len(new) < max_tokens and (token := self.logprobs(ids + new)[-1].argmax()) != 256:
            new.append(int(token))
            text = bytes(new).decode(errors="replace")
            if found := [text.index(string) for string in stop if string in text]:
                return text[: min(found)]
        return bytes(new).decode(errors="replace")


@functools.cache
def _plain(form, seed=0):
    settings, random = FORMS[form], np.random.default_rng(seed)

    def draw(path, leaf):
        name = path[-1].key
        std = 1.5 * leaf.shape[-2] ** -0.5 if name == "kernel" else 0.3
        return ((name == "scale") + random.normal(0, std, leaf.shape)).astype(np.float32)

    params = jax.tree.map_with_path(draw, nn.unbox(transformer.abstract_params(settings)))
    # Letters win, so that what is generated can be read and has no invalid bytes.
    transformer.output_table(params)[np.r_[:97, 123:256]] *= 0.05
    return Plain(Weights(settings, params, 257, "float32", f"{form} {seed}"))


@pytest.fixture(scope="session")
def make_plain():
    return _plain


@pytest.fixture(scope="session")
def plain():
    return _plain("learned")


@pytest.fixture(scope="session", params=list(FORMS)[:3])
def each_plain(request):
    return _plain(request.param)


@pytest.fixture
def as_if_large(monkeypatch):
    """Only large models choose among shapes, and have their layers split beforehand."""
    monkeypatch.setattr(network, "SMALL_MODEL", 0)


@pytest.fixture(scope="session")
def texts():
    """Texts that share starts of every length, and repeat."""

    def draw(count, longest, seed=0):
        random, drawn = np.random.default_rng(seed), [""]
        for _ in range(count):
            start = drawn[random.integers(len(drawn))][: random.integers(longest)]
            tail = "".join(random.choice(list("abcxyz"), random.integers(longest // 2)))
            drawn.append((start + tail)[:longest])
        return drawn[1:]

    return draw
