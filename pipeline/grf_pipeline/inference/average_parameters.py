"""Averages of a forest's parameters, debiased by one Newton step at each row.

A row's score is θ̂(x) − J(x)⁻¹ψ(θ̂(x), O), where a further forest fits J(x) = E[∂ψ/∂θ | x].
"""

from collections.abc import Callable

import numpy as np

from grf_kernels.arrays import Floats
from grf_pipeline.runtime.errors import InputError
from grf_pipeline.solvers.smooth import SmoothEquations
from grf_pipeline.tables.sample import Sample

Regress = Callable[[Floats], Floats]  # held-out means of columns (n, k), given the covariates
MOST_ENTRIES = 100  # of J


def _steps(psi: Floats, slopes: Floats, regress: Regress) -> Floats:
    """−J(x)⁻¹ψ, from each row's ψ (n, equations) and its slopes (n, equations, parameters)."""
    if slopes[0].size > MOST_ENTRIES:
        raise InputError(f"An average takes at most {MOST_ENTRIES} equations × parameters.")
    if count := int((~np.isfinite(slopes).all(axis=(1, 2))).sum()):
        raise InputError(
            f"{count:,} row(s) have no out-of-bag estimate, and an average needs them all. Raise "
            "n_estimators or min_node_size."
        )
    fitted = regress(slopes.reshape(len(psi), -1)).reshape(slopes.shape)
    return -(np.linalg.pinv(fitted, 1e-8) @ psi[:, :, None])[:, :, 0]


def linear_slopes(sample: Sample, units: Floats) -> Floats:
    """Each row's ∂ψ/∂θ, for regressors in these `units`: (n, k, k)."""
    scaled = sample.residuals("regressors") / units
    return -scaled[:, :, None] * scaled[:, None, :]


def linear_steps(sample: Sample, estimates: Floats, regress: Regress, units: Floats) -> Floats:
    """For each outcome, that of the intercept and then those of the slopes."""
    centred, given = sample.residuals("regressors"), sample.roles["regressors"].values
    outcomes, steps = sample.roles["outcome"].values.T, []
    weights = _steps(centred / units, linear_slopes(sample, units), regress) / units
    by_outcome = np.hsplit(estimates, len(outcomes))
    for y, less_fit, own in zip(outcomes, sample.residuals("outcome").T, by_outcome, strict=True):
        slopes = weights * (less_fit - (own[:, 1:] * centred).sum(axis=1))[:, None]
        explained = (own[:, 1:] * given + slopes * (given - centred)).sum(axis=1)
        steps += [y - explained - own[:, 0], slopes]
    return np.column_stack(steps)


def smooth_steps(equations: SmoothEquations, thetas: Floats, regress: Regress) -> Floats:
    """For the reported parameters. `thetas` has all of each row's."""
    psi, slopes = equations.by_row(thetas)
    return (_steps(psi, slopes, regress) * equations.scale) @ equations.readout.T


def require_scores(scores: Floats) -> Floats:
    if count := int((~np.isfinite(scores)).any(axis=1).sum()):
        raise InputError(f"{count:,} row(s) have no estimate, and an average needs them all.")
    return scores
