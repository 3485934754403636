"""The model sizes that each compute budget of an IsoFLOP sweep is spent on."""

import math
from collections.abc import Callable

import numpy as np

from lmscale.errors import UserError
from lmscale.jobs.configuring.fields import Flat
from lmscale.jobs.configuring.run_settings import RunSettings
from lmscale.jobs.configuring.vocabulary import planned_model
from lmscale.scaling.accounting import count_params, flops_per_token

# Four widths an octave, each a multiple of the head that the modern recipe gives it.
WIDTHS = (
    16,
    24,
    32,
    48,
    64,
    80,
    96,
    *(quarter * 2**octave for octave in range(5, 13) for quarter in (4, 5, 6, 7)),
)
FEWEST_STEPS = 20


def shape_of(width: int) -> Flat:
    """Depth follows width about as in the GPT-3 family: 12 layers at 768, 96 at 12,288."""
    layers = max(2, 2 * round(6 * (width / 768) ** 0.75))
    return {"name": f"{layers}x{width}", "model.width": width, "model.layers": layers}


def sizes_for(shared: RunSettings, resolve: Callable[[Flat], RunSettings]) -> list[tuple[float, Flat]]:
    """Budgets with run entries. All come from one ladder of shapes, so that a wider sweep meets its old runs."""
    wanted = shared.isoflop
    models = [planned_model(run.model, run.data) for run in map(resolve, map(shape_of, WIDTHS))]
    length = shared.train.length or shared.model.context
    params = np.array([count_params(model).total for model in models], float)
    costs = np.array([flops_per_token(model, length) for model in models])
    chosen = []
    for budget in sorted(set(wanted.budgets)):
        centre = np.interp(math.log(budget), np.log(costs * params * wanted.tokens_per_param), np.log(params))
        free = [
            i
            for i in range(len(WIDTHS))
            if budget / costs[i] >= FEWEST_STEPS * shared.train.batch_size * length
        ]
        if len(free) < wanted.sizes:
            raise UserError(
                f"{budget:.3g} FLOPs buy {FEWEST_STEPS} steps for only {len(free)} model sizes, not {wanted.sizes}. "
                "Raise the budget, or lower train.batch_size, model.context or data.vocab_size."
            )
        targets = centre + np.linspace(-0.5, 0.5, wanted.sizes) * math.log(wanted.spread)
        picked = [free.pop(int(np.abs(np.log(params[free]) - target).argmin())) for target in targets]
        chosen += [(budget, shape_of(WIDTHS[index])) for index in sorted(picked)]
    return chosen
