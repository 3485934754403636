"""What can be set about a KagNet run."""

from dataclasses import dataclass, field
from typing import Annotated

from lmscale.errors import UserError, require_positive
from lmscale.finetuning.settings import TaskSettings
from lmscale.finetuning.shapes.choice import Choice
from lmscale.finetuning.tasks import find_task
from lmscale.jobs.configuring.fields import Flat
from lmscale.jobs.configuring.run_settings import TrainingSettings
from lmscale.kagnet import builtin
from lmscale.kagnet.settings import GraphFileSettings, GraphSettings, NetworkSettings

EPOCHS = 10
_TRAIN = (
    "steps batch_size length micro_batch schedule warmup_steps warmup_fraction decay_end cooldown_fraction "
    "final_rate log_every validate_every checkpoint_every keep_checkpoints"
)
_OPTIMIZER = "learning_rate beta1 beta2 epsilon weight_decay clip_norm"
_SHARED = {
    *(f"train.{name}" for name in _TRAIN.split()),
    *(f"optimizer.{name}" for name in _OPTIMIZER.split()),
}


@dataclass(frozen=True)
class KagNetSettings(TaskSettings, TrainingSettings):
    LENGTHS = ("epochs", "train.steps")

    task: Annotated[str, "commonsenseqa, choice for your own files, or the built-in graph_only."] = (
        "commonsenseqa"
    )
    files: GraphFileSettings = field(default_factory=GraphFileSettings)
    base: Annotated[str, "The MODEL that reads each question with a candidate. It stays frozen."] = ""
    epochs: Annotated[float | None, "Passes over the questions; 10 by default."] = None
    use_graph: Annotated[bool, "False scores candidates from the encoder's vector alone."] = True
    graph: GraphSettings = field(default_factory=GraphSettings)
    network: NetworkSettings = field(default_factory=NetworkSettings)

    def __post_init__(self) -> None:
        TaskSettings.__post_init__(self)
        TrainingSettings.__post_init__(self)
        require_positive("config", self, "epochs")
        if self.task == builtin.NAME:
            if self.files != GraphFileSettings():
                raise UserError(f"The task {builtin.NAME} brings its own files. For yours, set task=choice.")
            return
        if find_task(self.task).shape is not Choice:
            raise UserError(f"KagNet answers multiple-choice questions, and the task {self.task} has none.")
        if not self.base:
            raise UserError("Name the encoder, as in --config=configs/kagnet.py:distilbert-base-uncased.")
        if self.use_graph and not self.files.graph:
            raise UserError("Give --config.files.graph: ConceptNet's dump, or your own triples.")


def defaults(known: Flat) -> Flat:
    """Only here is it known which settings were given, so those that would do nothing are refused here."""
    for name in known:
        if name.startswith(("train.", "optimizer.", "mesh.")) and name not in _SHARED:
            raise UserError(f"{name} does not apply to KagNet: leave it out.")
    return {
        "task": "choice" if known.get("files.train") else KagNetSettings.task,
        "optimizer.learning_rate": 1e-3,
        "optimizer.beta2": 0.999,
        "optimizer.weight_decay": 0.01,
        "train.schedule": "linear",
        "train.warmup_fraction": 0.05,
        "train.final_rate": 0.0,
    }
