"""Writes a model as a folder that transformers loads."""

import dataclasses
import json
import math
from collections.abc import Iterator, Mapping

import numpy as np
import safetensors.numpy
from etils import epath
from flax import traverse_util

from lmscale import files
from lmscale.data.tokenizer import Tokenizer
from lmscale.errors import UserError
from lmscale.hub import configs, snapshots, tensors, vocabularies
from lmscale.hub.architectures import Architecture
from lmscale.hub.equivalents import find_equivalent
from lmscale.models.weights import Weights

SHARD_BYTES = 2 * 10**9
STAMP = "lmscale_fingerprint"


def export_model(
    weights: Weights,
    tokenizer: Tokenizer,
    folder: epath.Path,
    *,
    start_token: bool = False,
    shard_bytes: int = SHARD_BYTES,
) -> Architecture:
    """`folder` must be new, empty, or already hold this very export. A failure leaves nothing in it."""
    params = {path: np.asarray(x) for path, x in traverse_util.flatten_dict(weights.params, sep="/").items()}
    if not all(np.isfinite(value).all() for value in params.values()):
        raise UserError("Its weights hold NaN or infinity: the run diverged.")
    # Their softmax runs over every row, so those that ours masks must go.
    live = dataclasses.replace(weights.model, vocab_size=weights.live_vocab)
    architecture, model, params = find_equivalent(live, params)
    stamp = files.fingerprint([weights.fingerprint, tokenizer.fingerprint, start_token])
    config = configs.write_config(architecture, model) | {
        **dict.fromkeys(("bos_token_id", "eos_token_id"), tokenizer.end_id),
        "architectures": [architecture.classes[0].name],
        "dtype": "float32",
        STAMP: stamp,
    }
    shards = _shards(tensors.slots(architecture, model, architecture.classes[0].modules, 0), shard_bytes)
    small = vocabularies.tokenizer_files(tokenizer, model.context, start_token)
    if len(shards) > 1:
        total = sum(_bytes(slot) for slots in shards.values() for slot in slots.values())
        weight_map = {name: shard for shard, slots in shards.items() for name in slots}
        small[snapshots.INDEX] = json.dumps({"metadata": {"total_size": total}, "weight_map": weight_map})
    small["config.json"] = json.dumps(config, indent=2) + "\n"  # last, so that a part is never a model

    def contents() -> Iterator[tuple[str, str | bytes]]:
        for shard, slots in shards.items():
            taken = {name: slot.take(params) for name, slot in slots.items()}
            yield shard, safetensors.numpy.save(taken, metadata={"format": "pt"})
        yield from small.items()

    if not _holds(folder, stamp, [*shards, *small]):
        _write_new(folder, contents())
    return architecture


def _bytes(slot: tensors.Slot) -> int:
    return 4 * math.prod(slot.shape)


def _shards(slots: Mapping[str, tensors.Slot], limit: int) -> dict[str, dict[str, tensors.Slot]]:
    groups: list[dict[str, tensors.Slot]] = []
    for name, slot in slots.items():
        if not groups or sum(map(_bytes, groups[-1].values())) + _bytes(slot) > limit:
            groups.append({})
        groups[-1][name] = slot
    if len(groups) == 1:
        return {snapshots.WEIGHTS: groups[0]}
    return {f"model-{n:05}-of-{len(groups):05}.safetensors": group for n, group in enumerate(groups, 1)}


def _holds(folder: epath.Path, stamp: str, names: list[str]) -> bool:
    if not folder.is_dir() or not all((folder / name).exists() for name in names):
        return False
    config = files.read_json(folder / "config.json")
    return isinstance(config, dict) and config.get(STAMP) == stamp


def _write_new(folder: epath.Path, contents: Iterator[tuple[str, str | bytes]]) -> None:
    if folder.exists() and (not folder.is_dir() or any(True for _ in folder.iterdir())):
        raise UserError(f"{folder} is not an empty folder, and export overwrites nothing. Choose a new one.")
    written = []
    try:
        for name, content in contents:
            written.append(folder / name)
            files.write_atomically(folder / name, content)
    except BaseException:
        for path in written:
            path.unlink(missing_ok=True)
        raise
