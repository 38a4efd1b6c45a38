"""The order-statistic moment ψ = q − 1{Y ≤ θ}, solved by inverting the local distribution."""

import functools

import numpy as np

from grf_kernels.arrays import Floats
from grf_kernels.moments import distribution, quantile
from grf_pipeline.solvers.base import Z_95, Callbacks, Equations, Solution, Splitting, standardise
from grf_pipeline.solvers.mean import split_on_means
from grf_pipeline.solvers.neighbourhoods import Neighbourhoods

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
        self.levels, self.regression_splits = np.array(levels), regression_splits
        self.distinct, ranks = np.unique(outcome, return_inverse=True)
        self.ranks = ranks.astype(np.uint32)
        shift = ((len(self.distinct) - 1) // distribution.BANDS).bit_length()
        bands = (ranks >> shift).astype(np.uint8)
        unequal = weights if np.ptp(weights) else weights[:0]
        self.outcomes = distribution.Outcomes(self.ranks, shift, bands, unequal)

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
            work=quantile.work_size(len(levels)),
            visit=np.argsort(self.ranks, kind="stable").astype(np.uint32),
        )

    def pilot(self) -> tuple[Floats, Floats]:
        below = self.ranks[:, None] <= np.quantile(self.ranks, self._split_levels())
        return below.astype(float), np.empty((len(below), 0))

    def _invert(self, local: Neighbourhoods, levels: Floats) -> tuple[Floats, Floats, Floats]:
        """Quantiles at `levels` (q, k): their values, their ranks and the shares they reach."""
        size, (ranks, shares) = len(self.distinct), np.full((2, *levels.shape), np.nan)
        work = distribution.Work(
            local.tally(size),
            np.empty(distribution.BANDS + 1),
            np.empty(distribution.BANDS, np.uint32),
            np.empty(np.diff(local.sparse.starts).max(initial=0), np.uint32),
            **local.buffers.fill(ranks=(np.uint32, size), reached=(float, size)),
        )
        distribution.invert(local.sparse, self.outcomes, levels, work, (ranks, shares))
        values = self.distinct[np.nan_to_num(ranks).astype(int)]
        return np.where(np.isnan(ranks), np.nan, values), ranks, shares

    def solve(self, local: Neighbourhoods, errors: bool) -> Solution:
        """The estimate is the least Y whose cumulative weight F̂ reaches q.

        Its interval is Woodruff's, F̂⁻¹(q ± 1.96σ) for the standard error σ of F̂ at the estimate,
        which needs no density. The standard error is half the width of F̂⁻¹(q ± σ).
        """
        local, levels = local.unmerged(), np.tile(self.levels, (len(local.points), 1))
        estimate, ranks, shares = self._invert(local, levels)
        solution = Solution.of(estimate)
        if errors:
            shape = len(self.levels), len(local.sparse.rows)
            influence = local.buffers.get("influence", float, *shape)
            distribution.influence(local.sparse, self.outcomes, (ranks, shares), influence)
            margin = np.sqrt(local.variance(influence, fitted=1))
            shifted = [levels + multiple * margin for multiple in (-Z_95, -1, 1, Z_95)]
            ends = self._invert(local, np.hstack([*shifted, 0 * levels[:, :1]]))[0]
            # F̂ is 1 at the largest neighbour whatever the sample, so its spread says nothing there.
            blank = np.where((shares == 1) & (estimate > ends[:, -1:]), np.nan, 1.0)
            low, below, above, high = (part * blank for part in np.hsplit(ends[:, :-1], 4))
            # Within a run of ties F̂⁻¹ is flat, though the next value on either side is plausible.
            places = np.nan_to_num(ranks).astype(int)
            before, after = (self.distinct.take(places + step, mode="clip") for step in (-1, 1))
            low, high = np.where(low == high, before, low), np.where(low == high, after, high)
            solution.interval = np.stack([low, high], axis=-1)
            solution.std_error = np.where(above == below, (high - low) / Z_95, above - below) / 2
        return solution
