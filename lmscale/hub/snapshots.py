"""Finds a Hugging Face model's files: in a folder, in the hub's cache, or by downloading them."""

from collections.abc import Callable, Sequence

from etils import epath

from lmscale import files
from lmscale.errors import UserError
from lmscale.hub import configs

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
VOCABULARIES = ("tokenizer.json", "vocab.txt")  # either will do
SMALL_FILES = (
    *("config.json", "generation_config.json", INDEX, *VOCABULARIES),
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
)


def download(name: str) -> epath.Path:
    """The folder of NAME or NAME@REVISION. The weights of a model that we cannot run are never fetched."""
    import huggingface_hub

    repository, _, revision = name.partition("@")

    def fetch(wanted: Sequence[str], revision: str, cached: bool = False) -> epath.Path:
        folder = huggingface_hub.snapshot_download(
            repository, revision=revision or None, allow_patterns=list(wanted), local_files_only=cached
        )
        return epath.Path(folder)

    # The cache comes first: it needs no network, and a name keeps meaning the same weights.
    try:
        folder = fetch(["config.json"], revision, cached=True)
        has_weights = all((folder / file).exists() for file in ("config.json", *_weight_names(folder)))
        if has_weights and any((folder / file).exists() for file in VOCABULARIES):
            return folder
    except huggingface_hub.errors.HFValidationError as error:
        raise UserError(f"There is no folder {name!r}, and that is not a hub name either.") from error
    except OSError:
        pass
    folder = _explaining(name, lambda: fetch(SMALL_FILES, revision))
    configs.read_folder(name, folder)
    # A snapshot's folder is named after its commit, so the weights match the config just read.
    weights = _weight_names(folder)
    return _explaining(name, lambda: fetch(weights, folder.name))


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
    if not names or not all(isinstance(shard, str) and not {"/", "\\"} & set(shard) for shard in names):
        raise UserError(f"{folder / INDEX} must have a weight_map that names files of its own folder.")
    return sorted(set(names))


def _explaining(name: str, fetch: Callable[[], epath.Path]) -> epath.Path:
    try:
        return fetch()
    except Exception as error:  # the hub's client lets its HTTP library's own errors through
        reason = (str(error).strip().splitlines() or [type(error).__name__])[0]
        raise UserError(
            f"There is no folder {name!r}, and the Hugging Face hub cannot supply a model of that name. "
            f"Check the spelling, the network and, for a gated model, HF_TOKEN. Its client said: {reason}"
        ) from error
