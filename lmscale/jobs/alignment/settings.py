"""What can be set about every stage of alignment, and each stage's defaults."""

from dataclasses import dataclass, field
from typing import Annotated

from lmscale.alignment import recipes
from lmscale.alignment.settings import RecordSettings, SampleSettings
from lmscale.errors import UserError, require_positive
from lmscale.evaluation.settings import EvalSettings
from lmscale.finetuning.planning import refuse_corpus_settings
from lmscale.jobs.configuring.fields import Flat, flatten
from lmscale.jobs.configuring.run_settings import TrainingSettings
from lmscale.jobs.running.base_model import find_base
from lmscale.models.settings import ModelSettings
from lmscale.results import BUDGETS


@dataclass(frozen=True)
class AlignmentSettings(TrainingSettings):
    LENGTHS = ("epochs", *BUDGETS)

    base: Annotated[str | None, "The MODEL to start from; None for a tiny random one that reads bytes."] = ""
    start_token: Annotated[
        bool | None, "Put the start token before every prompt; by default, if the model is used to it."
    ] = None
    model: ModelSettings = field(default_factory=ModelSettings)
    data: RecordSettings = field(default_factory=RecordSettings)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive("config", self, self.LENGTHS[0])  # `train` checks the others
        refuse_corpus_settings(self.train)
        if self.train.length:
            raise UserError(
                "train.length follows from the records: leave it out. The limit is the model's context."
            )


@dataclass(frozen=True)
class PolicyFiles:
    task: Annotated[
        str | None,
        "FILE.py:NAME of a function that gives the true task_score of answers to held-out prompts.",
    ] = None


@dataclass(frozen=True)
class PolicySettings(AlignmentSettings):
    files: PolicyFiles = field(default_factory=PolicyFiles)
    sample: SampleSettings = field(default_factory=SampleSettings)
    eval: EvalSettings = field(default_factory=EvalSettings)

    @property
    def task(self) -> str | None:
        return self.files.task or ("builtin" if self.data.source == "builtin" else None)


def stage_defaults(stage: str, known: Flat) -> Flat:
    usual = {"optimizer.weight_decay": 0.0, "model.dropout": 0.0, "model.attention_dropout": 0.0}
    usual |= recipes.PAPER[stage]
    if known.get("base", "") is None:
        context = 32 if known.get("data.source") == "builtin" else 1024
        return usual | flatten({"model": recipes.TINY_MODEL | {"context": context, "dropout": 0.0}})
    usual = find_base(known.get("base", "")).defaults | usual
    if (usual | known)["model.lora_rank"]:
        usual["optimizer.learning_rate"] *= recipes.LORA_RATE
    return usual
