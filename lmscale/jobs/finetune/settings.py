"""What can be set about fine-tuning, and the defaults that follow from the model and the task."""

import dataclasses
from dataclasses import dataclass, field
from typing import Annotated

from lmscale import results
from lmscale.errors import UserError
from lmscale.finetuning.objective import Trained
from lmscale.finetuning.planning import refuse_corpus_settings
from lmscale.finetuning.settings import SHAPE_OPTIONS, TaskSettings
from lmscale.finetuning.tasks import Task, find_task
from lmscale.jobs.configuring.fields import Flat, flatten
from lmscale.jobs.configuring.run_settings import TrainingSettings
from lmscale.jobs.running.base_model import Base, find_base
from lmscale.models.settings import ModelSettings
from lmscale.results import BUDGETS

EPOCHS = 3
# At BERT-base's width. Those of the whole body fall with the width, as its updates add up over it.
RATES = {
    "all": 3e-5,
    "decoder": 6.25e-5,
    "scratch": 1e-4,
    "head": 1e-3,
    "mix": 1e-3,
    "adapters": 1e-3,
    "lora": 5e-4,
}
_ADDED = {"adapters": "adapter_width", "lora": "lora_rank"}  # the model's setting that each needs
BERT_RECIPE = {
    "train.schedule": "linear",
    "train.warmup_fraction": 0.1,
    "train.final_rate": 0.0,
    "optimizer.beta2": 0.999,
    "optimizer.epsilon": 1e-6,
    "optimizer.weight_decay": 0.01,
}


@dataclass(frozen=True)
class FinetuneSettings(TaskSettings, TrainingSettings):
    LENGTHS = ("epochs", *BUDGETS)

    base: Annotated[str, "The MODEL to start from."] = ""
    epochs: Annotated[
        float | None, "Passes over the examples; 3 by default. 0 scores and predicts with the model as it is."
    ] = None
    trained: Annotated[
        Trained, "Everything; the head; the head and a mix of frozen layers; Houlsby adapters; or LoRA."
    ] = "all"
    from_scratch: Annotated[bool, "Keep the base's shape and tokenizer, but start from random weights."] = (
        False
    )
    lm_weight: Annotated[float, "Weight of a decoder's auxiliary language-model loss; GPT-1 has 0.5."] = 0.0
    model: ModelSettings = field(default_factory=ModelSettings)

    def __post_init__(self) -> None:
        TaskSettings.__post_init__(self)
        TrainingSettings.__post_init__(self)
        refuse_corpus_settings(self.train)
        model, has_head = self.model, find_task(self.task).shape.head
        if (self.epochs or 0) < 0 or self.lm_weight < 0:
            raise UserError("epochs and lm_weight cannot be negative.")
        if not self.trains and (self.trained != "all" or self.from_scratch or self.lm_weight):
            raise UserError(
                "Nothing is trained here (epochs=0), so trained, from_scratch and lm_weight do not apply."
            )
        if self.from_scratch and self.trained != "all":
            raise UserError("from_scratch has nothing worth freezing: it needs trained=all.")
        frozen = self.trained in ("head", "mix")
        if frozen and not has_head:
            raise UserError("Generated text has no head to train: set trained to all, adapters or lora.")
        if self.trained == "mix" and model.encoder_layers:
            raise UserError("trained=mix is for a model with one stack of layers, not an encoder-decoder.")
        if self.lm_weight and (frozen or not has_head or not model.causal or model.encoder_layers):
            raise UserError(
                "lm_weight is for a decoder whose body is trained, on any task but generated text."
            )
        for trained, size in _ADDED.items():
            if self.trained == trained and not getattr(model, size):
                raise UserError(f"trained={trained} needs model.{size}.")

    @property
    def trains(self) -> bool:
        return self.epochs != 0


def defaults(known: Flat) -> Flat:
    base = find_base(known.get("base", ""))
    has_examples = known.get("files.train") or known.get("files.data_dir")
    has_length = any(known.get(name) for name in BUDGETS)
    only_scores = not has_examples and any(known.get(f"files.{name}") for name in ("dev", "test", "predict"))
    flat: Flat = (
        {} if has_length else {"epochs": 0 if only_scores and not _brings_examples(known, base) else EPOCHS}
    )
    before = _settings_of(base) if known.get("epochs", flat.get("epochs")) == 0 else {}
    task = find_task(known.get("task") or before.get("task") or TaskSettings.task)
    length = min(task.length or task.shape.length, known.get("model.context", base.model.context))
    flat |= {"task": task.name, "train.length": length}
    return base.defaults | BERT_RECIPE | _for_training(known, base.model) | flat | _inherited(before, task)


def _brings_examples(known: Flat, base: Base) -> bool:
    """Whether a published task is named that the base has not been fine-tuned on."""
    task = find_task(known.get("task", TaskSettings.task))
    return bool(task.files or task.generate) and _settings_of(base).get("task") != task.name


def _for_training(known: Flat, model: ModelSettings) -> Flat:
    trained = known.get("trained", "all")
    for way, size in _ADDED.items():
        if known.get(f"model.{size}") and not getattr(model, size) and trained != way:
            raise UserError(
                f"model.{size} is for trained={way}, but this is {trained}: set that, or leave it out."
            )
    kind = "decoder" if model.causal and trained == "all" else trained
    rate = RATES["scratch" if known.get("from_scratch") else kind] * (
        768 / known.get("model.width", model.width) if trained == "all" else 1
    )
    return {
        "optimizer.learning_rate": float(f"{rate:.3g}"),
        "model.dropout": model.dropout or 0.1,
        "model.attention_dropout": 0.0 if model.is_lstm else model.attention_dropout or 0.1,
        "model.adapter_width": model.adapter_width
        or (min(64, model.width // 4) if trained == "adapters" else None),
        "model.lora_rank": model.lora_rank or (8 if trained == "lora" else None),
    }


def _settings_of(base: Base) -> Flat:
    """If it is a run on a task."""
    folder = base.source.run_folder
    settings = flatten(results.read_versioned(folder / "config.json")["settings"]) if folder else {}
    return settings if "task" in settings else {}


def _inherited(before: Flat, task: Task) -> Flat:
    """A fine-tuned run that is only used reads its input as it did in training."""
    if not before or find_task(before["task"]).shape is not task.shape:
        return {}
    names = ["train.length", "train.precision", *SHAPE_OPTIONS]
    if find_task(before["task"]) is task:
        names += [
            "metric",
            "labels",
            *(f"columns.{own.name}" for own in dataclasses.fields(TaskSettings().columns)),
        ]
    return {name: before[name] for name in names if name in before}
