"""Designs that are awkward as real studies are. They try the headline average and its interval.

A design with an instrument also says who is a "complier".
"""

import numpy as np
from numpy.random import Generator
from scipy.special import expit

from grf_kernels.arrays import Floats
from grf_pipeline.studies.designs.paper import Draw


def _people(n: int, random: Generator) -> tuple[Floats, Floats, Floats]:
    """Five normal covariates, the untreated outcome's mean, and the effect."""
    X = random.normal(size=(n, 5))
    return X, X[:, 0] + np.sin(X[:, 1]), 1 + 0.5 * np.tanh(X[:, 0] + X[:, 2])


def _encouraged(n: int, random: Generator, compliers: float, always: float, able: float) -> Draw:
    """Shares that comply, and that are always treated, among the share `able` to be treated."""
    X, level, effect = _people(n, random)
    z, taste = random.random(n) < expit(X[:, 0] / 2), random.random(n)
    eligible = X[:, 2] <= np.quantile(X[:, 2], able)
    complier = eligible & (always <= taste) & (taste < always + compliers)
    treated = (eligible & (taste < always)) | (complier & z)
    y = level + effect * treated - 3 * taste + random.normal(size=n)
    roles = {"treatment": treated, "instrument": z}
    return {"X": X, "y": y, **roles, "truth": effect, "complier": complier}


def weak_compliance(n: int, random: Generator) -> Draw:
    """One in 20 complies: F is about 4 at 1,500 rows."""
    return _encouraged(n, random, 0.05, 0.4, 1.0)


def one_sided_compliance(n: int, random: Generator) -> Draw:
    """Nobody is treated without the offer, and half of those offered take it up."""
    return _encouraged(n, random, 0.5, 0.0, 1.0)


def absent_compliance(n: int, random: Generator) -> Draw:
    """In a third of the covariates' space, nobody can take up the offer."""
    return _encouraged(n, random, 0.6, 0.0, 2 / 3)


def _observed(n: int, random: Generator, steepness: float, barred: float) -> Draw:
    X, level, effect = _people(n, random)
    eligible = X[:, 2] >= np.quantile(X[:, 2], barred)
    propensity = expit(steepness * (X[:, 0] + X[:, 1] / 2)) * eligible
    treated = random.random(n) < propensity
    y = level + effect * treated + random.normal(size=n)
    return {"X": X, "y": y, "treatment": treated, "truth": effect}


def good_overlap(n: int, random: Generator) -> Draw:
    """Confounded, but well posed: 98% of the propensities lie between 0.1 and 0.9."""
    return _observed(n, random, 0.8, 0.0)


def poor_overlap(n: int, random: Generator) -> Draw:
    """A third of the propensities lie below 0.05 or above 0.95."""
    return _observed(n, random, 2.7, 0.0)


def never_treated(n: int, random: Generator) -> Draw:
    """Three rows in ten, whose effects are low, are barred from the treatment."""
    return _observed(n, random, 0.5, 0.3)


def sharp_rule(n: int, random: Generator) -> Draw:
    """A score of two covariates decides the treatment. No average is identified."""
    return _observed(n, random, 1e9, 0.0)


def few_clusters(n: int, random: Generator, clusters: int = 12) -> Draw:
    """Half of a few clusters of uneven size are treated. Each has a level of its own."""
    X, level, effect = _people(n, random)
    sizes = np.linspace(1, 4, clusters)
    cluster = random.choice(clusters, n, p=sizes / sizes.sum())
    treated = (random.permutation(clusters) % 2 == 0)[cluster]
    y = level + effect * treated + random.normal(0, 0.5, clusters)[cluster] + random.normal(size=n)
    return {"X": X, "y": y, "treatment": treated, "cluster": cluster, "truth": effect}


def rare_outcome(n: int, random: Generator) -> Draw:
    """About 1 in 100 has the event, or half as many again if treated. A fifth are treated."""
    X, treated = random.normal(size=(n, 5)), random.random(n) < 0.2
    risk = 0.02 * expit(X[:, 0])
    y = random.random(n) < risk * (1 + 0.5 * treated)
    return {"X": X, "y": y, "treatment": treated, "truth": 0.5 * risk}


def heavy_tails(n: int, random: Generator) -> Draw:
    """Spending that is log-normal with σ = 1.5. Three in ten are treated, which adds a fifth."""
    X, treated = random.normal(size=(n, 5)), random.random(n) < 0.3
    mean = np.exp(X[:, 0] / 2)
    y = mean * (1 + 0.2 * treated) * random.lognormal(-1.125, 1.5, n)
    return {"X": X, "y": y, "treatment": treated, "truth": 0.2 * mean}


_COMPLIANCE = (weak_compliance, one_sided_compliance, absent_compliance)
_OVERLAP = (good_overlap, poor_overlap, never_treated, sharp_rule)
DESIGNS = (*_COMPLIANCE, *_OVERLAP, few_clusters, rare_outcome, heavy_tails)
