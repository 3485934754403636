import pytest

from lmscale.jobs import pretrain
from lmscale.jobs.configuring.config_file import load_config
from lmscale.jobs.configuring.request import Request
from lmscale.jobs.configuring.sweep import expand
from lmscale.parallel.mesh import this_machine
from lmscale.training.divergence import Diverged, require_recovered


@pytest.mark.parametrize(
    ("losses", "diverged"),
    [
        ([6], False),
        ([6, 5, 4, 3, 9, 9, 9, 4, 3, 3, 3, 3], False),
        ([6, 5, 4, 3, 3, 3, 3, 3, 3, 3, 3, 5], False),
        ([6, 5, 4, 3, 3, 3, 3, 3, 5, 5, 5, 5], True),
        ([6, 50], True),
        ([6, 5, None, None], True),
    ],
)
def test_only_a_rise_that_lasts_is_divergence(losses, diverged):
    try:
        require_recovered([{"loss": loss} for loss in losses])
    except Diverged:
        assert diverged
    else:
        assert not diverged


@pytest.mark.parametrize(
    ("config", "line_at"),
    [
        # A better generator makes detection harder, and that loss counts fifty times.
        ("electra", lambda step: {"loss": 20 + step / 5, "masked": 5.0, "replaced": 0.3 + step / 250}),
        ("ernie", lambda step: {"loss": 2.0 if step <= 20 else 4.0}),
    ],
)
def test_a_task_that_gets_harder_is_no_divergence(tmp_path, config, line_at):
    (point,) = expand(Request(load_config(f"{config}.py:tiny").values, tmp_path, {"train.steps": 30}))
    (course,) = pretrain.courses({"tiny": point.settings}, this_machine(), tmp_path).values()
    lines = [{"step": step, **line_at(step)} for step in range(1, 31)]
    course.require_healthy(lines)
    with pytest.raises(Diverged):
        course.require_healthy(lines[:-4] + [line | {"loss": 99.0, "masked": 99.0} for line in lines[-4:]])
