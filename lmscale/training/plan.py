"""How a run will be computed on a machine: mesh, precision, micro-batch and rematerialisation."""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass

from lmscale.errors import UserError
from lmscale.models.attention import flash_obstacle
from lmscale.models.settings import Execution, ModelSettings
from lmscale.parallel.mesh import Machine, MeshSettings, MeshShape, choose_shape
from lmscale.scaling.accounting import Workload, flops_per_token
from lmscale.training.memory import USABLE_SHARE, Memory, Pass, training_memory
from lmscale.training.schedule import Schedule, make_schedule
from lmscale.training.settings import TrainSettings

# Unrolled layers run faster, but take longer to compile the more there are.
DEEPEST_UNROLLED = 24
# Tokens per device and pass. With fewer, accelerators idle, and recomputing activations is the lesser evil.
ENOUGH_TOKENS = 4096
# More than this no longer fit a CPU's cache; on an accelerator they only take memory.
MOST_TOKENS = {"cpu": 2048, "gpu": 2**16, "tpu": 2**16}


@dataclass(frozen=True)
class Plan:
    model: ModelSettings
    workload: Workload
    schedule: Schedule
    machine: Machine
    shape: MeshShape
    execution: Execution
    micro_batch: int  # most rows per device and pass
    memory: Memory
    flash_obstacle: str | None

    @property
    def flops_per_token(self) -> float:
        return self.flops / self.schedule.tokens

    @property
    def flops(self) -> float:
        return self.flops_after(self.schedule.steps)

    def flops_after(self, step: int) -> float:
        return sum(
            steps * rows * length * self.workload.flops_per_token(length)
            for steps, rows, length in self.schedule.until(step)
        )

    def conventional_flops(self, flops: float) -> float:
        """With the masked half of causal attention counted too, as published MFUs have it."""
        full, masked = (
            flops_per_token(self.model, self.schedule.length, full_attention=full) for full in (True, False)
        )
        return flops * full / masked

    @property
    def needed_bytes(self) -> float:
        """On a CPU the heap, which is never trimmed, also holds a second step's work and a checkpoint's copy."""
        return self.memory.total * (2 if self.machine.platform == "cpu" else 1)

    @property
    def fits(self) -> bool:
        return self.needed_bytes <= USABLE_SHARE * self.machine.memory_bytes

    @property
    def filled_share(self) -> float:
        """Of the rows that the devices compute, those that are not padding."""
        computed = sum(steps * math.prod(self.layout(*size)) for steps, *size in self.schedule.phases)
        return self.schedule.rows_after(self.schedule.steps) / computed

    def layout(self, rows: int, length: int | None = None) -> tuple[int, int]:
        """Passes, and rows in each, for a batch of this many. Places that are left over hold padding."""
        per_device = math.ceil(rows / self.shape.batch_shards)
        passes = math.ceil(
            per_device / (self.micro_batch * max(1, self.schedule.length // length if length else 1))
        )
        return passes, math.ceil(per_device / passes) * self.shape.batch_shards


def make_plan(
    model: ModelSettings,
    train: TrainSettings,
    optimizer: str,
    mesh: MeshSettings,
    machine: Machine,
    workload: Workload | None = None,
) -> Plan:
    """The fastest plan that fits. If none does, the one that needs the least memory."""
    length = train.length or model.context
    if length > model.context:
        raise UserError(f"train.length ({length}) cannot exceed model.context ({model.context}).")
    workload = workload or Workload.of(model)
    schedule = make_schedule(train, length, workload.flops_per_token, workload.branches)
    shapes = [choose_shape(model, mesh, machine, train.batch_size)]
    shapes.append(choose_shape(model, mesh, machine, train.batch_size, weight_share=0))
    plans = []
    for shape in shapes:
        for plan in _candidates(model, workload, schedule, optimizer, shape, machine):
            if plan.fits:
                return plan
            plans.append(plan)
    return min(plans, key=lambda plan: plan.needed_bytes)


def _candidates(
    model: ModelSettings,
    workload: Workload,
    schedule: Schedule,
    optimizer: str,
    shape: MeshShape,
    machine: Machine,
) -> Iterator[Plan]:
    train, length = schedule.train, schedule.length
    base = Execution(
        machine.platform,
        train.precision or ("bfloat16" if machine.bfloat16 else "float32"),
        scan=model.layers > DEEPEST_UNROLLED if train.scan is None else train.scan,
        hopper=machine.hopper,
    )
    obstacle = flash_obstacle(
        base,
        length,
        model.head_dim,
        isolated=train.isolate_documents or workload.packed,
        dropout_rate=model.attention_dropout,
        relative=model.positions == "relative",
        masked=workload.masked or bool(model.window and not model.causal),
    )
    per_device = math.ceil(train.batch_size / shape.batch_shards)
    if train.micro_batch:
        sizes = [min(train.micro_batch, per_device)]
    else:
        sizes = _even_sizes(per_device, max(1, MOST_TOKENS[machine.platform] // length))
    remats = [train.remat] if train.remat else ["none", "matmuls", "full"]
    enough = min(sizes[0] * length, 0 if machine.platform == "cpu" else ENOUGH_TOKENS)
    choices = [(remat, rows) for remat in remats for rows in sizes]
    for remat, rows in sorted(choices, key=lambda choice: choice[1] * length < enough):
        execution = dataclasses.replace(base, remat=remat)  # type: ignore[arg-type]
        one = Pass(rows, length, not obstacle, rows < per_device, workload.remembered, per_device)
        memory = training_memory(model, optimizer, shape, execution, one, workload)
        yield Plan(model, workload, schedule, machine, shape, execution, rows, memory, obstacle)


def _even_sizes(rows: int, most: int) -> list[int]:
    """Micro-batches, largest first, that waste no more than 2% of a step on padding."""
    return [size for size in range(min(rows, most), 0, -1) if -rows % size <= 0.02 * rows]
