"""What a sweep will take, shown before anything is allocated."""

import dataclasses
from collections.abc import Mapping, Sequence

from rich.console import Console
from rich.table import Table

from lmscale.errors import UserError
from lmscale.jobs.configuring.fields import flatten
from lmscale.jobs.configuring.request import Request
from lmscale.jobs.configuring.sweep import Point, expand
from lmscale.jobs.running.course import TrainingJob
from lmscale.parallel.hardware import GIB, PRICE_ASSUMPTION, Target, chip_for, parse_target
from lmscale.parallel.mesh import Machine, this_machine
from lmscale.report import notation
from lmscale.results import BUDGETS
from lmscale.runtime import GPU_MEMORY_SHARE
from lmscale.training.memory import USABLE_SHARE
from lmscale.training.plan import Plan

ASSUMED_MFU = 0.4


def show(job: TrainingJob, request: Request, target: str | None) -> int:
    """`--plan`. It is for the run that costs money, so a trial's cuts are left out."""
    full = dataclasses.replace(request, config={k: v for k, v in request.config.items() if k != "trial"})
    machine = machine_of(parse_target(target)) if target else this_machine()
    points = selected(expand(full, job.settings, job.defaults), request.only)
    plans = {point.name: job.plan(point.settings, machine) for point in points}
    print_plans(points, plans, estimates=True)
    if request.is_trial:
        print("This is the full recipe. Without --config.data.source the command runs a short trial.")
    for name, plan in plans.items():
        if not plan.fits:
            print(refusal(name, plan))
    if all(plan.fits for plan in plans.values()):
        print("It fits." if len(plans) == 1 else "Every run fits.")
    return 0


def selected(points: Sequence[Point], only: Sequence[str]) -> list[Point]:
    if unknown := sorted(set(only) - {point.name for point in points}):
        raise UserError(
            f"--only names {unknown[0]}, but the runs are {', '.join(point.name for point in points)}."
        )
    return [point for point in points if not only or point.name in only]


def machine_of(target: Target) -> Machine:
    chip = target.chip
    memory = int(chip.memory_bytes * (GPU_MEMORY_SHARE if chip.platform == "gpu" else 1))
    return Machine(chip.platform, chip.device_kinds[0], target.devices, memory, hopper=chip.name != "a100")


def refusal(name: str, plan: Plan) -> str:
    machine = plan.machine
    return (
        f"{name} does not fit: it needs {plan.needed_bytes / GIB:,.1f} GiB on each of {machine.devices} × "
        f"{machine.kind}, which can use {USABLE_SHARE * machine.memory_bytes / GIB:,.1f} of its "
        f"{machine.memory_bytes / GIB:,.1f} GiB. Choose a smaller model or train.batch_size, or more devices; "
        "--plan --target=v5p-128 shows what other hardware can hold."
    )


def require_fits(plans: Mapping[str, Plan]) -> None:
    for name, plan in plans.items():
        if not plan.fits:
            raise UserError(refusal(name, plan))


def trunks(points: Sequence[Point], plans: Mapping[str, Plan]) -> list[list[Point]]:
    """The runs in the order of training. Those in one list branch off one trunk, shortest first."""
    groups: dict[str, list[Point]] = {}
    for point in points:
        shared = [
            item for item in flatten(dataclasses.asdict(point.settings)).items() if item[0] not in BUDGETS
        ]
        branches = plans[point.name].schedule.last_stable_step is not None
        groups.setdefault(repr(shared) if branches else point.name, []).append(point)
    return [sorted(group, key=lambda point: plans[point.name].schedule.steps) for group in groups.values()]


def tokens_to_train(points: Sequence[Point], plans: Mapping[str, Plan]) -> dict[str, int]:
    """Each run's tokens, less those that it takes over from the branch before it."""
    tokens = {}
    for group in trunks(points, plans):
        inherited = 0
        for point in group:
            schedule = plans[point.name].schedule
            tokens[point.name] = schedule.tokens - inherited
            inherited = schedule.tokens_after(schedule.last_stable_step or 0)
    return tokens


def print_plans(points: Sequence[Point], plans: Mapping[str, Plan], estimates: bool = False) -> None:
    machine, new_tokens = plans[points[0].name].machine, tokens_to_train(points, plans)
    chip = chip_for(machine.kind) if estimates else None
    columns = ["parameters", "tokens", "steps", "FLOPs", "mesh", "passes×rows", "remat", "GiB/device"]
    table = Table("run", box=None, pad_edge=False)
    for column in columns + (["hours", "cost"] if chip else []):
        table.add_column(column, justify="right")
    all_hours = 0.0
    for point in points:
        plan, schedule = plans[point.name], plans[point.name].schedule
        passes, rows = plan.layout(schedule.train.batch_size)
        cells = [
            f"{plan.workload.params.total:,}",
            notation.count(schedule.tokens),
            f"{schedule.steps:,}",
        ]
        cells += [f"{plan.flops:.2e}", str(plan.shape), f"{passes}×{rows // plan.shape.batch_shards}"]
        cells += [plan.execution.remat, f"{plan.needed_bytes / GIB:,.2f}"]
        if chip:
            work = plan.conventional_flops(new_tokens[point.name] * plan.flops_per_token) / plan.filled_share
            hours = work / (ASSUMED_MFU * chip.peak_flops * machine.devices) / 3600
            cells += [f"{hours:,.1f}", f"${hours * machine.devices * chip.dollars_per_hour:,.0f}"]
            all_hours += hours
        table.add_row(point.name, *cells)
    precisions = " and ".join(sorted({plans[point.name].execution.precision for point in points}))
    print(
        f"Plan for {machine.devices} × {machine.kind} ({machine.memory_bytes / GIB:.0f} GiB each), in {precisions}:"
    )
    Console(width=240, markup=False, highlight=False).print(table)
    separate = sum(plans[name].flops for name in new_tokens)
    shared = sum(tokens * plans[name].flops_per_token for name, tokens in new_tokens.items())
    if shared < separate * 0.999:
        print(
            f"Token budgets share a trunk: {shared:.2e} FLOPs in all, {shared / separate:.0%} of separate runs."
        )
    if estimates:
        print("The mesh is data×fsdp×tensor. A step is that many passes of that many rows on each device.")
    if chip:
        print(
            f"In all {all_hours:,.1f} hours and ${all_hours * machine.devices * chip.dollars_per_hour:,.0f}, assuming "
            f"{ASSUMED_MFU:.0%} MFU, no evaluation or restarts, and ${chip.dollars_per_hour:.2f} a chip-hour "
            f"({PRICE_ASSUMPTION})."
        )
    for remark in dict.fromkeys(remark for point in points for remark in _remarks(point, plans[point.name])):
        print(remark)
    print(end="", flush=True)


def _remarks(point: Point, plan: Plan) -> list[str]:
    train, remarks = point.settings.train, []
    if plan.flash_obstacle and plan.machine.platform != "cpu" and not plan.model.is_lstm:
        remarks.append(f"Attention in {point.size} runs without the flash kernel: {plan.flash_obstacle}.")
    if plan.filled_share < 0.9:
        remarks.append(
            f"In {point.size}, {1 - plan.filled_share:.0%} of the rows computed are padding, since its batches do not "
            f"fill {plan.shape.batch_shards} shards evenly."
        )
    if train.schedule == "wsd" and set(point.swept) & set(BUDGETS) and plan.schedule.last_stable_step is None:
        remarks.append(
            "These token budgets cannot share a trunk while the warm-up or batch ramp is a share of the run: "
            "set train.warmup_steps, and train.ramp_fraction=0."
        )
    return remarks
