"""Do characters that a run never saw land near those with their radical? Arguments: RUN TEXT UNIHAN PICTURE"""

import bz2
import pathlib
import re
import sys

import jax
import numpy as np
from flax import linen as nn
from matplotlib import pyplot as plt

import lmscale
from lmscale.data.forms import Font
from lmscale.models.readers import GlyphCNN
from lmscale.models.transformer import init_params

IDEOGRAPHS = range(0x4E00, 0xA000)
NEIGHBOURS, CHUNK, SHOWN = 10, 128, 12


def read_radicals(path: str) -> dict[str, int]:
    """Each character's first Kangxi radical. A simplified form counts as its traditional one."""
    with bz2.open(path, "rt", encoding="utf-8") as file:
        found = re.findall(r"^U\+(\w+)\tkRSUnicode\t(\d+)", file.read(), re.MULTILINE)
    return {chr(int(code, 16)): int(radical) for code, radical in found if int(code, 16) in IDEOGRAPHS}


def nearest(vectors: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """For each unseen character, the seen ones of highest cosine, about the mean of the seen."""
    centred = vectors - vectors[seen].mean(0)
    centred /= np.linalg.norm(centred, axis=1, keepdims=True)
    distances = -centred[~seen] @ centred[seen].T
    return np.flatnonzero(seen)[np.argpartition(distances, range(NEIGHBOURS), axis=1)[:, :NEIGHBOURS]]


def draw(glyphs: np.ndarray, radicals: np.ndarray, rows: dict[str, np.ndarray], path: str) -> None:
    """A row is an unseen character and then its neighbours."""
    figure, axes = plt.subplots(1, len(rows), figsize=(4 * len(rows), 4.7), layout="constrained")
    for ax, (title, table) in zip(axes, rows.items(), strict=True):
        ink = np.where((radicals[table] == radicals[table[:, :1]])[..., None], (0, 114, 178), 170)
        ink[:, 0] = 0
        tiles = 255 - glyphs[table][..., None] / 255 * (255 - ink[:, :, None, None])
        ax.imshow(np.vstack([np.hstack(row) for row in tiles]).astype(np.uint8))
        ax.set_title(title)
        ax.axis("off")
    figure.savefig(path, dpi=110)


def main(run: str, text: str, unihan: str, picture: str) -> None:
    weights = lmscale.load(run).weights
    model, radical_of = weights.model, read_radicals(unihan)
    font = Font(model.font)
    characters = np.array(list(radical_of))[~font.lacks(list(radical_of))].tolist()
    radicals, glyphs = np.array([radical_of[c] for c in characters]), font.draw(characters)
    seen = np.isin(characters, list(set(pathlib.Path(text).read_text(encoding="utf-8"))))
    pixels = glyphs.reshape(len(glyphs), -1)

    def vectors(params: dict) -> np.ndarray:
        chunks = np.pad(pixels, ((0, -len(pixels) % CHUNK), (0, 0))).reshape(-1, CHUNK, pixels.shape[1])
        return np.concatenate([read(params["reader"], chunk) for chunk in chunks])[: len(pixels)]

    @jax.jit
    def read(reader: dict, chunk: np.ndarray) -> jax.Array:
        return jax.nn.standardize(GlyphCNN(model).apply({"params": reader}, chunk, "float32"))

    untrained = jax.jit(lambda: nn.unbox(init_params(model, jax.random.key(0))))()
    found = {
        "Pixels": nearest(pixels.astype(np.float32), seen),
        "Untrained CNN": nearest(vectors(untrained), seen),
        "Trained CNN": nearest(vectors(weights.params), seen),
    }
    chance = np.bincount(radicals[seen], minlength=radicals.max() + 1)[radicals[~seen]].mean() / seen.sum()
    print(f"{np.sum(~seen):,} unseen and {seen.sum():,} seen characters; chance is {chance:.3f}.")
    for name, neighbours in found.items():
        same = radicals[neighbours] == radicals[~seen, None]
        first, ten = (f"{x.mean():.3f} ± {x.std() / len(x) ** 0.5:.3f}" for x in (same[:, 0], same.mean(1)))
        print(f"{name:14} nearest {first}   {NEIGHBOURS} nearest {ten}")
    shown = np.random.default_rng(0).choice(np.sum(~seen), SHOWN, replace=False)
    rows = {name: np.column_stack([np.flatnonzero(~seen), found[name]])[shown] for name in list(found)[1:]}
    draw(glyphs, radicals, rows, picture)


if __name__ == "__main__":
    main(*sys.argv[1:])
