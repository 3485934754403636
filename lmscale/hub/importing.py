"""Reads a Hugging Face checkpoint as settings and parameters of the one transformer."""

import contextlib
import dataclasses
import hashlib
import os
import re
import tempfile
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import safetensors
from etils import epath
from flax import traverse_util

from lmscale import files
from lmscale.data.tokenizer import HubTokenizer
from lmscale.errors import UserError
from lmscale.hub import configs, snapshots, tensors
from lmscale.hub.architectures import Architecture
from lmscale.models.settings import ModelSettings
from lmscale.models.weights import Weights

# Causal masks, rotary frequencies and counters that older versions of transformers saved but never learn.
BUFFERS = re.compile(r"(.*\.(attn|attention)\.(masked_)?bias|.*rotary_emb\.inv_freq|(.*\.)?position_ids)")
FLOATS = ("F64", "F32", "F16", "BF16")


@dataclass(frozen=True)
class Checkpoint:
    name: str
    architecture: Architecture
    model: ModelSettings
    tokenizer: HubTokenizer
    paths: Sequence[epath.Path]

    @property
    def start_ids(self) -> list[int]:
        """What its tokenizer puts before every text."""
        encoding = self.tokenizer.backend.encode("a")
        return encoding.ids[: [*encoding.special_tokens_mask, 0].index(0)]

    def read_weights(self) -> Weights:
        with configs.naming(self.name), _open_tensors(self.paths) as stored:
            params = _read_params(self.model, _match(self.architecture, self.model, stored), stored)
        digests = {path: hashlib.sha256(value.data).hexdigest() for path, value in params.items()}
        return Weights(
            model=self.model,
            params=traverse_util.unflatten_dict(params, sep="/"),
            live_vocab=self.model.vocab,
            precision="float32",
            fingerprint=files.fingerprint([dataclasses.asdict(self.model), digests]),
        )


def open_checkpoint(name: str, folder: epath.Path) -> Checkpoint:
    """Checks the config, the tokenizer, and every tensor's name and shape."""
    architecture, model = configs.read_folder(name, folder)
    with configs.naming(name):
        tokenizer = HubTokenizer.from_pretrained(folder)
        if (options := folder / "tokenizer_config.json").exists():
            tokenizer.backend.encode_special_tokens = bool(
                files.read_json(options).get("split_special_tokens")
            )
        if tokenizer.vocab_size > model.vocab:
            raise UserError(
                f"its tokenizer has {tokenizer.vocab_size} ids but the model only {model.vocab} rows "
                "(vocab_size). They do not belong together."
            )
        paths = snapshots.weight_files(folder)
        if not files.is_remote(folder):  # a bucket's files would have to be copied twice
            with _open_tensors(paths) as stored:
                _match(architecture, model, stored)
    return Checkpoint(name, architecture, model, tokenizer, paths)


@contextlib.contextmanager
def _open_tensors(paths: Sequence[epath.Path]) -> Iterator[dict[str, Any]]:
    """Each tensor's name and the open file that holds it."""
    stored: dict[str, Any] = {}
    with contextlib.ExitStack() as stack:
        for path in paths:
            local = os.fspath(path)
            if "://" in local:  # safetensors maps its file into memory
                local = os.path.join(stack.enter_context(tempfile.TemporaryDirectory()), path.name)
                path.copy(local)
            try:
                file = stack.enter_context(safetensors.safe_open(local, "numpy"))
            except safetensors.SafetensorError as error:
                raise UserError(f"{path} is damaged ({error}). Copy or download it again.") from error
            _refuse("are in two shards", stored.keys() & set(file.keys()))
            stored |= dict.fromkeys(file.keys(), file)
        yield stored


def _match(
    architecture: Architecture, model: ModelSettings, stored: dict[str, Any]
) -> dict[str, tensors.Slot]:
    """The place of each stored tensor, judged by the files' headers alone."""
    if model.layers > len(stored):
        raise UserError(f"config.json has {model.layers} layers, but there are only {len(stored)} tensors.")
    if "lm_head.weight" in stored:  # transformers 5 can save every architecture's under this name
        architecture = dataclasses.replace(architecture, output="lm_head")
    slots = tensors.slots(architecture, model)
    output = f"{architecture.output}.weight"
    if not any(name.startswith(architecture.prefix) for name in stored):
        slots = {name.removeprefix(architecture.prefix): slot for name, slot in slots.items()}
    if model.tied and output in stored:  # a tied table may be stored under either name, or both
        embedding = next(name for name, slot in slots.items() if slot.paths == ("embedding",))
        slots[output] = slots.pop(embedding) if embedding not in stored else slots[embedding]

    _refuse("are missing", slots.keys() - stored.keys())
    _refuse("are unexpected", [name for name in stored.keys() - slots.keys() if not BUFFERS.fullmatch(name)])
    for name, slot in slots.items():
        header = stored[name].get_slice(name)
        if header.get_dtype() not in FLOATS:
            raise UserError(f"{name} holds {header.get_dtype()}; quantised weights are not supported.")
        if (shape := tuple(header.get_shape())) != slot.shape:
            raise UserError(f"{name} has shape {shape}, but config.json implies {slot.shape}.")
    return slots


def _read_params(
    model: ModelSettings, slots: dict[str, tensors.Slot], stored: dict[str, Any]
) -> tensors.FlatParams:
    tables = [name for name, slot in slots.items() if slot.paths == ("embedding",)]
    if len(tables) == 2 and not np.array_equal(*(stored[name].get_tensor(name) for name in tables)):
        raise UserError(f"tie_word_embeddings is true, but {' and '.join(tables)} differ. Set it to false.")
    params = {path: np.zeros(shape, np.float32) for path, shape in tensors.param_shapes(model).items()}
    for name, slot in slots.items():
        slot.put(params, stored[name].get_tensor(name))
    _refuse("hold NaN or infinity", [path for path, value in params.items() if not np.isfinite(value).all()])
    return params


def _refuse(fault: str, names: Collection[str]) -> None:
    if names:
        more = f" and {len(names) - 5} more" if len(names) > 5 else ""
        raise UserError(f"these tensors {fault}: {', '.join(sorted(names)[:5])}{more}.")
