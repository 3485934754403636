"""Minimises a summed Huber loss for many starts or bootstrap samples at once.

SciPy solves one problem a call, which is too slow for a thousand samples of every law in every report.
The tests hold this solver to SciPy's optimum.
"""

from collections.abc import Callable

import numpy as np

# From coefficients [problems, p] to predictions [problems, n] and their derivatives [problems, p, n].
Model = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]

MAX_STEPS = 300
MAX_CELLS = 50_000  # problems x points solved together; bounds the memory used


def minimise(
    model: Model, starts: np.ndarray, targets: np.ndarray, weights: np.ndarray, delta: float
) -> tuple[np.ndarray, np.ndarray]:
    """Returns each problem's coefficients and objective. An infinite `delta` gives least squares."""
    targets, weights = (np.broadcast_to(a, (len(starts), a.shape[-1])) for a in (targets, weights))
    chunks = np.array_split(np.arange(len(starts)), min(len(starts), 1 + targets.size // MAX_CELLS))
    with np.errstate(all="ignore"):  # a step that overflows is rejected
        solved = [_descend(model, starts[c], targets[c], weights[c], delta) for c in chunks]
    return np.concatenate([theta for theta, _ in solved]), np.concatenate([cost for _, cost in solved])


def _huber(residuals: np.ndarray, weights: np.ndarray, delta: float) -> np.ndarray:
    inner = np.minimum(abs(residuals), delta)
    return (weights * inner * (abs(residuals) - inner / 2)).sum(-1)


def _descend(
    model: Model, theta: np.ndarray, targets: np.ndarray, weights: np.ndarray, delta: float
) -> tuple[np.ndarray, np.ndarray]:
    """Levenberg-Marquardt. Its stopping rule is relative, so the scale of the objective does not matter."""
    values, slopes = model(theta)
    cost = _huber(values - targets, weights, delta)
    damping, active = np.ones(len(theta)), np.flatnonzero(np.isfinite(cost))
    for _ in range(MAX_STEPS):
        if not active.size:
            break
        residuals, jacobian, weight = values[active] - targets[active], slopes[active], weights[active]
        gradient = jacobian @ (weight * residuals.clip(-delta, delta))[..., None]
        # Residuals beyond delta add no curvature. Damping lends them some, as reweighted least squares does.
        lent = damping[active, None] * delta / np.maximum(abs(residuals), 1e-300)
        curvature = weight * np.where(abs(residuals) <= delta, 1, lent)
        hessian = (jacobian * curvature[:, None]) @ jacobian.mT
        ridge = (1e-12 + 1e-4 * damping[active]) * np.trace(hessian, axis1=1, axis2=2) + 1e-200
        step = np.linalg.solve(hessian + ridge[:, None, None] * np.eye(theta.shape[1]), gradient)[..., 0]

        trial = theta[active] - step
        new_values, new_slopes = model(trial)
        new_cost = _huber(new_values - targets[active], weight, delta)
        gain = cost[active] - new_cost
        better = (gain > 0) & np.isfinite(new_slopes).all((1, 2))
        moved = active[better]
        theta[moved], cost[moved] = trial[better], new_cost[better]
        values[moved], slopes[moved] = new_values[better], new_slopes[better]
        settled = (abs(gain) <= 1e-9 * cost[active] + 1e-30) | (damping[active] > 1e10)
        damping[active] *= np.where(better, 0.3, 4)
        active = active[~settled]
    return theta, cost
