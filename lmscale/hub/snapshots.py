"""Finds a Hugging Face model's files: in a folder, in the hub's cache, or by downloading them."""

from collections.abc import Sequence

from etils import epath

from lmscale import files
from lmscale.errors import UserError

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
SMALL_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", INDEX)


def find_folder(name: str) -> epath.Path:
    """The folder that describes the model. For a hub name, NAME or NAME@REVISION, no weights are fetched."""
    folder = epath.Path(name).expanduser()
    if name and folder.is_dir():
        return folder
    if name and folder.exists():
        raise UserError(f"{name} is a file. Give the folder that holds the model.")
    repository, _, revision = name.partition("@")
    return _snapshot(repository, revision or None, SMALL_FILES, needed=SMALL_FILES[:2])


def weight_files(name: str, folder: epath.Path) -> list[epath.Path]:
    """The safetensors files of the model that `find_folder(name)` found, downloaded if need be."""
    names = [WEIGHTS]
    if (folder / INDEX).exists() and not (folder / WEIGHTS).exists():
        names = sorted(set(files.read_json(folder / INDEX).get("weight_map", {}).values()))
        if not names or any("/" in shard or "\\" in shard for shard in names):
            raise UserError(f"{folder / INDEX} must have a weight_map that names files of its own folder.")
    if folder != epath.Path(name).expanduser():
        # A snapshot's folder is named after its commit, so the weights match the config already read.
        _snapshot(name.partition("@")[0], folder.name, names, needed=names)
    missing = [shard for shard in names if not (folder / shard).exists()]
    if missing == [WEIGHTS]:
        raise UserError(
            f"{name} has no {WEIGHTS}. Pickled weights (pytorch_model.bin) can run code and are never read: "
            "if you trust them, convert them with transformers' save_pretrained."
        )
    if missing:
        raise UserError(f"{name} lacks {', '.join(missing)}, which {INDEX} lists. Copy or download it again.")
    return [folder / shard for shard in names]


def _snapshot(
    repository: str, revision: str | None, wanted: Sequence[str], needed: Sequence[str]
) -> epath.Path:
    import huggingface_hub

    def fetch(cached: bool) -> epath.Path:
        return epath.Path(
            huggingface_hub.snapshot_download(
                repository, revision=revision, allow_patterns=list(wanted), local_files_only=cached
            )
        )

    # The cache comes first: it needs no network, and a name keeps meaning the same weights.
    try:
        folder = fetch(cached=True)
        if all((folder / file).exists() for file in needed):
            return folder
    except huggingface_hub.errors.HFValidationError as error:
        raise UserError(f"There is no folder {repository!r}, and that is not a hub name either.") from error
    except OSError:
        pass
    try:
        return fetch(cached=False)
    except Exception as error:  # the hub's client lets its HTTP library's own errors through
        reason = (str(error).strip().splitlines() or [type(error).__name__])[0]
        raise UserError(
            f"There is no folder {repository!r}, and the Hugging Face hub cannot supply a model of that name. "
            f"Check the spelling, the network and, for a gated model, HF_TOKEN. The hub's client said: {reason}"
        ) from error
