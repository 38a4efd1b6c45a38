"""Choose a bandwidth, or a number of neighbours, by leave-one-cluster-out cross-validation."""

from dataclasses import replace

import numpy as np
from scipy.spatial import KDTree

from grf_kernels.arrays import Counts
from grf_pipeline.runtime.context import Context
from grf_pipeline.solvers.base import Equations
from grf_pipeline.solvers.linear import LinearEquations, Variables
from grf_pipeline.weightings.base import Queries
from grf_pipeline.weightings.distance import DistanceWeighting

HELD_OUT_ROWS = 1000
MOST_NEIGHBOURS = 5000
CANDIDATES = 12


def _candidates(pilot: DistanceWeighting, held_out: Counts, fewest: int) -> list[DistanceWeighting]:
    """Neighbourhoods on a geometric grid, from a few rows to most of a small sample."""
    most = min(len(pilot.sample) - 1, MOST_NEIGHBOURS)
    sizes = np.unique(np.geomspace(min(fewest, most), most, CANDIDATES).astype(int))
    if pilot.neighbors:
        return [pilot.resized(int(size)) for size in sizes]
    points = pilot.sample.covariates.values() / pilot.scale
    radii = np.median(KDTree(points).query(points[held_out[:200]], sizes + 1)[0], axis=0)
    if most < MOST_NEIGHBOURS or not radii.any():  # a near-global fit is affordable, or all ties
        radii = np.append(radii, max(1.0, 2 * radii[-1]))
    radii = np.unique(radii[radii > 0])
    width = 0.4 if pilot.kernel == "gaussian" else 1.0  # about the same variance
    return [pilot.resized(None, radius * width) for radius in radii]


def cross_validate(
    pilot: DistanceWeighting, equations: Equations, seed: int, context: Context
) -> DistanceWeighting:
    """The candidate under which the moment's pilot regression best predicts held-out rows.

    `pilot` has the covariates' standard deviations as its scale.
    """
    outcomes, regressors = equations.pilot()
    weights = pilot.sample.weights
    y, w = Variables(outcomes), Variables(regressors)
    regression = LinearEquations(y, w, weights, intercept=True)
    counted = np.flatnonzero(weights)
    rows = np.sort(np.random.default_rng(seed).permutation(counted)[:HELD_OUT_ROWS])
    design = np.column_stack([np.ones(len(rows)), regressors[rows]])
    # A row without a local fit is charged the error of the overall mean.
    fallback = outcomes[rows] - np.average(outcomes, axis=0, weights=weights)

    def loss(candidate: DistanceWeighting) -> float:
        fit = candidate.solve(regression, Queries(rows=rows), context, label="Cross-validating")
        coefficients = fit.estimate.reshape(len(rows), outcomes.shape[1], -1)
        errors = outcomes[rows] - (coefficients * design[:, None, :]).sum(axis=2)
        errors = np.where(np.isnan(errors), fallback, errors)
        return float((weights[rows, None] * errors**2).sum())

    best = min(_candidates(pilot, rows, 10 * design.shape[1]), key=loss)
    return replace(best)  # with an index in its own units, as it will have once it is stored
