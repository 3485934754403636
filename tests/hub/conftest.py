import numpy as np
import pytest


@pytest.fixture(scope="session")
def transformers():
    module = pytest.importorskip("transformers", reason="compares with transformers: install lmscale[peers]")
    pytest.importorskip("torch", reason="compares with transformers: install lmscale[peers]")
    module.logging.disable_progress_bar()
    return module


@pytest.fixture(scope="session")
def logit_error():
    """The largest difference between our logits and a transformers model's, over their scale."""
    import jax

    from lmscale.models import transformer

    def error(weights, peer, tokens=None):
        import torch

        if tokens is None:
            tokens = np.random.default_rng(0).integers(weights.live_vocab, size=(1, weights.model.context))

        @jax.jit
        def forward(params):
            hidden, _ = transformer.Transformer(weights.model).apply({"params": params}, tokens)
            return transformer.logits(params, hidden, weights.live_vocab)

        ours = np.asarray(forward(weights.params))[..., : weights.live_vocab]
        with torch.no_grad():
            theirs = peer.eval()(torch.tensor(tokens)).logits.numpy()
        return np.abs(ours - theirs).max() / np.abs(theirs).max()

    return error
