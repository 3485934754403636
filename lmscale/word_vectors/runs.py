"""A run's folder as word vectors."""

from collections.abc import Sequence

import jax
import numpy as np
from etils import epath

from lmscale import files, results
from lmscale.errors import UserError
from lmscale.training import checkpoints
from lmscale.word_vectors.settings import VectorSettings
from lmscale.word_vectors.vectors import WordVectors

WORDS_FILE = "vocabulary.txt"


def write_vocabulary(folder: epath.Path, words: Sequence[str], counts: np.ndarray) -> None:
    """In the format of word2vec's -save-vocab."""
    lines = (f"{word} {count}\n" for word, count in zip(words, counts.tolist(), strict=True))
    files.write_atomically(folder / WORDS_FILE, "".join(lines))


def load_vectors(folder: epath.Path) -> WordVectors:
    """From the latest checkpoint, which unlike the exported files has fastText's n-grams."""
    stored = results.read_versioned(folder / "config.json")["settings"]
    settings = VectorSettings(**stored["objective"])
    if not (checkpoint := checkpoints.latest(folder / "checkpoints")):
        raise UserError(f"{folder} has no checkpoint yet.")
    words = (folder / WORDS_FILE).read_bytes().decode().split()[::2]
    here = jax.sharding.SingleDeviceSharding(jax.local_devices()[0])
    wanted = {
        name: jax.ShapeDtypeStruct(shape, np.float32, sharding=here)
        for name, shape in settings.shapes(len(words)).items()
    }
    params = checkpoints.restore_weights(checkpoint, wanted)
    return WordVectors.from_params(words, params, settings, stored["data"]["lowercase"])
