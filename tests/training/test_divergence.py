import pytest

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
