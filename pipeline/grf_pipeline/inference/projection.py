"""Regressions on fitted effects and scores: the calibration test and the best linear projection."""

import numpy as np

from grf_kernels.arrays import Floats
from grf_pipeline.strategies.scores.contrast import Contrast
from grf_pipeline.strategies.scores.intervals import Estimate, SummaryRow
from grf_pipeline.strategies.scores.population import Population


def calibration(
    population: Population,
    outcome: Floats,
    fitted: Floats,
    treatment: Floats,
    prefix: str = "",
    product: Floats | None = None,
) -> list[SummaryRow]:
    """Regress the outcome on the treatment × the mean fit, and × the deviation from it.

    Both coefficients are 1 for a calibrated fit. Tests are one-sided: out-of-bag fits lean
    against their own row, so a negative coefficient is no evidence. A constant term is left out.
    Stand-ins bring the `product` of the treatment and the fit as a column of its own.
    """
    mean = population.average(fitted)
    terms = {"mean": treatment * mean, "differential": treatment * (fitted - mean)}
    if product is not None:
        terms["differential"] = product - terms["mean"]
    if mean == 0:
        del terms["mean"]
    if np.ptp(fitted[population.rows]) <= 1e-12 * abs(mean):
        del terms["differential"]
    if not terms:
        return []
    slopes, covariance, degrees = population.regress(np.column_stack(list(terms.values())), outcome)
    errors = np.sqrt(np.diag(covariance))
    return [
        Estimate(slope, error, degrees).row("calibration", prefix + name, one_sided=True)
        for name, slope, error in zip(terms, slopes, errors, strict=True)
    ]


def projection(
    population: Population, contrast: Contrast, columns: Floats, quantity: str, names: list[str]
) -> list[SummaryRow]:
    """Regress the scores on an intercept and `columns`, centred first to keep their precision."""
    means = np.array([population.average(column) for column in columns.T])
    design = np.column_stack([np.ones(len(columns)), columns - means])
    slopes, covariance, degrees = contrast.project(population, design)
    back = np.eye(len(slopes))
    back[0, 1:] = -means
    errors = np.sqrt(np.diag(back @ covariance @ back.T))
    terms = zip(names, back @ slopes, errors, strict=True)
    return [Estimate(slope, error, degrees).row(quantity, name) for name, slope, error in terms]
