"""The experiments of Athey, Tibshirani and Wager (2019). Covariates count from 1 in formulas."""

from typing import Any, Literal

import numpy as np
from numpy.random import Generator
from scipy.special import expit, ndtri

from grf_kernels.arrays import Floats

Draw = dict[str, Any]


def require_columns(p: int, least: int) -> None:
    if p < least:
        raise ValueError(f"p = {p} is too small: this design needs {least} covariates")


def ramp(x: Floats) -> Floats:
    """ς(x) = 1 + logistic(20(x − 1/3))."""
    return 1 + expit(20 * (x - 1 / 3))


def hump(x: Floats) -> Floats:
    """A propensity: (1 + the Beta(2, 4) density) / 4."""
    return (1 + 20 * x * (1 - x) ** 3) / 4


def positive(x: Floats) -> Floats:
    return np.maximum(x, 0)


def assign_treatment(
    X: Any, base: Floats, effect: Floats, propensity: Floats, noise: float, random: Generator
) -> Draw:
    """Draw W, then Y = base + (W − ½) × effect + noise × ε. Both nuisances are known."""
    treated = random.random(len(X)) < propensity
    y = base + (treated - 0.5) * effect + noise * random.normal(size=len(X))
    known = {"outcome_hat": base + (propensity - 0.5) * effect, "treatment_hat": propensity}
    return {"X": X, "y": y, "treatment": treated, "truth": effect, **known}


def table1(
    n: int,
    random: Generator,
    p: int = 10,
    setting: Literal["heterogeneity", "confounding", "both", "neither"] = "both",
) -> Draw:
    """Y = m(X) + (W − ½)τ(X) + N(0, 1). Heterogeneity is τ = ς(x₁)ς(x₂); x₃ confounds."""
    require_columns(p, 3)
    X, confounded = random.random((n, p)), setting in ("confounding", "both")
    effect = ramp(X[:, 0]) * ramp(X[:, 1]) * (setting in ("heterogeneity", "both"))
    propensity = hump(X[:, 2]) if confounded else np.full(n, 0.5)
    base = (2 * X[:, 2] - 1) * confounded
    return assign_treatment(X, base, effect, propensity, 1.0, random)


def iv_stress(
    n: int,
    random: Generator,
    p: int = 10,
    kappa: int = 2,
    additive: bool = True,
    confounded: bool = True,
    nuisance: float = 1.0,
) -> Draw:
    """Tables 2 and 3. τ depends on `kappa` covariates and the baseline on the next two.

    W = ZQ, where compliance Q rises with the outcome's noise if `confounded`.
    """
    require_columns(p, kappa + 2)
    X, noise, offered = random.normal(size=(n, p)), random.normal(size=n), random.random(n) < 2 / 3
    treated = offered & (random.random(n) < expit(confounded * noise))
    effect, base = (
        positive(part).sum(axis=1) if additive else positive(part.sum(axis=1))
        for part in (X[:, :kappa], X[:, kappa : kappa + 2])
    )
    y = nuisance * base + (treated - 0.5) * effect + noise
    return {"X": X, "y": y, "treatment": treated, "instrument": offered, "truth": effect}


def _cube(n: int, p: int, random: Generator, testing: bool) -> Floats:
    """Uniform on [−1, 1]ᵖ; for testing, a grid along x₁ with the other coordinates at 0."""
    require_columns(p, 3)
    if testing:
        return np.pad(np.linspace(-1, 1, n)[:, None], ((0, 0), (0, p - 1)))
    return random.uniform(-1, 1, (n, p))


def _normal_outcome(X: Floats, mean: Any, spread: Any, random: Generator) -> Draw:
    def truth(parameter: str) -> Any:
        if parameter == "mean":
            return mean
        return mean + spread * ndtri(float(parameter[1:])) if parameter.startswith("q0.") else None

    return {"X": X, "y": mean + spread * random.normal(size=len(X)), "truth": truth}


def mean_shift(n: int, random: Generator, p: int = 40, *, testing: bool = False) -> Draw:
    """Y = 0.8 × 1{X₁ > 0} + ε."""
    X = _cube(n, p, random, testing)
    return _normal_outcome(X, 0.8 * (X[:, 0] > 0), 1.0, random)


def scale_shift(n: int, random: Generator, p: int = 40, *, testing: bool = False) -> Draw:
    """Y = (1 + 1{X₁ > 0})ε."""
    X = _cube(n, p, random, testing)
    return _normal_outcome(X, 0.0, 1.0 + (X[:, 0] > 0), random)


def iv_confounded(n: int, random: Generator, p: int = 20, *, testing: bool = False) -> Draw:
    """A hidden willingness A moves Y where X₁ > 1/3, which a causal forest takes for an effect."""
    X = _cube(n, p, random, testing)
    offered, willing = random.random((2, n)) < expit(-X[:, 1:3].T)
    treated, effect = offered & willing, 2.0 * (X[:, 0] > -1 / 3)
    hidden = 1.5 * (2 * willing - 1) * (X[:, 0] > 1 / 3)
    y = (treated - 0.5) * effect + hidden + 2 * random.normal(size=n)
    return {"X": X, "y": y, "treatment": treated, "instrument": offered, "truth": effect}


def iv_splits(n: int, random: Generator, p: int = 20, *, testing: bool = False) -> Draw:
    """(Y, W) has one distribution everywhere, so only splits that use Z can find τ = 1{X₁ > 0}."""
    X, (hidden, z, noise) = _cube(n, p, random, testing), random.normal(size=(3, n))
    right, dose = X[:, 0] > 0, hidden + z
    y = np.where(right, dose + np.sqrt(3) * noise, 2 * hidden + noise)
    return {"X": X, "y": y, "treatment": dose, "instrument": z, "truth": right.astype(float)}


DESIGNS = (table1, iv_stress, mean_shift, scale_shift, iv_confounded, iv_splits)
