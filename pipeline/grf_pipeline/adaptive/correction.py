"""The local linear correction: under α, θ may slope along a few covariates, with a ridge.

For a mean, regress y on (1, X − x). For an effect, regress y on (1, w, w(X − x), X − x), with the
lever in place of w among the instruments. The estimate is the coefficient of 1 or of w.
"""

from functools import cached_property
from typing import Any

import numpy as np

from grf_kernels.arrays import Counts
from grf_pipeline.adaptive.base import Refinement
from grf_pipeline.adaptive.line import Line
from grf_pipeline.backends.base import Backend
from grf_pipeline.errors import InputError
from grf_pipeline.forest.weighting import ForestWeighting
from grf_pipeline.inference.importance import split_frequency
from grf_pipeline.solvers.base import Solution, Solvable, Status, standardise
from grf_pipeline.solvers.local_fit import SINGULAR, LocalMoments, or_identity
from grf_pipeline.tables.covariates import Covariates
from grf_pipeline.weightings.base import Queries
from grf_pipeline.weightings.neighbourhoods import Neighbourhoods, Products

RIDGES = (0.001, 0.01, 0.03, 0.1, 0.3, 1.0, 10.0)  # in units of each covariate's variance
DEFAULT_COLUMNS, MOST_COLUMNS = 4, 30
MOST_JUDGING_ROWS = 20_000


def usable_columns(covariates: Covariates, names: Any) -> list[int]:
    """Those named; or for True, all that are complete and not categorical."""
    usable = [
        column
        for column, kind in enumerate(covariates.kinds)
        if kind != "category"
        and covariates.ranks[column].all()
        and np.isfinite(covariates.levels[column]).all()
    ]
    chosen = usable if names is True else [covariates.position(name) for name in names]
    if (
        not set(chosen) <= set(usable)
        or not chosen
        or (names is not True and len(chosen) > MOST_COLUMNS)
    ):
        raise InputError(
            f"linear_correction needs 1 to {MOST_COLUMNS} numeric covariates without blanks."
        )
    return chosen


class CorrectedEquations(Solvable):
    """It has a parameter for each ridge."""

    uses_points = True

    def __init__(self, forest: ForestWeighting, columns: Counts, ridges: Any) -> None:
        sample, self.columns, self.ridges = forest.sample, columns, ridges
        line = Line.of(sample, forest.settings)
        self.effect = "treatment" in sample.roles
        raw = np.column_stack([sample.covariates.column(column) for column in columns])
        X, self.centre, self.spread = standardise(raw)
        y, self.shift, self.unit = standardise(line.y[:, None])
        blocks = [np.ones_like(y), y]
        if self.effect:
            size = np.sqrt(line.curvature.sum() / line.weights.sum())
            design = np.column_stack([np.ones(len(y)), X])
            blocks += [own[:, None] / size * design for own in (line.w, line.lever)]
            self.shift, self.unit = np.zeros(1), self.unit / size
        values = np.hstack([*blocks, X])
        width = (1 + len(columns)) * self.effect
        self.w, self.z = (
            np.r_[first : first + width, 2 + 2 * width : values.shape[1]]
            for first in (2, 2 + width)
        )
        self.sufficient = self.products = Products.of(
            values, sample.weights, (self.z, [1, *self.w])
        )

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
            solved = (moments.mass > 0) & (
                np.linalg.svd(matrices, compute_uv=False)[:, -1] > SINGULAR
            )
            inverse = np.linalg.inv(or_identity(matrices, solved))
            theta, mix = (inverse @ target)[:, :, 0], (readout[:, None] @ inverse)[:, 0]
            level = 0.0 if self.effect else moments.means(y)[:, 0]
            estimates.append(np.where(solved, level + (readout * theta).sum(axis=1), np.nan))
            if errors:
                lever = moments.centred(
                    self.z, mix / moments.mass[:, None], (not self.effect) / moments.mass
                )
                residual = moments.centred(
                    np.append(y, self.w), np.column_stack([np.ones(len(x)), -theta])
                )
                variances.append(
                    np.where(solved, moments.variance([(lever, residual)], len(self.w) + 1), np.nan)
                )
        return Solution(
            self.shift + self.unit * np.column_stack(estimates),
            np.where(moments.mass > 0, Status.OK, Status.NO_NEIGHBOURS).astype(np.uint8),
            self.unit * np.sqrt(np.column_stack(variances)) if errors else None,
        )


class LinearCorrection(Refinement):
    name = "linear_correction"

    @classmethod
    def learn(cls, forest: ForestWeighting, backend: Backend) -> dict[str, Any]:
        sample, settings = forest.sample, forest.settings
        columns = np.array(usable_columns(sample.covariates, settings.linear_correction))
        if settings.linear_correction is True:
            columns = columns[
                np.argsort(-split_frequency(forest)[columns], kind="stable")[:DEFAULT_COLUMNS]
            ]
        if settings.ridge is not None:
            return {"columns": columns, "ridge": settings.ridge}
        rows = sample.spaced_rows(MOST_JUDGING_ROWS)
        found = forest.solve(
            CorrectedEquations(forest, columns, RIDGES),
            Queries(rows=rows),
            False,
            backend,
            "Choosing the ridge",
        )
        line = Line.of(sample, settings).take(rows)
        losses = [line.loss(theta, theta) for theta in found.estimate.T]
        return {"columns": columns, "ridge": RIDGES[int(np.argmin(losses))]}

    @cached_property
    def _equations(self) -> tuple[Solvable, Solvable]:
        sample, learnt = self.forest.sample, self.learnt
        return CorrectedEquations(
            self.forest, learnt["columns"], [learnt["ridge"]]
        ), self.moment.equations(sample)

    def solve(self, queries: Queries, errors: bool, backend: Backend, label: str) -> Solution:
        """The plain solve says where the effect is not identified, or the instrument is weak."""
        found = self.forest.solve(self._equations[0], queries, errors, backend, label)
        if "treatment" in (roles := self.forest.sample.roles):
            plain = self.forest.solve(
                self._equations[1], queries, errors and "instrument" in roles, backend, ""
            )
            found.status, found.diagnostics = plain.status, plain.diagnostics
            for part in (found.estimate, found.std_error):
                if part is not None:
                    part[np.isnan(plain.estimate)] = np.nan
        return found

    def describe(self) -> dict[str, Any]:
        names = self.forest.sample.covariates.names
        return {
            "columns": [names[column] for column in self.learnt["columns"]],
            "ridge": self.learnt["ridge"],
        }
