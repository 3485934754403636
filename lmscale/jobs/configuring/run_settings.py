"""What can be set about any run, what more about pre-training, and the modern recipe's choices."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Annotated, Any, ClassVar, Literal

from lmscale.data.settings import DataSettings
from lmscale.errors import UserError, require_positive
from lmscale.evaluation.settings import EvalSettings
from lmscale.models.settings import ModelSettings
from lmscale.objectives.masking_settings import MaskingSettings
from lmscale.objectives.settings import ObjectiveSettings
from lmscale.parallel.mesh import MeshSettings
from lmscale.report.settings import ReportSettings
from lmscale.results import BUDGETS
from lmscale.training.settings import OptimizerSettings, TrainSettings


@dataclass(frozen=True)
class IsoflopSettings:
    budgets: Annotated[tuple[float, ...], "Training FLOPs; each budget is spent on several model sizes."] = ()
    sizes: Annotated[int, "Model sizes for each budget."] = 5
    spread: Annotated[float, "How many times larger each budget's largest model is than its smallest."] = 16.0
    tokens_per_param: Annotated[float, "The guess at the optimum that the sizes are centred on."] = 20.0

    def __post_init__(self) -> None:
        require_positive("isoflop", self, "tokens_per_param")
        if not all(1e9 <= budget <= 1e27 for budget in self.budgets):
            raise UserError(f"isoflop.budgets are FLOPs from 1e9 to 1e27, not {self.budgets}.")
        if not 3 <= self.sizes <= 20 or self.spread <= 1:
            raise UserError("An IsoFLOP curve needs isoflop.sizes from 3 to 20, and isoflop.spread above 1.")


@dataclass(frozen=True)
class TrainingSettings:
    """What the runs of every job that trains have in common."""

    LENGTHS: ClassVar[tuple[str, ...]] = BUDGETS  # the ways to say how long a run is

    seed: Annotated[int, "Decides the initial weights, the order of the data and dropout."] = 0
    train: TrainSettings = field(default_factory=TrainSettings)
    optimizer: OptimizerSettings = field(default_factory=OptimizerSettings)
    mesh: MeshSettings = field(default_factory=MeshSettings)
    report: ReportSettings = field(default_factory=ReportSettings)

    def __post_init__(self) -> None:
        if not 0 <= self.seed < 2**31:
            raise UserError(f"seed must be from 0 to {2**31 - 1}, not {self.seed}.")
        if sum(attrgetter(name)(self) is not None for name in self.LENGTHS) > 1:
            raise UserError(f"Give the run's length as only one of {', '.join(self.LENGTHS)}.")


@dataclass(frozen=True)
class RunSettings(TrainingSettings):
    recipe: Annotated[Literal["paper", "modern"], "The paper's architecture and optimizer, or today's."] = (
        "paper"
    )
    model: ModelSettings = field(default_factory=ModelSettings)
    objective: ObjectiveSettings = field(default_factory=ObjectiveSettings)
    data: DataSettings = field(default_factory=DataSettings)
    eval: EvalSettings = field(default_factory=EvalSettings)
    isoflop: IsoflopSettings = field(default_factory=IsoflopSettings)


MODERN = {
    "model.positions": "rotary",
    "model.norm": "rms",
    "model.qk_norm": True,
    "model.activation": "relu_squared",
    "model.bias": False,
    "model.tied": False,
    "model.init": "zero_outputs",
    "optimizer.name": "muon",
    "optimizer.beta1": 0.8,
    "optimizer.weight_decay": 0.01,
    "train.schedule": "linear",
    "train.final_rate": 0.0,
}


def modern_for_size(known: Mapping[str, Any]) -> dict[str, Any]:
    """What the modern recipe derives from the other settings, which `known` holds by dotted name."""
    width, layers = (
        known.get("model.width", ModelSettings.width),
        known.get("model.layers", ModelSettings.layers),
    )
    length = known.get("train.length") or known.get("model.context", ModelSettings.context)
    step_tokens = known.get("train.batch_size", TrainSettings.batch_size) * length
    # Accelerators are fastest with heads of 128, but a narrow model needs several heads.
    heads = {"model.head_width": 128 if width >= 768 else 64 if width >= 128 else 16}
    if known.get("optimizer.name") == "adamw":
        tuned_at = known.get("model.mup_base_width") or width
        return heads | {
            "optimizer.learning_rate": round(0.5 / max(tuned_at, 50), 6),
            "train.warmup_fraction": 0.05,
        }
    # Where only a share of the tokens is predicted, the gradient is noisier.
    masks = known.get("objective.name") in ("masked", "replaced")
    predicted = known.get("objective.masking.rate", MaskingSettings.rate) if masks else 1
    return heads | {
        # Muon takes care of the width. The layers' updates add up in the stream, so depth lowers the rate.
        "optimizer.learning_rate": round(0.05 * (abs(predicted) * 4 / max(layers, 4)) ** 0.5, 4),
        # With fewer tokens a step than this, five steps would cost over a tenth of the time.
        "optimizer.muon_steps": 5 if step_tokens >= 40 * width else 3,
        "train.warmup_steps": 0,
    }
