"""`--launch`: checks a sweep here, then hands the same command to a cluster."""

import dataclasses
from typing import Literal

from lmscale.errors import UserError
from lmscale.jobs import plan
from lmscale.jobs.configuring.config_file import ConfigFile
from lmscale.jobs.configuring.request import Request
from lmscale.jobs.configuring.sweep import expand
from lmscale.jobs.running.course import TrainingJob
from lmscale.launch import bundle
from lmscale.launch.job import LaunchJob
from lmscale.launch.launcher import launch
from lmscale.launch.settings import LaunchSettings
from lmscale.parallel.cluster import ClusterSettings
from lmscale.parallel.hardware import parse_target


def start(
    training: TrainingJob,
    request: Request,
    config: ConfigFile,
    kind: Literal["tpu", "slurm"],
    target: str | None,
    settings: LaunchSettings,
    cluster: ClusterSettings = ClusterSettings(),  # noqa: B008
) -> int:
    managing = settings.status or settings.stop
    if target is None and not managing:
        raise UserError(
            f"--launch={kind} needs --target, such as --target={'v5e-16' if kind == 'tpu' else 'h100-8'}."
        )
    hardware = parse_target(target or ("v5e-1" if kind == "tpu" else "h100-1"))
    if cluster.declared:
        raise UserError(
            "--launch tells the hosts how to find each other: leave out --cluster and --coordinator."
        )
    arguments = [f"--config.{name}={value}" for name, value in request.overrides.items()]
    arguments += ["--profile"] * request.profile
    if cluster.stall_timeout != ClusterSettings.stall_timeout:
        arguments.append(f"--stall_timeout={cluster.stall_timeout}")
    job = LaunchJob(hardware, str(request.workdir), config.path, config.argument, tuple(arguments), (), ())
    if managing:
        return launch(kind, job, settings)
    if request.only:
        raise UserError(
            "--only cannot go with --launch, which deals the runs out itself: narrow the sweep instead."
        )
    points = expand(request, training.settings, training.defaults)
    inputs = dict.fromkeys(path for point in points for path in training.local_inputs(point.settings))
    job = dataclasses.replace(job, local_inputs=tuple(inputs))
    bundle.require_inputs(job)
    plans = {point.name: training.plan(point.settings, plan.machine_of(hardware)) for point in points}
    plan.require_fits(plans)
    plan.print_plans(points, plans, estimates=True)
    if request.is_trial:
        print(
            "This is a short trial on the built-in corpus. For the full recipe add --config.data.source=PATH."
        )
    tokens = plan.tokens_to_train(points, plans)
    groups = tuple(
        (tuple(p.name for p in group), sum(tokens[p.name] * plans[p.name].flops_per_token for p in group))
        for group in plan.trunks(points, plans)
    )
    return launch(kind, dataclasses.replace(job, groups=groups), settings)
