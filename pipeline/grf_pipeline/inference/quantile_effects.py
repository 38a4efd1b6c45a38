"""Differences between the quantiles that the outcome would have if everyone were in each arm.

An arm's distribution function is doubly robust. As in Kallus, Mao and Uehara (2024), a forest fits
only the chance of lying below a first estimate of each quantile.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from grf_kernels.arrays import Floats
from grf_pipeline.runtime.errors import InputError
from grf_pipeline.strategies.scores.contrast import Arms
from grf_pipeline.strategies.scores.intervals import Estimate, SummaryRow
from grf_pipeline.strategies.scores.population import Population

QUARTILES, MOST_LEVELS = (0.25, 0.5, 0.75), 99
FEWEST_BEYOND = 5  # rows of each arm, on either side of a quantile
Regress = Callable[[Floats, Floats], Floats]  # held-out means of columns, fitted under weights


def check_levels(quantiles: Any) -> Floats:
    levels = np.atleast_1d(quantiles)
    numeric = levels.ndim == 1 and levels.dtype.kind == "f" and 0 < len(levels) <= MOST_LEVELS
    if not (numeric and ((levels > 0) & (levels < 1)).all()):
        raise InputError(
            f"quantiles = {quantiles!r} is not valid: give up to {MOST_LEVELS} levels, each "
            "strictly between 0 and 1."
        )
    return levels


def _of_arm(
    outcome: Floats, inverse: Floats, levels: Floats, population: Population, regress: Regress
) -> tuple[Floats, Floats]:
    """The quantiles, and each row's influence on them. `inverse` is 1{in the arm}/propensity."""
    rows, omega = population.rows, population.omega
    y, inverse = outcome[rows], inverse[rows] / population.average(inverse)
    order = np.flatnonzero(inverse)[np.argsort(y[inverse > 0], kind="stable")]
    if min(levels.min(), 1 - levels.max()) * len(order) < FEWEST_BEYOND:
        raise InputError(f"An arm has only {len(order):,} rows, too few for so extreme a quantile.")
    reached = np.cumsum((omega * inverse)[order])

    def invert(shares: Floats) -> Floats:
        return y[order][reached.searchsorted(shares).clip(max=len(order) - 1)]

    member = np.zeros(len(outcome))
    member[rows[order]] = 1
    fitted = regress((outcome[:, None] <= invert(levels)).astype(float), member)[rows]
    shifted = levels - omega @ (fitted * (1 - inverse[:, None]))
    quantiles = invert(shifted)
    scores = fitted + inverse[:, None] * ((y[:, None] <= quantiles) - fitted)
    scores -= omega @ scores
    # Woodruff's slope, across the interval of the share, in place of a density.
    spans = 2.5 * np.sqrt(np.diag(population.covariance(scores))) + 1e-12
    return quantiles, -scores * (invert(shifted + spans) - invert(shifted - spans)) / (2 * spans)


def quantile_effects(
    outcome: Floats,
    arms: Arms,
    levels: Floats,
    population: Population,
    regress: Regress,
    names: tuple[str, str],
) -> list[SummaryRow]:
    """`names` are the quantity, and what leads each term."""
    (low, on_low), (high, on_high) = (
        _of_arm(outcome, inverse, levels, population, regress) for inverse in arms.inverse_weights
    )
    errors = np.sqrt(np.diag(population.covariance(on_high - on_low)))
    return [
        Estimate(effect, error, population.degrees).row(names[0], f"{names[1]}q{level:g}")
        for level, effect, error in zip(levels, high - low, errors, strict=True)
    ]
