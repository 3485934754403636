"""Finds a Hugging Face model's files: in a folder, in the hub's cache, or by downloading them."""

import dataclasses
import re

from etils import epath

from lmscale import files
from lmscale.data.downloads import DownloadError, Repository
from lmscale.errors import UserError
from lmscale.hub import configs

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
ALWAYS_READ = (
    *("config.json", "tokenizer.json", "tokenizer_config.json"),
    *("special_tokens_map.json", "added_tokens.json"),
)
SOMETIMES_READ = ("vocab.txt", "generation_config.json", INDEX)
_SHARD = re.compile(r"[^/\\*?[]+\.safetensors")


def download(name: str) -> epath.Path:
    """The folder of NAME or NAME@REVISION. The weights of a model that we cannot run are never fetched."""
    model, _, revision = name.partition("@")
    repository = Repository(model, revision=revision or None)
    # The cache comes first: it needs no network, and a name keeps meaning the same weights.
    if (folder := repository.cached()) and _is_whole(name, repository, folder):
        return folder
    try:
        folder = repository.download([*ALWAYS_READ, *SOMETIMES_READ])
        configs.read_folder(name, folder)
        # From the same commit, so that the weights match the config just read.
        return dataclasses.replace(repository, revision=folder.name).download(_weight_names(folder))
    except DownloadError as error:
        raise UserError(
            f"There is no folder {name!r}, and no such model can be downloaded: {error}"
        ) from error


def _is_whole(name: str, repository: Repository, folder: epath.Path) -> bool:
    """transformers fetches only the files that it needs. One of ours that is missing would become a default."""
    if repository.lacking(folder, ALWAYS_READ):
        return False
    needed = {
        "vocab.txt": not (folder / "tokenizer.json").exists(),
        "generation_config.json": configs.read_folder(name, folder).model.encoder_layers,
        INDEX: not (folder / WEIGHTS).exists(),
    }
    small = [file for file in SOMETIMES_READ if needed[file]]
    return not (repository.lacking(folder, small) or repository.lacking(folder, _weight_names(folder)))


def weight_files(folder: epath.Path) -> list[epath.Path]:
    names = _weight_names(folder)
    missing = [shard for shard in names if not (folder / shard).exists()]
    if missing == [WEIGHTS]:
        raise UserError(
            f"it has no {WEIGHTS}. Pickled weights (pytorch_model.bin) can run code and are never read: "
            "if you trust them, convert them with transformers' save_pretrained."
        )
    if missing:
        raise UserError(f"it lacks {', '.join(missing)}, which {INDEX} lists. Copy or download it again.")
    return [folder / shard for shard in names]


def _weight_names(folder: epath.Path) -> list[str]:
    if (folder / WEIGHTS).exists() or not (folder / INDEX).exists():
        return [WEIGHTS]
    index = files.read_json(folder / INDEX)
    weight_map = index.get("weight_map") if isinstance(index, dict) else None
    names = list(weight_map.values()) if isinstance(weight_map, dict) else []
    if not names or not all(_SHARD.fullmatch(str(shard)) for shard in names):
        raise UserError(
            f"{folder / INDEX} must have a weight_map that names safetensors files of its own folder."
        )
    return sorted(set(names))
