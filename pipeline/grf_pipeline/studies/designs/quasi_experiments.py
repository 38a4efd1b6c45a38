"""Panels, cutoffs and doses that are built to break simpler estimators."""

import numpy as np
from numpy.random import Generator
from scipy.special import expit

from grf_pipeline.studies.designs.paper import Draw

PERIODS = 5


def _panel(n: int, random: Generator, drift: float, absent: float, testing: bool) -> Draw:
    """Cohorts start in periods 2 to 4, or never. `drift` ties trends to what picks the cohort."""
    units = n if testing else int(np.ceil(n / PERIODS / (1 - absent)))
    X = random.normal(size=(units, 4))
    effect = 1 + (X[:, 1] > 0) + 0.5 * np.tanh(X[:, 0])
    if testing:
        return {"X": X, "y": effect, "truth": effect}
    adopts = random.random(units) < expit(X[:, 0])
    start = np.where(adopts, random.integers(2, PERIODS, units), PERIODS)
    level, trend = random.normal(size=units) + 2 * adopts, drift * (X[:, 0] + np.cos(X[:, 2]))
    unit, time = np.divmod(np.sort(random.choice(units * PERIODS, n, replace=False)), PERIODS)
    treated, shocks = time >= start[unit], random.normal(size=(units, PERIODS)).cumsum(axis=1) / 2
    y = level[unit] + np.sin(time) + trend[unit] * time + effect[unit] * treated
    y += shocks[unit, time] + random.normal(size=len(unit)) / 2
    roles = {"treatment": treated, "unit": unit, "time": time}
    return {"X": X[unit], "y": y, **roles, "truth": effect[unit]}


def parallel_trends(n: int, random: Generator, testing: bool = False) -> Draw:
    """A balanced panel of five periods. Adopters differ in their levels only."""
    return _panel(n, random, 0.0, 0.0, testing)


def diverging_trends(n: int, random: Generator, testing: bool = False) -> Draw:
    """Trends depend on the covariate that makes adoption likelier. A tenth of rows are absent."""
    return _panel(n, random, 0.4, 0.1, testing)


def _cutoff(n: int, random: Generator, compliers: float) -> Draw:
    X, running = random.normal(size=(n, 4)), 2 * random.beta(2, 3, n) - 1
    effect, taste = 1 + (X[:, 1] > 0) + 0.5 * np.tanh(X[:, 0]), random.random(n)
    complier = abs(taste - 0.5) < compliers / 2
    treated = np.where(complier, running >= 0, taste < 0.5)
    curve = running + 3 * running**2 * np.where(running >= 0, -1, 1)
    y = curve + X[:, 2] / 2 - taste + effect * treated + random.normal(size=n) / 2
    return {"X": X, "y": y, "running": running, "treatment": treated, "truth": effect}


def curved_cutoff(n: int, random: Generator) -> Draw:
    """A sharp design. The outcome bends in opposite ways on the two sides."""
    return _cutoff(n, random, 1.0)


def fuzzy_cutoff(n: int, random: Generator) -> Draw:
    """The same, but the cutoff decides the treatment of only six in ten."""
    return _cutoff(n, random, 0.6)


def confounded_dose(n: int, random: Generator) -> Draw:
    """The outcome levels off with the dose. A covariate raises both. `curve` has the true means.

    Only that is fit to be judged. The `truth` is the slope at each row's own dose.
    """
    X = random.normal(size=(n, 4))
    dose = 4 * expit(0.5 * X[:, 0] + 0.3 * X[:, 1] + random.normal(size=n))
    y = 2 * np.tanh(dose) + X[:, 0] + np.sin(X[:, 1]) + dose * X[:, 2] / 4 + random.normal(size=n)
    curve = {at: 2 * np.tanh(at) for at in (0.75, 1.5, 2.25, 3.0)}
    slope = 2 / np.cosh(dose) ** 2 + X[:, 2] / 4
    return {"X": X, "y": y, "treatment": dose, "truth": slope, "curve": curve}


DESIGNS = (parallel_trends, diverging_trends, curved_cutoff, fuzzy_cutoff, confounded_dose)
