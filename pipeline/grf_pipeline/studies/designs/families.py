"""Designs for the moments that the paper does not try. `strength` 0 makes parameters constant."""

import functools

import numpy as np
import pandas as pd
from numpy.random import Generator
from scipy.special import expit, ndtri, softmax

from grf_kernels.arrays import Floats
from grf_pipeline.studies.designs.paper import Draw, require_columns


def line(n: int, random: Generator, noise: float = 1.0) -> Draw:
    """y = 4.2 + 0.5x + noise × ε, for x uniform on [0, 10]."""
    X = pd.DataFrame({"x": random.uniform(0, 10, n)})
    mean = 4.2 + 0.5 * X["x"].to_numpy()
    truth = {"intercept": 4.2, "x": 0.5, "mean": mean}
    return {"X": X, "y": mean + noise * random.normal(size=n), "regressors": X, "truth": truth}


def cubic(n: int, random: Generator, p: int = 1, noise: float = 1.0) -> Draw:
    """y = x₁³ − 2x₁ + noise × ε, for X uniform on [−2, 2]ᵖ."""
    require_columns(p, 1)
    X = random.uniform(-2, 2, (n, p))
    mean = X[:, 0] ** 3 - 2 * X[:, 0]
    return {"X": X, "y": mean + noise * random.normal(size=n), "truth": {"mean": mean}}


def _waves(n: int, p: int, strength: float, random: Generator) -> tuple[Floats, Floats, Floats]:
    """Uniform covariates, and a smooth function of each of the first two."""
    require_columns(p, 2)
    X = random.random((n, p))
    return X, strength * np.cos(np.pi * X[:, 0]), strength * np.sin(np.pi * X[:, 1])


def surface(n: int, random: Generator, p: int = 4, strength: float = 1.0) -> Draw:
    """A mean, with normal noise and so known quantiles."""
    X, first, second = _waves(n, p, strength, random)
    mean = first + second
    truth = {f"q{level / 100:g}": mean + ndtri(level / 100) for level in range(1, 100)}
    return {"X": X, "y": mean + random.normal(size=n), "truth": truth | {"mean": mean}}


def classes(n: int, random: Generator, p: int = 4, strength: float = 1.0) -> Draw:
    X, first, second = _waves(n, p, strength, random)
    probabilities = softmax([0 * first, first, second], axis=0)
    codes = (random.random(n) > probabilities.cumsum(axis=0)[:2]).sum(axis=0)
    labels = np.array(list("abc"))[codes]
    return {"X": X, "y": labels, "truth": dict(zip("abc", probabilities, strict=True))}


def arms(n: int, random: Generator, p: int = 4, strength: float = 1.0) -> Draw:
    """Arms b and c against a."""
    X, first, second = _waves(n, p, strength, random)
    arm = random.choice(list("abc"), n)
    y = second + (arm == "b") * (1 + first) + (arm == "c") * second + random.normal(size=n)
    truth = {"b": 1 + first, "c": second}
    return {"X": X, "y": y, "treatment": arm, "truth": truth, "treatment_hat": np.full(3, 1 / 3)}


def _follow(rate: Floats, X: Floats, censoring: float, random: Generator) -> Draw:
    """Exponential times. Censoring is exponential too, and heavier where x₂ is high."""
    time, lost = random.exponential(size=(2, len(X))) / [rate, censoring * (0.5 + X[:, 1])]
    return {"X": X, "y": np.minimum(time, lost), "event": time <= lost}


def _exponential(rate: Floats, parameter: str) -> Floats:
    """S(t) or rmst(t), by its name."""
    kind, _, time = parameter.removesuffix(")").partition("(")
    alive = np.exp(-rate * float(time))
    return alive if kind == "S" else (1 - alive) / rate


def lifetimes(
    n: int, random: Generator, p: int = 4, strength: float = 1.0, censoring: float = 0.4
) -> Draw:
    """The log hazard is the sum of the two waves, halved."""
    X, first, second = _waves(n, p, strength, random)
    rate = np.exp((first + second) / 2)
    return _follow(rate, X, censoring, random) | {"truth": functools.partial(_exponential, rate)}


def treated_lifetimes(
    n: int,
    random: Generator,
    p: int = 4,
    strength: float = 1.0,
    censoring: float = 0.4,
    target: str = "rmst(1)",
) -> Draw:
    """Treatment, likelier where x₂ is high, lowers the hazard. It acts on `target`."""
    X, first, second = _waves(n, p, strength, random)
    propensity, rates = 0.3 + 0.4 * X[:, 1], np.exp([second / 2, second / 2 - 0.5 - first])
    treated = random.random(n) < propensity
    effect = _exponential(rates[1], target) - _exponential(rates[0], target)
    draw = _follow(np.where(treated, rates[1], rates[0]), X, censoring, random)
    return draw | {"treatment": treated, "treatment_hat": propensity, "truth": effect}


def two_instruments(n: int, random: Generator, p: int = 4, strength: float = 1.0) -> Draw:
    X, first, second = _waves(n, p, strength, random)
    z, hidden = random.normal(size=(n, 2)), random.normal(size=n)
    dose = z.sum(axis=1) + hidden
    y = second + (1 + first) * dose + hidden + random.normal(size=n)
    return {"X": X, "y": y, "treatment": dose, "instrument": z, "truth": 1 + first}


def _index(n: int, p: int, strength: float, random: Generator) -> tuple[Draw, Floats]:
    X, first, second = _waves(n, p, strength, random)
    r, truth = random.uniform(-1.5, 1.5, n), {"intercept": second / 4, "r": 0.5 + first / 2}
    draw = {"X": X, "regressors": pd.DataFrame({"r": r}), "truth": truth}
    return draw, truth["intercept"] + truth["r"] * r


def slopes(n: int, random: Generator, p: int = 4, strength: float = 1.0) -> Draw:
    """A varying line with symmetric noise, so that its mean and median agree."""
    draw, index = _index(n, p, strength, random)
    return draw | {"y": index + random.standard_t(5, n)}


def binary(n: int, random: Generator, p: int = 4, strength: float = 1.0) -> Draw:
    draw, index = _index(n, p, strength, random)
    return draw | {"y": random.random(n) < expit(index)}


def counts(n: int, random: Generator, p: int = 4, strength: float = 1.0) -> Draw:
    draw, index = _index(n, p, strength, random)
    return draw | {"y": random.poisson(np.exp(index))}


_UNCENSORED = (line, cubic, surface, classes, arms, two_instruments, slopes, binary, counts)
DESIGNS = (*_UNCENSORED, lifetimes, treated_lifetimes)
