"""The order-statistic moment ψ = q − 1{Y ≤ θ}, solved by inverting the local distribution."""

import functools

import numpy as np

from grf_kernels import alpha
from grf_kernels.arrays import Floats
from grf_kernels.moments import quantile
from grf_pipeline.solvers.base import (
    Z_95,
    Callbacks,
    Equations,
    Solution,
    Splitting,
    Status,
    standardise,
)
from grf_pipeline.solvers.mean import split_on_means
from grf_pipeline.weightings.neighbourhoods import Neighbourhoods

MOST_SPLIT_LEVELS = 7  # finer bands cost time and add only noise to the splits


def _callbacks(exact: bool) -> Callbacks:
    if exact:
        return Callbacks(quantile.relabel_quantile, quantile.exact_quantile)
    return Callbacks(quantile.relabel_quantile)


class QuantileEquations(Equations):
    def __init__(
        self, outcome: Floats, weights: Floats, levels: list[float], regression_splits: bool
    ) -> None:
        self.parameters = [f"q{level:.10g}" for level in levels]
        self.levels, self.weights = np.array(levels), weights
        self.regression_splits = regression_splits
        self.distinct, ranks = np.unique(outcome, return_inverse=True)
        self.ranks = ranks.astype(np.uint32)

    def _split_levels(self) -> Floats:
        picks = np.linspace(0, len(self.levels) - 1, MOST_SPLIT_LEVELS).round().astype(int)
        return np.unique(np.sort(self.levels)[picks])

    def splitting(self, exact: bool) -> Splitting:
        outcome = standardise(self.distinct[self.ranks][:, None])[0]
        if self.regression_splits:
            return split_on_means(outcome)
        levels = self._split_levels()
        return Splitting(
            functools.partial(_callbacks, exact),
            outcome if exact else self.ranks[:, None].astype(float),
            outputs=len(levels),
            settings=levels,
            work=(2 * len(levels), 3),
            visit=np.argsort(self.ranks, kind="stable").astype(np.uint32),
        )

    def pilot(self) -> tuple[Floats, Floats]:
        below = self.ranks[:, None] <= np.quantile(self.ranks, self._split_levels())
        return below.astype(float), np.empty((len(below), 0))

    def _invert(self, distribution: alpha.Sparse, levels: Floats) -> tuple[Floats, Floats, Floats]:
        """Quantiles at `levels` (q, k): their values, their ranks and the shares they reach."""
        ranks, shares = np.full(levels.shape, np.nan), np.full(levels.shape, np.nan)
        quantile.invert(distribution, np.ascontiguousarray(levels), ranks, shares)
        values = self.distinct[np.nan_to_num(ranks).astype(int)]
        return np.where(np.isnan(ranks), np.nan, values), ranks, shares

    def solve(self, local: Neighbourhoods, errors: bool) -> Solution:
        """The estimate is the least Y whose cumulative weight F̂ reaches q.

        Its interval is Woodruff's, F̂⁻¹(q ± 1.96σ) for the standard error σ of F̂ at the estimate,
        which needs no density. The standard error is half the width of F̂⁻¹(q ± σ).
        """
        sparse = local.sparse
        distribution = alpha.Sparse(*map(np.zeros_like, sparse))
        tally = alpha.new_tally(len(self.distinct))
        quantile.distribute(sparse, self.ranks, self.weights, tally, distribution)
        levels = np.tile(self.levels, (len(local.points), 1))
        estimate, ranks, shares = self._invert(distribution, levels)
        status = np.where(np.isnan(estimate[:, 0]), Status.NO_NEIGHBOURS, Status.OK)
        solution = Solution(estimate, status.astype(np.uint8))
        if errors:
            influence = np.empty((len(self.levels), len(sparse.rows)))
            quantile.influence(sparse, self.ranks, self.weights, (ranks, shares), influence)
            margin = np.sqrt(local.variance(influence, fitted=1))
            # F̂ is 1 at the largest neighbour whatever the sample, so its spread says nothing there.
            margin[(shares == 1) & (np.diff(distribution.starts) > 1)[:, None]] = np.nan
            low, below, above, high = (
                self._invert(distribution, levels + multiple * margin)[0]
                for multiple in (-Z_95, -1, 1, Z_95)
            )
            solution.interval = np.stack([low, high], axis=-1)
            solution.std_error = (above - below) / 2
        return solution
