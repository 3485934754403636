"""Writes a model as a folder that transformers loads."""

import dataclasses
import json
import logging
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import safetensors.numpy
from etils import epath
from flax import traverse_util

from lmscale import files
from lmscale.data.framing import Frame
from lmscale.data.tokenizer import Tokenizer
from lmscale.errors import UserError
from lmscale.hub import configs, snapshots, tensors, vocabularies
from lmscale.hub.equivalents import Equivalent, find_equivalent
from lmscale.models.parts import fold_lora
from lmscale.models.weights import Weights

logger = logging.getLogger(__name__)

SHARD_BYTES = 2 * 10**9
STAMP = "lmscale_fingerprint"


def export_model(
    weights: Weights,
    tokenizer: Tokenizer,
    folder: epath.Path,
    *,
    start_token: bool = False,
    forms: vocabularies.Forms = (),
    shard_bytes: int = SHARD_BYTES,
) -> Equivalent:
    """`folder` must be new, empty, or already hold this very export. A failure leaves nothing in it."""
    tree = fold_lora(weights.model, {**weights.params, "heads": weights.heads})
    params = {path: np.asarray(x) for path, x in traverse_util.flatten_dict(tree, sep="/").items()}
    if not all(np.isfinite(value).all() for value in params.values()):
        raise UserError("Its weights hold NaN or infinity: the run diverged.")
    # Their softmax runs over every row, so those that ours masks must go.
    live = dataclasses.replace(weights.model, vocab_size=weights.live_vocab, lora_rank=None)
    found, params = find_equivalent(live, params, tokenizer.specials)
    model, labels = found.model, _labels(weights, found)
    if found.dropped:
        logger.warning(
            "A %s has no %s head, which is left out.", found.model_class.name, " or ".join(found.dropped)
        )
    stamp = files.fingerprint([weights.fingerprint, tokenizer.fingerprint, start_token])
    ids = _special_ids(tokenizer, padded=bool(forms))
    config = configs.write_config(found.architecture, model) | ids | configs.write_labels(labels)
    config |= {"architectures": [found.model_class.name], "dtype": "float32", STAMP: stamp}
    slots = tensors.slots(found.architecture, model, found.top, len(labels))
    if not found.model_class.modules:
        slots = {name.removeprefix(found.architecture.prefix): slot for name, slot in slots.items()}
    shards = _shards(slots, shard_bytes)
    small = vocabularies.tokenizer_files(tokenizer, model.context, start_token, forms, model.segment_rows > 1)
    if model.encoder_layers:
        start = Frame.of(tokenizer, weights.decoder_start).decoder_start
        config |= configs.write_decoder_start(start[:1]) | {"forced_eos_token_id": None}
        small["generation_config.json"] = (
            json.dumps(ids | configs.write_decoder_start(start), indent=2) + "\n"
        )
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
        _write_new(folder, stamp, contents())
    return found


def _labels(weights: Weights, found: Equivalent) -> tuple[str, ...]:
    for name in found.model_class.heads & configs.LABELLED:
        return weights.labels or configs.unnamed(len(weights.heads[name]["bias"]))
    return ()


def _special_ids(tokenizer: Tokenizer, padded: bool) -> dict[str, Any]:
    """A decoder's classifier skips the padding at a text's end, so the end token pads only where `forms` fix it."""
    end, specials = tokenizer.end_id, tokenizer.specials
    pad = specials.get("pad", end if padded else None)
    return {"bos_token_id": specials.get("cls", end), "eos_token_id": end, "pad_token_id": pad}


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


def _write_new(folder: epath.Path, stamp: str, contents: Iterator[tuple[str, str | bytes]]) -> None:
    """A claim lies in the folder meanwhile. It keeps other exports out, and lets this one go on after a kill."""
    claim = folder / f".unfinished-{stamp}"

    def require_empty() -> None:
        # A bucket may list the object that marks the folder itself.
        held = (
            [path for path in folder.iterdir() if path != claim and path.exists()] if folder.is_dir() else []
        )
        if held or (folder.exists() and not folder.is_dir()):
            raise UserError(
                f"{folder} is not an empty folder, and export overwrites nothing. Choose a new one."
            )

    if not (resumed := claim.exists()):
        require_empty()
        files.write_atomically(claim, "")
    written = []
    try:
        if not resumed:
            require_empty()  # again, since another export may have claimed it at the same moment
        for remnant in folder.glob(files.PARTIAL):
            remnant.unlink()
        for name, content in contents:
            written.append(folder / name)
            files.write_atomically(folder / name, content)
    except BaseException:
        for path in written if resumed else [*written, claim]:
            path.unlink(missing_ok=True)
        raise
    claim.unlink(missing_ok=True)
