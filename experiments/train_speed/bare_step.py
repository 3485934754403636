"""Times a command's compiled step alone, on one batch, with no input pipeline or logging. benchmark.py runs it."""

import json
import sys
import time

from lmscale import flags, runtime


def time_step(arguments: list[str], untimed_steps: int) -> dict[str, float]:
    import jax
    import numpy as np
    from etils import epath

    from lmscale.jobs.configuring.config_file import load_config
    from lmscale.jobs.configuring.request import Request
    from lmscale.jobs.configuring.sweep import expand
    from lmscale.jobs.pretrain import JOB
    from lmscale.jobs.running.training import prepare
    from lmscale.parallel.hardware import chip_for
    from lmscale.scaling.accounting import flops_per_token
    from lmscale.training.signals import Signals

    given = flags.parse(arguments)
    request = Request(load_config(given.main.config).values, epath.Path(given.main.workdir), given.overrides)
    (run,) = prepare(JOB, request, expand(request), Signals()).values()
    steps = run.plan.schedule.steps
    with jax.set_mesh(run.trainer.mesh):
        state, inputs = run.trainer.init(0), (run.batch(1), np.float32(1e-4), np.uint32(0), np.uint32(1))
        started = time.monotonic()
        step = run.trainer.step.lower(state, *inputs).compile()
        measured = {"compile_seconds": time.monotonic() - started}
        for count in (untimed_steps, steps - untimed_steps):
            started = time.monotonic()
            for _ in range(count):
                state, _ = step(state, *inputs)
            jax.block_until_ready(state)
    measured["step_seconds"] = (time.monotonic() - started) / count
    measured["flops_per_token"] = flops_per_token(
        run.plan.model, run.plan.schedule.length, full_attention=True
    )
    if chip := chip_for(run.plan.machine.kind):
        measured["peak_flops"] = chip.peak_flops
    if memory := jax.devices()[0].memory_stats():
        measured["device_bytes"] = memory["peak_bytes_in_use"]
    return measured


if __name__ == "__main__":
    runtime.restart_with_allocator()
    runtime.tune_process()
    print(json.dumps(time_step(**json.loads(sys.argv[1]))))
