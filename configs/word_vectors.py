"""Word vectors: word_vectors.py:cbow, skipgram, glove or fasttext, or several with commas for a sweep.

`tiny` is a small skip-gram, and makes any methods named with it small.
"""

from typing import Any

from ml_collections import ConfigDict

from lmscale.errors import UserError

PAPERS: dict[str, dict[str, Any]] = {
    # Mikolov et al., 2013: the NEG-15 model.
    "skipgram": {"width": 300, "window": 5, "negatives": 15, "subsample": 1e-5},
    "cbow": {"width": 300, "window": 5, "negatives": 5, "subsample": 1e-5},
    # Pennington et al., 2014.
    "glove": {"width": 300, "window": 10},
    # Bojanowski et al., 2017: its code's defaults.
    "fasttext": {"width": 100, "window": 5, "negatives": 5, "subsample": 1e-4, "noise_power": 0.5},
}


def get_config(argument: str = "") -> ConfigDict:
    wanted = [name.strip().lower() for name in argument.split(",") if name.strip()]
    if unknown := [name for name in wanted if name not in (*PAPERS, "tiny")]:
        raise UserError(f"word_vectors has no method {unknown[0]!r}; there are tiny, {', '.join(PAPERS)}.")
    methods = [name for name in wanted if name != "tiny"] or ["skipgram"]
    config = ConfigDict({"job": "word_vectors"})
    if "tiny" in wanted:
        config.name, config.train = "word_vectors-tiny", {"steps": 200, "batch_size": 16}
        config.data = {"vocab_size": 20_000}
        sizes = {
            name: {"width": 32} | ({"buckets": 20_000} if name == "fasttext" else {}) for name in methods
        }
    else:
        sizes, config.trial = PAPERS, {"train": {"steps": 40}}
    config.runs = [
        {
            "name": name,
            "objective": {"name": name, **sizes[name]},
            "optimizer": {"learning_rate": 0.025 if name == "skipgram" else 0.05},
            "train": {"final_rate": 1.0 if name == "glove" else 0.0},  # AdaGrad lowers its own rate
        }
        for name in methods
    ]
    return config
