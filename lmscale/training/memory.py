"""How much memory a model needs on each device, from its settings alone."""

import math
from typing import NamedTuple

from jax.sharding import Mesh

from lmscale.errors import UserError
from lmscale.models.attention import query_block
from lmscale.models.settings import Execution, ModelSettings
from lmscale.objectives.cross_entropy import chunk_tokens
from lmscale.parallel.hardware import GIB
from lmscale.parallel.mesh import MeshShape, this_machine
from lmscale.scaling.accounting import Workload, block_matrix_params, count_params, reader_activations

# The rest is left for the estimate's error, the runtime and fragmentation.
USABLE_SHARE = 0.8


class Pass(NamedTuple):
    """What one device computes at once."""

    rows: int
    length: int
    flash: bool
    accumulating: bool
    remembered: int = 0  # tokens before each row
    step_rows: int = 0  # over all passes; each carries its memory to the next step


class Memory(NamedTuple):
    """Bytes on each device."""

    state: float  # weights and the optimizer's moments
    gradients: float  # with working copies of the weights
    activations: float

    @property
    def total(self) -> float:
        return sum(self)


def training_memory(
    model: ModelSettings,
    optimizer: str,
    shape: MeshShape,
    execution: Execution,
    one: Pass,
    workload: Workload | None = None,
) -> Memory:
    workload = workload or Workload.of(model)
    params = workload.trained_share * workload.params.total + workload.other_params
    matrices = (model.layers + (model.encoder_layers or 0)) * block_matrix_params(model)
    weight_pieces = shape.tensor * _dividing(model.width, shape.fsdp)
    moment_pieces = shape.tensor * _dividing(model.width, shape.fsdp, shape.data)
    moments = 2 * params - (min(matrices, params) if optimizer == "muon" else 0)
    state = 4 * (params + workload.frozen_params) / weight_pieces + 4 * moments / moment_pieces

    size = 2 if execution.precision == "bfloat16" else 4
    state += 2 * size * one.step_rows * one.remembered * model.layers * model.width  # the old and the new
    table = model.padded_vocab * model.width / shape.tensor
    gathered = (4 + size) * block_matrix_params(model) / shape.tensor if shape.fsdp > 1 else 0
    copies = size * matrices / weight_pieces if size == 2 or not execution.scan else 0
    gradients = (
        4 * params / weight_pieces
        + one.accumulating * 4 * params / moment_pieces
        + copies
        + gathered
        + 4 * table
    )

    if optimizer == "muon":
        gradients += 3 * size * math.ceil(model.layers / moment_pieces) * model.width * model.mlp_dim

    tokens = one.rows * one.length
    logits = (
        min(tokens, chunk_tokens(execution.platform, model.padded_vocab)) * model.padded_vocab / shape.tensor
    )
    stacks = [model, model.encoder] if model.encoder_layers else [model]
    per_token = workload.activations * sum(
        _bytes_per_token(stack, shape.tensor, execution, one) for stack in stacks
    )
    per_token += 1.5 * size * len(stacks) * reader_activations(model)
    return Memory(state, gradients, tokens * per_token + 2 * size * logits)


def _dividing(width: int, *axes: int) -> int:
    """How many ways a width is split: by as many of these mesh axes, in turn, as divide it."""
    pieces = 1
    for axis in axes:
        if width % (pieces * axis):
            break
        pieces *= axis
    return pieces


def _bytes_per_token(model: ModelSettings, tensor: int, execution: Execution, one: Pass) -> float:
    size = 2 if execution.precision == "bfloat16" else 4
    if model.is_lstm:  # A step keeps about a dozen float32 values for each cell, and the gates' gradients.
        layers = model.layers if execution.remat == "none" else 1
        return 2 * model.mlp_dim * (48 * layers + 8 * size)
    projected = (2 * model.width + 2 * model.num_kv_heads * model.head_dim) / tensor
    hidden = (1 + model.gated) * model.mlp_dim / tensor
    seen = min(one.length, (one.length + query_block(one.length)) / 2) if model.causal else one.length
    # Relative scores pass through a second array as large, and the memory has keys and values of its own.
    seen = (seen + one.remembered) * (2 if model.positions == "relative" else 1)
    projected += 3 * model.width * one.remembered / one.length
    keys = (0 if one.flash else seen) + (one.length if model.encoder_layers else 0)
    scores = (4 + size * bool(model.attention_dropout)) * keys * model.num_heads / tensor
    everything = size * (4 * model.width + (1 + model.qk_norm / 2) * projected + 2 * hidden) + scores
    kept = {
        "none": everything,
        "matmuls": size * (2 * model.width + projected + hidden),
        "full": size * model.width,
    }
    # A loop stores what unrolled code would fuse away. The layer at work also holds its gradients.
    looped = 1.6 if execution.scan and execution.remat == "none" else 1
    return (
        looped * model.layers * kept[execution.remat]
        + (1.5 if execution.remat == "none" else 2.5) * everything
    )


def require_inference_fits(name: str, model: ModelSettings, mesh: Mesh) -> None:
    needed = 4 * count_params(model).total / (mesh.shape["fsdp"] * mesh.shape["tensor"])
    available = this_machine().memory_bytes
    if needed > 0.9 * available:
        raise UserError(
            f"The weights of {name} need {needed / GIB:.1f} GiB on each device, which has "
            f"{available / GIB:.1f} GiB. Use more devices, or spread it further with mesh.fsdp."
        )
