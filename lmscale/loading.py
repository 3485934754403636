"""What MODEL means everywhere: one of our runs, a Hugging Face folder or a hub name."""

import dataclasses
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from etils import epath
from jax.sharding import Mesh

from lmscale import files, results
from lmscale.data.tokenizer import Tokenizer, load_tokenizer
from lmscale.errors import UserError
from lmscale.evaluation.model import Model
from lmscale.hub import importing, snapshots
from lmscale.models.settings import ModelSettings
from lmscale.models.weights import Weights

Precision = Literal["float32", "bfloat16"]


@dataclass(frozen=True)
class Source:
    """A model that has been found and checked, but whose weights are not yet in memory."""

    origin: str  # an absolute folder or a hub name
    model: ModelSettings
    tokenizer: Tokenizer
    precision: Precision
    start_ids: Sequence[int]  # what its prompts usually begin with
    read_weights: Callable[[Mesh | None], Weights]
    run_folder: epath.Path | None = None

    def uses_start_token(self, asked: bool | None) -> bool:
        """What was asked for, or else the model's habit."""
        if asked is not False and self.start_ids and list(self.start_ids) != [self.tokenizer.end_id]:
            raise UserError(
                f"The tokenizer of {self.origin} starts every text with the ids {self.start_ids}, but "
                f"lmscale can start one only with the end-of-text token, {self.tokenizer.end_id}. Set "
                "start_token to False to use the model with none, which may lower its scores."
            )
        return bool(self.start_ids) if asked is None else asked

    def load(
        self,
        *,
        precision: Precision | None = None,
        start_token: bool | None = None,
        mesh: Mesh | None = None,
        batch_tokens: int | None = None,
    ) -> Model:
        if precision not in (None, "float32", "bfloat16"):
            raise UserError(f"precision must be float32 or bfloat16, not {precision!r}.")
        start_token = self.uses_start_token(start_token)
        weights = dataclasses.replace(self.read_weights(mesh), precision=precision or self.precision)
        return Model(weights, self.tokenizer, mesh, start_token=start_token, batch_tokens=batch_tokens)


def load(
    model: epath.PathLike,
    *,
    precision: Precision | None = None,
    start_token: bool | None = None,
    mesh: Mesh | None = None,
    batch_tokens: int | None = None,
) -> Model:
    """A run's folder, a Hugging Face folder or a hub name, ready to score and generate text.

    By default a run computes in the precision that it was trained in and keeps its `eval.start_token`;
    an import computes in true float32. Without a `mesh`, the model lies on one device.
    """
    source = find_model(model)
    return source.load(precision=precision, start_token=start_token, mesh=mesh, batch_tokens=batch_tokens)


def find_model(model: epath.PathLike) -> Source:
    """Downloads what is missing, and raises every error that can show without reading the weights."""
    name = os.fspath(model).strip()
    if not name:
        raise UserError(
            "Name a model, as in FILE.py:MODEL: a run's folder, a Hugging Face folder or a hub name."
        )
    folder = epath.Path(name).expanduser()
    if not folder.exists():
        return _imported(name, snapshots.download(name))
    if not folder.is_dir():
        raise UserError(f"{name} is a file. Give the folder that holds the model.")
    folder = _absolute(folder)
    if _is_run(folder):
        return _run(folder)
    if (folder / "config.json").exists():
        return _imported(str(folder), folder)
    runs = sorted(path.parent for path in folder.glob("*/config.json") if _is_run(path.parent))
    if len(runs) == 1:
        return _run(runs[0])
    if runs:
        raise UserError(f"{name} holds {len(runs)} runs. Name one: {', '.join(map(str, runs))}.")
    if _is_run(run := folder.parent.parent if folder.name.isdigit() else folder.parent):
        raise UserError(
            f"{name} is a part of a run. Give the run's folder, {run}, for its latest checkpoint."
        )
    raise UserError(f"{name} holds no model: it has no config.json, and none of its folders is a run.")


def short_names(origin: str) -> Iterator[str]:
    """Folder names for a model, shortest first: gpt2, openai-community-gpt2, and last a unique one."""
    parts = [re.sub(r"[^\w.@=,+-]", "_", part).lstrip(".")[-80:] for part in origin.split("/")]
    parts = [part for part in parts if part] or ["model"]
    yield from ("-".join(parts[-count:]) for count in (1, 2))
    yield f"{parts[-1]}-{files.fingerprint(origin)[:8]}"


def _absolute(path: epath.Path) -> epath.Path:
    return path if files.is_remote(path) else path.resolve()


def _is_run(folder: epath.Path) -> bool:
    if not (folder / "config.json").exists():
        return False
    config = files.read_json(folder / "config.json")
    return isinstance(config, dict) and {"format", "settings"} <= config.keys()


def _run(folder: epath.Path) -> Source:
    from lmscale.training import checkpoints  # Orbax takes a second to import

    config = results.read_versioned(folder / "config.json")
    settings = config["settings"]
    if not checkpoints.saved_steps(folder / "checkpoints"):
        raise UserError(f"{folder} has no checkpoint yet.")
    tokenizer = load_tokenizer(folder / "tokenizer")
    start_id = tokenizer.end_id if settings.get("eval", {}).get("start_token") else None
    base = _base_of(folder, config["base"]["origin"]) if config.get("base") else None

    def read_weights(mesh: Mesh | None) -> Weights:
        frozen = base.read_weights(mesh) if base else None
        if base and frozen and checkpoints.checksum(frozen.params) != config["base"]["checksum"]:
            raise UserError(
                f"{folder} holds only what it trained on top of {base.origin}, whose weights have changed since. "
                "Restore that model."
            )
        return checkpoints.load_run(folder, mesh, frozen)

    return Source(
        origin=str(folder),
        model=ModelSettings(**settings["model"]),
        tokenizer=tokenizer,
        precision=settings["train"]["precision"],
        start_ids=[] if start_id is None else [start_id],
        read_weights=read_weights,
        run_folder=folder,
    )


def _base_of(folder: epath.Path, origin: str) -> Source:
    """A run's base may have moved with it, as the stages of a chain do."""
    beside = folder.parent / epath.Path(origin).name
    moved = origin.startswith("/") and not epath.Path(origin).exists() and beside.exists()
    try:
        return find_model(beside if moved else origin)
    except UserError as error:
        raise UserError(
            f"{folder} holds only what it trained on top of {origin}, which is needed too: {error} "
            "If it has moved, put it beside the run."
        ) from error


def _imported(origin: str, folder: epath.Path) -> Source:
    found = importing.open_checkpoint(origin, folder)
    model = found.description.model
    return Source(origin, model, found.tokenizer, "float32", found.start_ids, lambda _: found.read_weights())
