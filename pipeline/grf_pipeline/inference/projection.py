"""Regressions on fitted effects and scores: the calibration test and the best linear projection."""

import numpy as np

from grf_kernels.arrays import Floats
from grf_pipeline.inference.contrast import Complied, Contrast
from grf_pipeline.inference.population import Population
from grf_pipeline.inference.results import Row, row


def calibration(
    population: Population, outcome: Floats, fitted: Floats, lever: Floats, prefix: str = ""
) -> list[Row]:
    """Regress the outcome on lever × the mean fit and lever × the deviation from it.

    Both coefficients are 1 for a calibrated fit. Tests are one-sided: out-of-bag fits lean
    against their own row, so a negative coefficient is no evidence. A constant term is left out.
    """
    mean = population.average(fitted)
    terms = {"mean": lever * mean, "differential": lever * (fitted - mean)}
    if mean == 0:
        del terms["mean"]
    if np.ptp(fitted[population.rows]) <= 1e-12 * abs(mean):
        del terms["differential"]
    if not terms:
        return []
    slopes, covariance, degrees = population.regress(np.column_stack(list(terms.values())), outcome)
    return [
        row(
            "calibration",
            prefix + name,
            slopes[k],
            np.sqrt(covariance[k, k]),
            degrees,
            one_sided=True,
        )
        for k, name in enumerate(terms)
    ]


def _among_compliers(
    population: Population, contrast: Complied, design: Floats
) -> tuple[Floats, Floats, int]:
    """Solve Σ ω A (reduced form − first stage × A′β) = 0, which weighs x by its compliance."""
    rows, omega = population.rows, population.omega
    design, reduced = design[rows], contrast.net(np.zeros(1))[rows]
    exposed = design * contrast.exposure[rows, None]
    inverse = np.linalg.inv(np.einsum("i,ia,ib->ab", omega, design, exposed))
    slopes = inverse @ np.einsum("i,ia,i->a", omega, design, reduced)
    residual = reduced - np.einsum("ia,a->i", exposed, slopes)
    covariance = inverse @ population.covariance(design * residual[:, None]) @ inverse.T
    return slopes, covariance, population.count - len(slopes)


def projection(
    population: Population, contrast: Contrast, columns: Floats, quantity: str, names: list[str]
) -> list[Row]:
    """Regress the scores on an intercept and `columns`, centred first to keep their precision."""
    means = np.array([population.average(column) for column in columns.T])
    design = np.column_stack([np.ones(len(columns)), columns - means])
    slopes, covariance, degrees = population.regress(
        design, contrast.scores
    )  # refuses collinearity
    if isinstance(contrast, Complied):
        slopes, covariance, degrees = _among_compliers(population, contrast, design)
    back = np.eye(len(slopes))
    back[0, 1:] = -means
    errors = np.sqrt(np.diag(back @ covariance @ back.T))
    return [
        row(quantity, *found, degrees) for found in zip(names, back @ slopes, errors, strict=True)
    ]
