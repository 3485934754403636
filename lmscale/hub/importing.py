"""Reads a Hugging Face checkpoint as settings and parameters of the one transformer."""

import contextlib
import dataclasses
import hashlib
import logging
import os
import re
import tempfile
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import safetensors
from etils import epath
from flax import traverse_util

from lmscale import files
from lmscale.data.tokenizer import HubTokenizer
from lmscale.errors import UserError
from lmscale.hub import configs, snapshots, tensors, vocabularies
from lmscale.hub.architectures.table import Modules, heads_of
from lmscale.hub.configs import Description
from lmscale.models.weights import Weights

logger = logging.getLogger(__name__)

# Causal masks, rotary frequencies and counters that older versions of transformers saved but never learn.
BUFFERS = re.compile(
    r"(.*\.(attn|attention)\.(masked_)?bias|.*rotary_emb\.inv_freq|(.*\.)?(position_ids|version))"
)
FLOATS = ("F64", "F32", "F16", "BF16")
OLD_NAMES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}


class Stored(NamedTuple):
    """A tensor in an open file."""

    file: Any
    name: str

    def read(self) -> np.ndarray:
        return self.file.get_tensor(self.name)


@dataclass(frozen=True)
class Checkpoint:
    name: str
    description: Description
    tokenizer: HubTokenizer
    paths: Sequence[epath.Path]

    @property
    def start_ids(self) -> list[int]:
        """What its tokenizer puts before every prompt. Only a plain language model leaves that to it."""
        if self.description.model.encoder_layers or not self.description.model_class.predicts_text:
            return []
        encoding = self.tokenizer.backend.encode("a")
        return encoding.ids[: [*encoding.special_tokens_mask, 0].index(0)]

    def read_weights(self) -> Weights:
        _, _, model, labels, decoder_start = self.description
        with configs.naming(self.name), _open_tensors(self.paths) as stored:
            flat = _read_params(self.description, stored)
        digests = {path: hashlib.sha256(value.data).hexdigest() for path, value in flat.items()}
        params = traverse_util.unflatten_dict(flat, sep="/")
        heads = params.pop("heads", {})
        fingerprint = files.fingerprint([dataclasses.asdict(model), digests, labels, decoder_start])
        return Weights(model, params, model.vocab, "float32", fingerprint, heads, labels, decoder_start)


def open_checkpoint(name: str, folder: epath.Path) -> Checkpoint:
    """Checks the config, the tokenizer, and every tensor's name and shape."""
    description = configs.read_folder(name, folder)
    with configs.naming(name):
        tokenizer = vocabularies.read_tokenizer(folder, description.model.vocab)
        paths = snapshots.weight_files(folder)
        if not files.is_remote(folder):  # a bucket's files would have to be copied twice
            with _open_tensors(paths) as stored:
                _match(description, stored)
    return Checkpoint(name, description, tokenizer, paths)


@contextlib.contextmanager
def _open_tensors(paths: Sequence[epath.Path]) -> Iterator[dict[str, Stored]]:
    stored: dict[str, Stored] = {}
    with contextlib.ExitStack() as stack:
        for path in paths:
            local = os.fspath(path)
            if files.is_remote(path):  # safetensors maps its file into memory
                local = os.path.join(stack.enter_context(tempfile.TemporaryDirectory()), path.name)
                path.copy(local)
            try:
                file = stack.enter_context(safetensors.safe_open(local, "numpy"))
            except safetensors.SafetensorError as error:
                raise UserError(f"{path} is damaged ({error}). Copy or download it again.") from error
            own = {_modern(name): Stored(file, name) for name in file.keys()}  # noqa: SIM118
            _refuse("are in two shards", stored.keys() & own.keys())
            stored |= own
        yield stored


def _modern(name: str) -> str:
    return re.sub("|".join(OLD_NAMES), lambda old: OLD_NAMES[old[0]], name)


def _top(description: Description, names: Collection[str]) -> Modules:
    """The modules of its class, and any other head that it holds, as BERT's checkpoints hold the pooler."""
    architecture, model_class, model, *_ = description
    top = dict(model_class.modules)
    for spare in architecture.spare_heads:
        held = any(name.rpartition(".")[0] in spare for name in names)
        if held and not heads_of(spare) & heads_of(top):
            top |= spare
    if "masked" in heads_of(top) and architecture.masked_activation not in (None, model.activation):
        raise UserError(f"hidden_act must be {architecture.masked_activation}, as in its masked-token head.")
    return top


def _match(description: Description, stored: dict[str, Stored]) -> tuple[Modules, dict[str, tensors.Slot]]:
    """The modules on top of the body, and the place of each stored tensor, judged by the files' headers alone."""
    architecture, model_class, model, labels, _ = description
    if (layers := model.layers + (model.encoder_layers or 0)) > len(stored) and model.shared == "none":
        raise UserError(f"config.json has {layers} layers, but there are only {len(stored)} tensors.")
    bare = not any(name.startswith(architecture.prefix) for name in stored)
    outside = {*model_class.modules, *(name for spare in architecture.spare_heads for name in spare)}
    full = {
        name: architecture.prefix + name if bare and name.rpartition(".")[0] not in outside else name
        for name in stored
    }
    top = _top(description, full.values())
    slots = tensors.slots(architecture, model, top, len(labels))
    places = dict(slots)
    if model.tied:
        embedding = next(slot for slot in slots.values() if slot.paths == ("embedding",))
        places |= {f"{name}.weight": embedding for name in top if top[name].paths == "unembedding"}
    places |= {copy: places[name] for copy, name in architecture.copies.items() if name in places}

    # A tied tensor may be stored under any of its names, or all.
    found = {name: places[full[name]] for name in stored if full[name] in places}
    filled = set(map(id, found.values()))
    _refuse("are missing", [name for name, slot in slots.items() if id(slot) not in filled])
    idle = {*outside, *architecture.unused} - top.keys()
    unexpected = [
        name
        for name in stored.keys() - found.keys() - {*architecture.zeros}
        if not BUFFERS.fullmatch(name) and full[name].rpartition(".")[0] not in idle
    ]
    _refuse(f"are unexpected in a {model_class.name}", unexpected)
    for name, slot in found.items():
        header = stored[name].file.get_slice(stored[name].name)
        if header.get_dtype() not in FLOATS:
            raise UserError(f"{name} holds {header.get_dtype()}; quantised weights are not supported.")
        if (shape := tuple(header.get_shape())) != slot.shape:
            raise UserError(f"{name} has shape {shape}, but config.json implies {slot.shape}.")
    return top, found


def _read_params(description: Description, stored: dict[str, Stored]) -> tensors.FlatParams:
    top, slots = _match(description, stored)
    zeros = stored.keys() & description.architecture.zeros
    _refuse("must be zero, since lmscale has no such bias", [x for x in zeros if stored[x].read().any()])
    shapes = tensors.all_shapes(description.model, top, len(description.labels))
    params = {path: np.zeros(shape, np.float32) for path, shape in shapes.items()}
    first_names: dict[int, str] = {}
    for name in sorted(slots, key=lambda name: not name.endswith("decoder.bias")):
        slot = slots[name]
        first = first_names.setdefault(id(slot), name)
        if first == name:
            slot.put(params, stored[name].read())
        elif np.array_equal(stored[first].read(), stored[name].read()):
            continue
        elif first.endswith("decoder.bias"):  # as in the published ALBERT
            logger.warning("%s and %s differ. As in transformers, the first is used.", first, name)
        else:
            raise UserError(f"tie_word_embeddings is true, but {first} and {name} differ.")
    _refuse("hold NaN or infinity", [path for path, value in params.items() if not np.isfinite(value).all()])
    return params


def _refuse(fault: str, names: Collection[str]) -> None:
    if names:
        more = f" and {len(names) - 5} more" if len(names) > 5 else ""
        raise UserError(f"these tensors {fault}: {', '.join(sorted(names)[:5])}{more}.")
