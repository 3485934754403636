"""How long a run is, and how its weights are updated."""

from dataclasses import dataclass
from typing import Annotated, Literal

from lmscale.errors import UserError, require_positive


@dataclass(frozen=True)
class TrainSettings:
    steps: Annotated[int | None, "Length of the run in updates. Give this, `tokens` or `flops`."] = None
    tokens: Annotated[int | None, "Length of the run in tokens, rounded up to a whole step."] = None
    flops: Annotated[float | None, "Length of the run in training FLOPs, rounded up to a whole step."] = None
    batch_size: Annotated[int, "Sequences per update, over all devices."] = 32
    length: Annotated[int | None, "Tokens per sequence; the model's context by default."] = None
    short_length: Annotated[int | None, "A shorter length to start with, as BERT does."] = None
    short_fraction: Annotated[float, "Share of the steps that are taken at `short_length`."] = 0.0
    ramp_from: Annotated[int | None, "Batch size to start from."] = None
    ramp_fraction: Annotated[float, "Share of the tokens over which the batch grows to full size."] = 0.0
    schedule: Annotated[
        Literal["cosine", "linear", "wsd", "inverse_sqrt"],
        "How the rate falls; `wsd` holds the peak, then falls linearly.",
    ] = "cosine"
    warmup_steps: Annotated[int | None, "Updates over which the rate rises to its peak."] = None
    warmup_fraction: Annotated[
        float, "The same as a share of the tokens, if `warmup_steps` is not given."
    ] = 0.01
    decay_end: Annotated[float, "Share of the tokens at which cosine or linear decay reaches its floor."] = (
        1.0
    )
    cooldown_fraction: Annotated[float, "Share of the tokens over which `wsd` falls."] = 0.2
    final_rate: Annotated[float, "The floor, as a share of the peak rate."] = 0.1
    isolate_documents: Annotated[bool, "Keep attention within each document of a packed sequence."] = False
    precision: Annotated[
        Literal["float32", "bfloat16"] | None, "Of activations; bfloat16 on accelerators by default."
    ] = None
    micro_batch: Annotated[int | None, "Most sequences per device and pass; by default what fits."] = None
    remat: Annotated[
        Literal["none", "matmuls", "full"] | None,
        "What the backward pass recomputes; by default as little as fits.",
    ] = None
    scan: Annotated[bool | None, "Compile one layer and loop over it; by default for deep models."] = None
    log_every: Annotated[int, "Steps between lines of metrics.jsonl."] = 10
    validate_every: Annotated[int | None, "Steps between validations; by default up to ten a run."] = None
    validation_tokens: Annotated[int, "Most tokens that a validation scores."] = 2**22
    checkpoint_every: Annotated[int | None, "Steps between checkpoints; by default every ten minutes."] = None
    keep_checkpoints: Annotated[int, "How many of the latest checkpoints to keep."] = 1

    def __post_init__(self) -> None:
        require_positive(
            "train",
            self,
            "steps tokens flops batch_size length short_length ramp_from decay_end cooldown_fraction micro_batch "
            "log_every validate_every validation_tokens checkpoint_every keep_checkpoints",
        )
        shares = "short_fraction ramp_fraction warmup_fraction decay_end cooldown_fraction final_rate"
        for name in shares.split():
            if not 0 <= getattr(self, name) <= 1:
                raise UserError(f"train.{name} is a share from 0 to 1, not {getattr(self, name)}.")
        if self.warmup_steps is not None and self.warmup_steps < 0:
            raise UserError(f"train.warmup_steps cannot be negative: {self.warmup_steps}.")


@dataclass(frozen=True)
class OptimizerSettings:
    name: Annotated[
        Literal["adamw", "muon", "lamb"], "`muon` updates the blocks' matrices and leaves the rest to Adam."
    ] = "adamw"
    learning_rate: Annotated[
        float, "Peak rate. Under Muon it is the matrices', and the others follow it."
    ] = 6e-4
    beta1: Annotated[float, "Adam's decay of the mean gradient."] = 0.9
    beta2: Annotated[float, "Adam's decay of the mean squared gradient."] = 0.95
    epsilon: Annotated[float, "Added to Adam's denominator."] = 1e-8
    momentum: Annotated[float, "Muon's Nesterov momentum."] = 0.95
    muon_steps: Annotated[int, "Newton-Schulz steps that orthogonalise an update: 5, or 3 to save time."] = 5
    weight_decay: Annotated[float, "Decoupled decay of matrices, per unit of learning rate."] = 0.1
    clip_norm: Annotated[float | None, "Largest global gradient norm; None for no clipping."] = 1.0
    embedding_rate: Annotated[float, "Under Muon: the embeddings' rate over `learning_rate`."] = 4.0
    output_rate: Annotated[
        float, "Under Muon: the output layer's rate over `learning_rate`, times the width."
    ] = 50.0
    vector_rate: Annotated[float, "Under Muon: the rate of norms and biases over `learning_rate`."] = 1.0

    def __post_init__(self) -> None:
        require_positive(
            "optimizer", self, "learning_rate epsilon clip_norm embedding_rate output_rate vector_rate"
        )
        for name in ("beta1", "beta2", "momentum"):
            if not 0 <= getattr(self, name) < 1:
                raise UserError(
                    f"optimizer.{name} must be at least 0 and below 1, not {getattr(self, name)}."
                )
        if self.muon_steps not in (3, 5):
            raise UserError(f"optimizer.muon_steps must be 3 or 5, not {self.muon_steps}.")
        if self.weight_decay < 0:
            raise UserError(f"optimizer.weight_decay cannot be negative: {self.weight_decay}.")
