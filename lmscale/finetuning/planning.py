"""The plan of a run whose steps are packed examples."""

import math
from collections.abc import Sequence
from dataclasses import replace

from lmscale.errors import UserError
from lmscale.finetuning.packing import Example, Packing, length_unit
from lmscale.models.settings import Execution, ModelSettings
from lmscale.parallel.mesh import Machine, MeshSettings, choose_shape
from lmscale.scaling.accounting import Workload
from lmscale.training.loop import Spent
from lmscale.training.plan import Plan, make_plan
from lmscale.training.settings import TrainSettings

MOST_EXAMPLES = 10**8  # in all the steps of a run, whose order is held in memory
_FOR_A_CORPUS = "ramp_from ramp_fraction short_length short_fraction validation_tokens"


def refuse_corpus_settings(train: TrainSettings) -> None:
    for name in _FOR_A_CORPUS.split():
        if getattr(train, name) != getattr(TrainSettings, name):
            raise UserError(f"train.{name} is for pre-training on a corpus: leave it out.")


def plan_packed(
    model: ModelSettings,
    train: TrainSettings,
    optimizer: str,
    mesh: MeshSettings,
    machine: Machine,
    workload: Workload,
    examples: Sequence[Example],
    epochs: float | None,
    seed: int,
) -> tuple[Plan, Packing]:
    """`train.batch_size` counts examples, and the plan's own counts rows: its row numbers are the packing's.

    The run lasts as `train` says, or else for `epochs`.
    """
    per_epoch = math.ceil(len(examples) / train.batch_size)
    per_token = _flops_per_token(workload, examples)
    tokens = train.tokens or (train.flops or 0) / per_token
    passes = tokens / _size(examples) if tokens else epochs or 1
    steps = train.steps or math.ceil(passes * per_epoch)
    if steps * train.batch_size > MOST_EXAMPLES:
        raise UserError(
            f"{steps:,} steps of {train.batch_size:,} are over {MOST_EXAMPLES:,} examples: take fewer."
        )
    shards = choose_shape(model, mesh, machine, train.batch_size).batch_shards
    packing = Packing(
        examples,
        train.batch_size,
        steps,
        seed,
        shards=shards,
        unit=length_unit(machine.platform),
        width=model.width,
    )
    length = max(packing.length, packing.source_length)
    in_rows = replace(
        train, steps=steps, tokens=None, flops=None, batch_size=packing.rows_per_step, length=length
    )
    # Every text counts its own positions, so a row may be longer than the context.
    roomy = replace(model, context=max(model.context, length))
    workload = replace(workload, flops_per_token=lambda _: per_token, branches=False, packed=True)
    plan = make_plan(roomy, in_rows, optimizer, mesh, machine, workload)
    return replace(plan, model=model, execution=execution_for(plan.execution, packing)), packing


def spent(plan: Plan, packing: Packing, step: int) -> Spent:
    """For `Course.spent`: padding does not count."""
    tokens = packing.tokens_after(step)
    return Spent(tokens, tokens * plan.workload.flops_per_token(0), packing.epochs_after(step))


def pack_once(plan: Plan, examples: Sequence[Example]) -> tuple[Packing, int]:
    """Examples that are only to be scored, and how many of their rows to compute at once."""
    per_call = plan.micro_batch * plan.schedule.length
    packing = Packing(examples, 64, unit=length_unit(plan.machine.platform), width=plan.model.width)
    return packing, max(1, per_call // max(packing.length, packing.source_length)) * plan.shape.batch_shards


def execution_for(execution: Execution, packing: Packing) -> Execution:
    """Only cuDNN needs to know of the packing. Elsewhere, runs go on sharing their compiled programs."""
    return (
        replace(execution, most_segments=packing.most_segments) if execution.platform == "gpu" else execution
    )


def _size(examples: Sequence[Example]) -> int:
    return sum(len(text["tokens"]) for example in examples for text in (*example.texts, *example.sources))


def _flops_per_token(workload: Workload, examples: Sequence[Example]) -> float:
    """At the texts' mean length. An encoder-decoder's figure is for a token read and a token written."""
    sides = 1 + bool(examples[0].sources)
    texts = sides * sum(len(example.texts) for example in examples)
    return workload.flops_per_token(round(_size(examples) / texts)) / sides
