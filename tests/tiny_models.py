"""Models small enough for any test: random weights, and folders that hold them."""

import numpy as np
from etils import epath
from flax import traverse_util

from lmscale import files
from lmscale.data.tokenizer import ByteTokenizer
from lmscale.hub import tensors
from lmscale.hub.exporting import export_model
from lmscale.models.settings import ModelSettings
from lmscale.models.weights import Weights

TINY = {"layers": 2, "width": 32, "heads": 4, "context": 16, "vocab_size": 300}


def random_weights(kind=ModelSettings, live_vocab=257, seed=0, **settings):
    model = kind(**TINY | settings)
    rng = np.random.default_rng(seed)
    params = {
        path: rng.normal(path.endswith("scale"), 0.3, shape).astype(np.float32)
        for path, shape in tensors.param_shapes(model).items()
    }
    tree = traverse_util.unflatten_dict(params, sep="/")
    return Weights(model, tree, live_vocab, "float32", files.fingerprint([seed, settings]))


def hub_folder(folder, seed=0, start_token=False, tokenizer=None):
    """A one-layer GPT-2 as a Hugging Face folder. All have one shape, and so share compiled programs."""
    weights = random_weights(seed=seed, layers=1, context=48)
    for name in ("embedding", "position_embedding"):  # so that it writes varied ASCII text
        weights.params[name] *= 0.2
    weights.params["embedding"][128:] = 0
    export_model(weights, tokenizer or ByteTokenizer(), epath.Path(folder), start_token=start_token)
    return str(folder)
