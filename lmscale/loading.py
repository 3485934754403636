"""What MODEL means everywhere: one of our runs, a Hugging Face folder or a hub name."""

import dataclasses
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Literal

from etils import epath
from jax.sharding import Mesh

from lmscale import files, results
from lmscale.data.tokenizer import Tokenizer, load_tokenizer
from lmscale.encoder import Encoder
from lmscale.errors import UserError
from lmscale.evaluation.model import Model
from lmscale.finetuning.tasks import find_task
from lmscale.finetuning.template import Template
from lmscale.hub import importing, snapshots
from lmscale.hub.configs import TASK_HEADS
from lmscale.models.settings import ModelSettings
from lmscale.models.weights import Weights

if TYPE_CHECKING:
    from lmscale.word_vectors.vectors import WordVectors

Precision = Literal["float32", "bfloat16"]

# The jobs whose runs are no transformer, and what to do with them instead.
OTHER_RUNS = {
    "word_vectors": "holds word vectors, which only lmscale.load reads; its vectors.bin and vectors.txt are in "
    "word2vec's formats",
    "kagnet": "is a KagNet run, which holds no language model. Its answers are in predictions/",
}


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
    job: str | None = None  # that trained a run
    has_task: bool = False  # it has a task's head, as far as is known without reading the weights
    both_orders: bool = False  # its head reads the sum of a pair's states in both orders

    @property
    def template(self) -> Template:
        """How its heads expect a text or a pair."""
        template = Template(self.model, self.tokenizer, self.model.context)
        imported_decoder = self.model.causal and not self.run_folder
        return dataclasses.replace(template, as_imported=True) if imported_decoder else template

    def require_language_model(self, weights: Weights | None = None) -> None:
        if not self.model.causal:
            raise UserError(
                f"{self.origin} is an encoder: it reads whole texts, and neither scores nor generates them. "
                "Fine-tune it with configs/finetune.py, or use fill_mask, embed or classify after lmscale.load."
            )
        if self.has_task or (weights and weights.heads.keys() & TASK_HEADS):
            raise UserError(
                f"{self.origin} was trained for a task's head and is no language model. Score it with "
                "configs/finetune.py and --config.epochs=0, or name the model that it started from."
            )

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
        """As a language model."""
        self.require_language_model()
        start_token = self.uses_start_token(start_token)
        weights = self._read_in(precision, mesh)
        self.require_language_model(weights)
        return Model(weights, self.tokenizer, mesh, start_token=start_token, batch_tokens=batch_tokens)

    def load_encoder(self, *, precision: Precision | None = None, batch_tokens: int | None = None) -> Encoder:
        """As something that reads whole texts: an encoder, or any model with a task's head."""
        if self.job == "reward":
            raise UserError(f"{self.origin} is a reward model. Give it to configs/ppo.py, or export it.")
        return Encoder(self._read_in(precision, None), self.template, self.both_orders, batch_tokens)

    def _read_in(self, precision: Precision | None, mesh: Mesh | None) -> Weights:
        if precision not in (None, "float32", "bfloat16"):
            raise UserError(f"precision must be float32 or bfloat16, not {precision!r}.")
        return dataclasses.replace(self.read_weights(mesh), precision=precision or self.precision)


def load(
    model: epath.PathLike,
    *,
    precision: Precision | None = None,
    start_token: bool | None = None,
    mesh: Mesh | None = None,
    batch_tokens: int | None = None,
) -> "Model | Encoder | WordVectors":
    """A run's folder, a Hugging Face folder or a hub name, as a language model, an encoder or word vectors.

    By default a run computes in the precision that it was trained in and keeps its `eval.start_token`;
    an import computes in true float32. Without a `mesh`, the model lies on one device.
    """
    origin, folder = _locate(model)
    if _job_of(folder) == "word_vectors":
        from lmscale.word_vectors.runs import load_vectors

        options = {"precision": precision, "start_token": start_token, "batch_tokens": batch_tokens}
        _refuse_options(f"the word vectors of {origin}", mesh=mesh, **options)
        return load_vectors(folder)
    source = _source(origin, folder)
    if source.model.causal and not source.has_task:
        return source.load(precision=precision, start_token=start_token, mesh=mesh, batch_tokens=batch_tokens)
    _refuse_options(f"{origin}, which is no language model", start_token=start_token, mesh=mesh)
    return source.load_encoder(precision=precision, batch_tokens=batch_tokens)


def _refuse_options(what: str, **options: Any) -> None:
    if given := [name for name, value in options.items() if value is not None]:
        raise UserError(f"Leave out {' and '.join(given)} for {what}.")


def find_model(model: epath.PathLike) -> Source:
    """Downloads what is missing, and raises every error that can show without reading the weights."""
    return _source(*_locate(model))


def _source(origin: str, folder: epath.Path) -> Source:
    job = _job_of(folder)
    if job in OTHER_RUNS:
        raise UserError(f"{folder} {OTHER_RUNS[job]}.")
    return _run(folder, job) if job else _imported(origin, folder)


def _locate(model: epath.PathLike) -> tuple[str, epath.Path]:
    """Its origin, and the folder that holds its config.json."""
    name = os.fspath(model).strip()
    if not name:
        raise UserError(
            "Name a model, as in FILE.py:MODEL: a run's folder, a Hugging Face folder or a hub name."
        )
    if name.startswith("gs://") and not find_spec("gcsfs"):
        raise UserError(f"Reading {name} needs gcsfs: pip install 'lmscale[gcs]'.")
    folder = epath.Path(name).expanduser()
    if not folder.exists():
        return name, snapshots.download(name)
    if not folder.is_dir():
        raise UserError(f"{name} is a file. Give the folder that holds the model.")
    folder = _absolute(folder)
    if (folder / "config.json").exists():
        return str(folder), folder
    runs = sorted(path.parent for path in folder.glob("*/config.json") if _job_of(path.parent))
    if len(runs) == 1:
        return str(runs[0]), runs[0]
    if runs:
        raise UserError(f"{name} holds {len(runs)} runs. Name one: {', '.join(map(str, runs))}.")
    if _job_of(run := folder.parent.parent if folder.name.isdigit() else folder.parent):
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


def _job_of(folder: epath.Path) -> str | None:
    """None unless the folder is one of our runs."""
    config = files.read_json(folder / "config.json") if (folder / "config.json").exists() else None
    is_run = isinstance(config, dict) and {"format", "settings"} <= config.keys()
    return config.get("job", "pretrain") if config and is_run else None


def _run(folder: epath.Path, job: str) -> Source:
    from lmscale.training import checkpoints  # Orbax takes a second to import

    config = results.read_versioned(folder / "config.json")
    settings = config["settings"]
    if not checkpoints.saved_steps(folder / "checkpoints"):
        raise UserError(f"{folder} has no checkpoint yet.")
    tokenizer = load_tokenizer(folder / "tokenizer")
    start_id = tokenizer.end_id if settings.get("eval", {}).get("start_token") else None
    base = _base_of(folder, config["base"]["origin"]) if config.get("base") else None
    model = ModelSettings(**settings["model"])
    task = find_task(settings["task"]) if "task" in settings else None
    both_orders = settings.get("both_orders")
    if both_orders is None:
        both_orders = bool(task and task.symmetric and model.causal and not model.encoder_layers)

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
        model=model,
        tokenizer=tokenizer,
        precision=settings["train"]["precision"],
        start_ids=[] if start_id is None else [start_id],
        read_weights=read_weights,
        run_folder=folder,
        job=job,
        has_task=bool(config.get("labels") or (task and task.shape.head)),
        both_orders=both_orders,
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
    return Source(
        origin=origin,
        model=found.description.model,
        tokenizer=found.tokenizer,
        precision="float32",
        start_ids=found.start_ids,
        read_weights=lambda _: found.read_weights(),
        has_task=bool(found.description.model_class.heads & TASK_HEADS),
    )
