"""The local linear correction: under α, θ may slope along a few covariates, with a ridge.

For a mean, regress y on (1, X − x). For an effect, regress y on (1, w, w(X − x), X − x), with the
first stage in place of w among the instruments. The estimate is the coefficient of 1 or of w.
"""

from functools import cached_property
from typing import Any

import numpy as np

from grf_kernels.arrays import Counts
from grf_pipeline.learners.base import Problem
from grf_pipeline.learners.predictors import ForestPredictor
from grf_pipeline.runtime.context import Context
from grf_pipeline.runtime.errors import InputError
from grf_pipeline.solvers.base import Solution, Solvable, Status, standardise
from grf_pipeline.solvers.local_fit import SINGULAR, LocalMoments, or_identity
from grf_pipeline.solvers.neighbourhoods import Neighbourhoods, Products
from grf_pipeline.tables.covariates import Covariates
from grf_pipeline.weightings.base import Queries

RIDGES = (0.001, 0.01, 0.03, 0.1, 0.3, 1.0, 10.0)  # in units of each covariate's variance
DEFAULT_COLUMNS, MOST_COLUMNS = 4, 30
MOST_JUDGING_ROWS = 20_000


def usable_columns(covariates: Covariates, names: Any) -> list[int]:
    """Those named; or for True, all that are complete and not categorical."""
    complete = np.flatnonzero(covariates.is_complete & ~covariates.is_category).tolist()
    usable = [column for column in complete if np.isfinite(covariates.levels[column]).all()]
    chosen = usable if names is True else [covariates.position(name) for name in names]
    too_many = names is not True and len(chosen) > MOST_COLUMNS
    if not chosen or too_many or not set(chosen) <= set(usable):
        raise InputError(
            f"linear_correction needs 1 to {MOST_COLUMNS} numeric covariates without blanks."
        )
    return chosen


class CorrectedEquations(Solvable):
    """It has a parameter for each ridge."""

    uses_points = True

    def __init__(self, plain: ForestPredictor, columns: Counts, ridges: Any) -> None:
        sample, self.columns, self.ridges = plain.weighting.sample, columns, ridges
        linear, self.effect = plain.linear_moment(), bool(plain.moment.assigned)
        raw = np.column_stack([sample.covariates.column(column) for column in columns])
        X, self.centre, self.spread = standardise(raw)
        y, self.shift, self.unit = standardise(linear.y)
        blocks = [np.ones_like(y), y]
        if self.effect:
            size = np.sqrt(linear.curvature.sum() / linear.weights.sum())
            design = np.column_stack([np.ones(len(y)), X])
            blocks += [factor / size * design for factor in (linear.w, linear.instrument)]
            self.shift, self.unit = np.zeros(1), self.unit / size
        values = np.hstack([*blocks, X])
        width = (1 + len(columns)) * self.effect
        slopes = np.arange(2 + 2 * width, values.shape[1])  # the columns of X
        self.w, self.z = (np.r_[first : first + width, slopes] for first in (2, 2 + width))
        self.products = Products.of(values, sample.weights, (self.z, [1, *self.w]))
        self.sufficient = self.products

    def solve(self, local: Neighbourhoods, errors: bool) -> Solution:
        moments, y = LocalMoments(local, self.products), np.array([1])
        x = (local.points[:, self.columns] - self.centre) / self.spread
        # A query that lacks a value takes its neighbours' mean, and so gets no correction in it.
        x = np.where(np.isfinite(x), x, means := moments.means(self.w[-len(self.columns) :]))
        readout = np.column_stack([np.ones(len(x)), x, 0 * x]) if self.effect else x - means
        cross, target = moments.covariance(self.z, self.w), moments.covariance(self.z, y)
        penalised, estimates, variances = np.diag(np.arange(len(self.w)) >= self.effect), [], []
        for ridge in self.ridges:
            matrices = np.nan_to_num(cross + ridge * penalised)
            smallest = np.linalg.svd(matrices, compute_uv=False)[:, -1]
            solved = (moments.mass > 0) & (smallest > SINGULAR)
            inverse = np.linalg.inv(or_identity(matrices, solved))
            theta, mix = (inverse @ target)[:, :, 0], (readout[:, None] @ inverse)[:, 0]
            level = 0.0 if self.effect else moments.means(y)[:, 0]
            estimates.append(np.where(solved, level + (readout * theta).sum(axis=1), np.nan))
            if errors:
                constant = (not self.effect) / moments.mass
                loading = moments.centred(self.z, mix / moments.mass[:, None], constant)
                slopes = np.column_stack([np.ones(len(x)), -theta])
                residual = moments.centred(np.append(y, self.w), slopes)
                variance = moments.variance([(loading, residual)], len(self.w) + 1)
                variances.append(np.where(solved, variance, np.nan))
        return Solution(
            self.shift + self.unit * np.column_stack(estimates),
            np.where(moments.mass > 0, Status.OK, Status.NO_NEIGHBOURS).astype(np.uint8),
            self.unit * np.sqrt(np.column_stack(variances)) if errors else None,
        )


class LinearCorrection(ForestPredictor):
    name = "linear_correction"

    def learn(self, problem: Problem, context: Context) -> dict[str, Any]:
        forest, sample, settings = self.weighting, problem.sample, self.weighting.settings
        columns = np.array(usable_columns(sample.covariates, settings.linear_correction))
        if settings.linear_correction is True:
            by_importance = np.argsort(-forest.split_frequency()[columns], kind="stable")
            columns = columns[by_importance[:DEFAULT_COLUMNS]]
        if settings.ridge is not None:
            return {"columns": columns, "ridge": settings.ridge}
        rows = sample.spaced_rows(MOST_JUDGING_ROWS)
        equations = CorrectedEquations(self, columns, RIDGES)
        by_ridge = forest.solve(equations, Queries(rows=rows), context, label="Choosing the ridge")
        judged = self.linear_moment().take(rows)
        losses = [judged.loss(theta, theta) for theta in by_ridge.estimate.T[:, :, None]]
        return {"columns": columns, "ridge": RIDGES[int(np.argmin(losses))]}

    @cached_property
    def _corrected(self) -> CorrectedEquations:
        return CorrectedEquations(self, self.learnt["columns"], [self.learnt["ridge"]])

    def predict(
        self, queries: Queries, context: Context, errors: bool = False, label: str = ""
    ) -> Solution:
        """The plain solve says where the effect is not identified, or is in doubt."""
        solution = self.weighting.solve(self._corrected, queries, context, errors, label)
        if self.moment.assigned:
            plain = super().predict(queries, context, errors and self.equations.diagnoses)
            solution.status, solution.diagnostics = plain.status, plain.diagnostics
            solution.blank(np.isnan(plain.estimate))
        return solution

    def describe(self) -> dict[str, Any]:
        names = self.weighting.sample.covariates.names
        columns = [names[column] for column in self.learnt["columns"]]
        return {"method": self.name, "columns": columns, "ridge": self.learnt["ridge"]}
