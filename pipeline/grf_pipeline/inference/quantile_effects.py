"""Differences between the quantiles that the outcome would have if everyone were in each arm.

An arm's distribution function is doubly robust. As in Kallus, Mao and Uehara (2024), a forest fits
only the chance of lying below a first estimate of each quantile.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from grf_kernels.arrays import Floats
from grf_pipeline.learners.nuisances import Nuisances
from grf_pipeline.runtime.backend import Carried
from grf_pipeline.runtime.errors import InputError
from grf_pipeline.strategies.scores.intervals import Estimate
from grf_pipeline.strategies.scores.population import Population
from grf_pipeline.tables.columns import Columns
from grf_pipeline.tables.partitions import Partition, add_up
from grf_pipeline.tables.pooling import Rows, count_units, pool
from grf_pipeline.tables.whole_table import AnyTable

QUARTILES, MOST_LEVELS = (0.25, 0.5, 0.75), 99
FEWEST_BEYOND = 5  # rows of each arm, on either side of a quantile


def check_levels(quantiles: Any) -> Floats:
    levels = np.atleast_1d(quantiles)
    numeric = levels.ndim == 1 and levels.dtype.kind == "f" and 0 < len(levels) <= MOST_LEVELS
    if not (numeric and ((levels > 0) & (levels < 1)).all()):
        raise InputError(
            f"quantiles = {quantiles!r} is not valid: give up to {MOST_LEVELS} levels, each "
            "strictly between 0 and 1."
        )
    return levels


@dataclass(frozen=True)
class _Distribution:
    """Weights at some `values`, and spread evenly between them. A whole table has none between."""

    values: Floats
    masses: Floats  # just below each value, and at it, in turn

    @staticmethod
    def tally(values: Floats, outcome: Floats, weights: Floats) -> Floats:
        places = values[:-1].searchsorted(outcome)
        bins = 2 * places + (outcome >= values[places])
        return np.bincount(bins, weights, 2 * len(values)).astype(float)

    def invert(self, shares: Floats) -> Floats:
        reached = np.cumsum(self.masses)
        return np.interp(shares * reached[-1], reached, self.values.repeat(2))


def _sums(partition: Partition, arm: int, values: Carried) -> list[Floats]:
    """The distribution's masses; then the sums of 1 and of the fits, plainly and reweighted."""
    arrays = partition.arrays
    weights = np.array([arrays["weight"], arrays["weight"] * arrays["inverse"][:, arm]])
    masses = _Distribution.tally(values.value, arrays["response"], weights[1])
    return [masses, weights.sum(axis=1), np.einsum("ki,il->kl", weights, arrays["fit"])]


def _scores(partition: Partition, arm: int, quantiles: Floats, mean_inverse: float) -> Rows:
    arrays, fitted = partition.arrays, partition.arrays["fit"]
    below = arrays["response"][:, None] <= quantiles
    scores = fitted + arrays["inverse"][:, [arm]] / mean_inverse * (below - fitted)
    return Rows(arrays["weight"], {str(level): own for level, own in enumerate(scores.T)})


def _of_arm(
    table: AnyTable, arm: int, levels: Floats, nuisances: Nuisances, inflation: float
) -> tuple[Floats, Floats, Population]:
    """The quantiles, and the influence on them of each row or stand-in in the population."""
    context, sample = nuisances.context, nuisances.sample
    y, weights, inverse = table.in_core(context, "response", "weight", "inverse")
    member = (weights := weights * inverse[:, arm]) > 0
    if min(levels.min(), 1 - levels.max()) * member.sum() < FEWEST_BEYOND:
        raise InputError(
            f"Only {member.sum():,} rows of an arm grow the trees, too few for so extreme a "
            "quantile."
        )
    values = np.unique(y[member])
    first = _Distribution(values, _Distribution.tally(values, y, weights)).invert(levels)
    in_arm = replace(nuisances, sample=replace(sample, sample_weight=sample.weights * member))
    table = nuisances.apply(
        in_arm.grow(Columns([], (y[:, None] <= first) + 0.0), "quantile"), table
    )
    masses, sizes, fits = table.total(context, _sums, add_up, arm, Carried(values))
    shifted = levels + np.diff(fits / sizes[:, None], axis=0)[0]
    invert, units = _Distribution(values, masses).invert, count_units(table.core, len(levels))
    quantiles = invert(shifted)
    common = arm, quantiles, sizes[1] / sizes[0]
    pooled = pool(table, context, _scores, *common, units=units, spread=False)
    population = Population.of_pooled(pooled, inflation)
    scores = np.column_stack(list(pooled.columns.values()))[population.rows]
    scores -= population.omega @ scores
    # Woodruff's slope, across the interval of the share, in place of a density.
    spans = 2.5 * np.sqrt(np.diag(population.covariance(scores))) + 1e-12
    slopes = (invert(shifted + spans) - invert(shifted - spans)) / (2 * spans)
    return quantiles, -scores * slopes, population


def quantile_effects(
    table: AnyTable, levels: Floats, nuisances: Nuisances, inflation: float
) -> list[Estimate]:
    """The table has each row's "response", "weight" and "inverse": 1{in an arm}/its propensity."""
    (low, on_low, population), (high, on_high, _) = (
        _of_arm(table, arm, levels, nuisances, inflation) for arm in (0, 1)
    )
    errors = np.sqrt(np.diag(population.covariance(on_high - on_low)))
    return [Estimate(*own, population.degrees) for own in zip(high - low, errors, strict=True)]
