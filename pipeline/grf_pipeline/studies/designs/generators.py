"""The named causal designs that grf's users know, rebuilt from their formulas.

Credit: aw, Wager and Athey (2018); ai, Athey and Imbens (2016); kunzel, Künzel, Sekhon, Bickel
and Yu (2019); nw1 to nw4, setups A to D of Nie and Wager (2021).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator
from scipy.special import expit

from grf_kernels.arrays import Floats
from grf_pipeline.studies.designs.paper import Draw, hump, positive, ramp, require_columns


class Shape(NamedTuple):
    """Each function takes the covariates transposed, x[0] being x₁."""

    least_columns: int
    covariates: str
    effect: Callable[[Floats], Any]
    propensity: Callable[[Floats], Any]
    base: Callable[[Floats], Any]


def _softplus(x: Floats) -> Floats:
    return np.logaddexp(0, x)


_AW1 = Shape(2, "uniform", lambda x: 0, lambda x: hump(x[0]), lambda x: 2 * x[0] - 1)
SHAPES = {
    "simple": Shape(
        3,
        "normal",
        lambda x: positive(x[0]),
        lambda x: 0.4 + 0.2 * (x[0] > 0),
        lambda x: x[1] + np.minimum(x[2], 0),
    ),
    "aw1": _AW1,
    "aw2": Shape(2, "uniform", lambda x: ramp(x[0]) * ramp(x[1]), lambda x: 0.5, lambda x: 0),
    "aw3": _AW1._replace(effect=lambda x: ramp(x[0]) * ramp(x[1])),
    "aw3reverse": _AW1._replace(effect=lambda x: (3 - ramp(x[0])) * (3 - ramp(x[1]))),
    "ai1": Shape(2, "normal", lambda x: x[0] / 4, lambda x: 0.5, lambda x: x[0] / 2 + x[1]),
    "ai2": Shape(
        6,
        "normal",
        lambda x: positive(x[:2]).mean(axis=0),
        lambda x: 0.5,
        lambda x: x[:2].mean(axis=0) + x[2:6].sum(axis=0),
    ),
    "kunzel": Shape(
        2, "correlated", lambda x: 8 * (x[1] > 0.1), lambda x: 0.01, lambda x: 5 * (x[0] > 0.5)
    ),
    "nw1": Shape(
        5,
        "uniform",
        lambda x: x[:2].mean(axis=0),
        lambda x: np.sin(np.pi * x[0] * x[1]).clip(0.1, 0.9),
        lambda x: np.sin(np.pi * x[0] * x[1]) + 2 * (x[2] - 0.5) ** 2 + x[3] + x[4] / 2,
    ),
    "nw2": Shape(
        5,
        "normal",
        lambda x: x[0] + _softplus(x[1]),
        lambda x: 0.5,
        lambda x: positive(np.maximum(x[0] + x[1], x[2])) + positive(x[3] + x[4]),
    ),
    "nw3": Shape(
        3,
        "normal",
        lambda x: 1,
        lambda x: expit(-x[1] - x[2]),
        lambda x: 2 * _softplus(x[:3].sum(axis=0)),
    ),
    "nw4": Shape(
        5,
        "normal",
        lambda x: positive(x[:3].sum(axis=0)) - positive(x[3] + x[4]),
        lambda x: 1 / (1 + np.exp(-x[0]) + np.exp(-x[1])),
        lambda x: (positive(x[:3].sum(axis=0)) + positive(x[3] + x[4])) / 2,
    ),
}


def _covariates(kind: str, n: int, p: int, random: Generator) -> Floats:
    x = random.random((p, n)) if kind == "uniform" else random.normal(size=(p, n))
    for column in range(1, p if kind == "correlated" else 0):  # correlation 0.5^|j − k|
        x[column] = 0.5 * x[column - 1] + np.sqrt(0.75) * x[column]
    return x


def _rescale(values: Floats, spread: float) -> Floats:
    return spread * values / values.std(ddof=1) if np.ptp(values) else values


def generate(
    name: str,
    n: int,
    random: Generator,
    p: int = 10,
    sigma_m: float = 1.0,
    sigma_tau: float = 0.1,
    sigma_noise: float = 1.0,
) -> Draw:
    """Y = m + (W − e)τ + noise, where m = base + eτ and τ are rescaled unless constant."""
    shape = SHAPES[name]
    require_columns(p, shape.least_columns)
    x = _covariates(shape.covariates, n, p, random)
    effect, propensity, base = (np.full(n, part(x), float) for part in shape[2:])
    treated = random.random(n) < propensity
    if name == "kunzel":
        linear = random.uniform(-5, 5, p) @ x
        base += linear + random.normal(size=n) + treated * random.normal(size=n)
    mean, effect = _rescale(base + propensity * effect, sigma_m), _rescale(effect, sigma_tau)
    y = mean + (treated - propensity) * effect + sigma_noise * random.normal(size=n)
    known = {"outcome_hat": mean, "treatment_hat": propensity}
    return {"X": x.T, "y": y, "treatment": treated, "truth": effect, **known}
