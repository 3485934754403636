"""The shapes that laws take.

Each is a function of coefficients `theta` [problems, p] and of `x` [variables, n], the logarithms of its
variables less their mean `centre`. Centring keeps an exponent from trading off against its factor.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

Array = np.ndarray
HUBER_DELTA = 1e-3  # as in Hoffmann et al. 2022


@dataclass(frozen=True)
class Form:
    formula: str
    variables: tuple[str, ...]  # fields of Point
    exponents: tuple[str, ...]  # the coefficients that must be positive for the law to make sense
    model: Callable[[Array, Array], tuple[Array, Array]]  # values and derivatives
    starts: Callable[[float], list[list[float]]]  # from the mean of the targets
    coefficients: Callable[[Array, Array], dict[str, Array]]  # from theta.T and centre, as in `formula`
    delta: float = math.inf  # where the Huber loss turns linear; infinite for least squares
    is_log: bool = True  # the model gives the logarithm of the quantity


def _exp(x: Array) -> Array:
    return np.exp(np.clip(x, -700, 700))


def _line(theta: Array, x: Array) -> tuple[Array, Array]:
    value = theta[:, :1] - theta[:, 1:] * x[0]
    return value, np.stack([np.ones_like(value), np.broadcast_to(-x[0], value.shape)], 1)


def _floor_plus_powers(theta: Array, x: Array) -> tuple[Array, Array]:
    """theta is the floor's logarithm, then each variable's log factor, then each variable's exponent."""
    factors, exponents = np.split(theta[:, 1:, None], 2, axis=1)
    floor, powers = _exp(theta[:, :1, None]), _exp(factors - exponents * x)
    total = floor + powers.sum(1, keepdims=True)
    shares = powers / total
    return np.log(total[:, 0]), np.concatenate([floor / total, shares, -shares * x], 1)


def _kaplan(theta: Array, x: Array) -> tuple[Array, Array]:
    a, b, ratio, outer = theta.T[..., None]
    inner = np.logaddexp(a - ratio * x[0], b - x[1])
    share = np.exp(a - ratio * x[0] - inner)
    return outer * inner, np.stack([outer * share, outer * (1 - share), -outer * share * x[0], inner], 1)


def power_law(symbol: str, variable: str) -> Form:
    """Kaplan et al. 2020, equations 1.1 to 1.3."""
    scale, exponent = f"{symbol}_c", f"alpha_{symbol}"
    return Form(
        f"L = ({scale} / {symbol})^{exponent}",
        (variable,),
        (exponent,),
        _line,
        lambda mean: [[mean, 0.1]],
        lambda t, centre: {scale: _exp(t[0] / t[1] + centre[0]), exponent: t[1]},
    )


KAPLAN = Form(
    "L = [(N_c / N)^(alpha_N / alpha_D) + D_c / D]^alpha_D",
    ("params", "tokens"),
    ("alpha_N", "alpha_D"),
    _kaplan,
    lambda mean: [[mean / e - 0.7, mean / e - 0.7, r, e] for e in (0.05, 0.1, 0.3) for r in (0.5, 1, 2)],
    lambda t, centre: {
        "N_c": _exp(t[0] / t[2] + centre[0]),
        "D_c": _exp(t[1] + centre[1]),
        "alpha_N": t[2] * t[3],
        "alpha_D": t[3],
    },
    HUBER_DELTA,
)

CHINCHILLA = Form(
    "L = E + A / N^alpha + B / D^beta",
    ("params", "tokens"),
    ("alpha", "beta"),
    _floor_plus_powers,
    lambda mean: [
        [mean + e, mean + a, mean + b, alpha, beta]
        for e, a, b, alpha, beta in itertools.product((-0.3, -1.5), *[(-1, -2.5)] * 2, *[(0.15, 0.4, 1)] * 2)
    ],
    lambda t, centre: {
        "E": _exp(t[0]),
        "A": _exp(t[1] + t[3] * centre[0]),
        "B": _exp(t[2] + t[4] * centre[1]),
        "alpha": t[3],
        "beta": t[4],
    },
    HUBER_DELTA,
)

# The GPT-4 report's L = aC^b + c, with the exponent's sign turned to match the other laws.
GPT4_LOSS = Form(
    "L = c + a / C^b",
    ("flops",),
    ("b",),
    _floor_plus_powers,
    lambda mean: [
        [mean + math.log(f), mean + math.log(1 - f), b] for f in (0.2, 0.8) for b in (0.05, 0.2, 0.6)
    ],
    lambda t, centre: {"c": _exp(t[0]), "a": _exp(t[1] + t[2] * centre[0]), "b": t[2]},
)

OPTIMAL_SIZE = Form(
    "N_opt = k · C^a",
    ("flops",),
    ("a",),
    _line,
    lambda mean: [[mean, -0.5]],
    lambda t, centre: {"k": _exp(t[0] + t[1] * centre[0]), "a": -t[1]},
)


def gpt4_score(chance: float) -> Form:
    """The GPT-4 report's -log(pass rate) = alpha / C^k, for the share of the way from chance to 1.

    It is fitted to the scores themselves, so runs at chance or at the ceiling need not be dropped.
    """

    def model(theta: Array, x: Array) -> tuple[Array, Array]:
        line, slopes = _line(theta, x)
        gain = (1 - chance) * np.exp(-_exp(line))
        return chance + gain, slopes * (-gain * _exp(line))[:, None]

    return Form(
        f"score = {chance:.4g} + {1 - chance:.4g} · exp(−alpha / C^k)"
        if chance
        else "score = exp(−alpha / C^k)",
        ("flops",),
        ("k",),
        model,
        lambda mean: [[level, k] for level in (-1.5, 0, 1.5) for k in (0.1, 0.7)],
        lambda t, centre: {"alpha": _exp(t[0] + t[1] * centre[0]), "k": t[1]},
        is_log=False,
    )
