"""Weighted means and regressions over the training rows, with cluster-robust errors."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from grf_kernels.arrays import Counts, Floats
from grf_pipeline.runtime.context import Context
from grf_pipeline.runtime.errors import InputError
from grf_pipeline.strategies.scores.intervals import Estimate
from grf_pipeline.tables.partitions import PartitionedTable
from grf_pipeline.tables.pooling import StandIns

HEAVY_TAILS = 6.0  # a kurtosis; normal noise has 3
FEW_EVENTS = 30


def _effective_count(sizes: Any) -> float:
    """How many equal parts would be as concentrated as these."""
    shares = sizes / sizes.sum()
    return float(1 / (shares**2).sum())


class Selection(NamedTuple):
    """The rows of a table that its array "inside" marks, unless they are all."""

    table: PartitionedTable
    context: Context
    is_all: bool


@dataclass(frozen=True)
class Population:
    """Some training rows, with weights ω that sum to 1. Methods take arrays over all the rows."""

    rows: Counts
    omega: Floats
    units: Counts  # numbered from 0 among these rows
    count: int  # G
    inflation: float = 1.0  # of variances, for any levels that were absorbed
    sizes: Floats | None = None  # if the rows are stand-ins, those of `StandIns`
    locate: Callable[[Counts], Selection] | None = None  # the real rows behind some stand-ins

    @classmethod
    def of(
        cls, weights: Floats, cluster: Any, inflation: float = 1.0, sizes: Any = None
    ) -> "Population":
        rows = np.arange(len(weights))
        units = rows if cluster is None else cluster
        return cls(rows, weights, units, 0, inflation, sizes)._weigh(rows, weights, units)

    @classmethod
    def of_pooled(cls, pooled: StandIns, inflation: float) -> "Population":
        return cls.of(pooled.weights, pooled.units, inflation, pooled.sizes)

    def _weigh(self, rows: Counts, weights: Floats, units: Any) -> "Population":
        counted = weights > 0
        distinct, units = np.unique(units[counted], return_inverse=True)
        if len(distinct) < 2:
            raise InputError(
                f"These rows come from {len(distinct)} cluster(s) or row(s) with weight, and a "
                "standard error needs two or more. Choose a larger group."
            )
        omega = weights[counted] / weights.sum()
        return replace(self, rows=rows[counted], omega=omega, units=units, count=len(distinct))

    def reweight(self, factor: Any) -> "Population":
        """Multiply the weights by `factor`, which may be a mask."""
        return self._weigh(self.rows, self.omega * factor[self.rows], self.units)

    def take(self, at: Counts) -> "Population":
        """The part at these positions among `rows`."""
        return self._weigh(self.rows[at], self.omega[at], self.units[at])

    @property
    def clustered(self) -> bool:
        return self.count < len(self.rows)

    @property
    def degrees(self) -> float:
        return self.count - 1

    def tally(self, marked: Any = None) -> int:
        """How many real rows there are, or how many are `marked`."""
        rows = self.rows if marked is None else self.rows[marked[self.rows] > 0]
        return len(rows) if self.sizes is None else round(self.sizes[0, rows].sum())

    def squares(self, weighted: Floats) -> Floats:
        """Terms whose sum is that of (ωc)² over the real rows, given ωc for these rows only."""
        return weighted**2 if self.sizes is None else weighted**2 / self.sizes[1, self.rows]

    def average(self, values: Floats) -> float:
        return float((self.omega * values[self.rows]).sum())

    def covariance(self, columns: Floats) -> Floats:
        """G/(G − 1) × Σ_g (Σ_{i∈g} ωᵢcᵢ)(…)′, for columns c that hold these rows only."""
        sums = np.array([np.bincount(self.units, self.omega * column) for column in columns.T])
        return np.einsum("ag,bg->ab", sums, sums) * self.inflation * self.count / (self.count - 1)

    def variance(self, column: Floats) -> float:
        """`covariance` for one column."""
        return float(self.covariance(column[:, None])[0, 0])

    def estimate(
        self, value: float, variance: float, loadings: Floats, residual: Floats
    ) -> Estimate:
        """For a value whose noise is Σ ω × loading × residual, over these rows only.

        Its degrees of freedom count the clusters that really carry that sum. If the residuals
        are mostly a few events, an arm that happened to get none shows no variance; so the
        variance is then at least what the residuals of all these rows imply.
        """
        reach = self.omega * abs(loadings)
        if not reach.any():
            return Estimate(value, np.sqrt(variance), self.degrees)
        reach = reach / (unit := reach.max())
        clusters = max(_effective_count(np.bincount(self.units, reach) ** 2), 2.0)
        stretch = np.sqrt(clusters / (clusters - 1) * (self.count - 1) / self.count)
        # Stand-ins for many rows have tails of their own making.
        squares = residual**2 * (self.tally() <= len(self.rows))
        if squares.any() and (kurtosis := len(squares) / _effective_count(squares)) > HEAVY_TAILS:
            floor = unit**2 * self.squares(reach).sum() * (self.omega * squares).sum()
            if _effective_count(reach**2) < FEW_EVENTS * kurtosis:
                variance = max(variance, floor)
        return Estimate(value, np.sqrt(variance), clusters - 1, stretch)

    def mean(self, values: Floats, *noise: Floats) -> Estimate:
        """The mean of scores. `noise` is their loadings and residuals, if they have such parts."""
        mean, scores = self.average(values), values[self.rows]
        parts = [part[self.rows] for part in noise] or [np.ones(len(scores)), scores - mean]
        return self.estimate(mean, self.variance(scores - mean), *parts)

    def regress(self, design: Floats, outcome: Floats) -> tuple[Floats, Floats, int]:
        """Least squares with clustered HC3: coefficients, their covariance, degrees of freedom.

        With M = D′ΩD, Cov = M⁻¹(Σ u_g u_g′)M⁻¹ for u_g = D_g′(I − D_g M⁻¹D_g′Ω_g)⁻¹Ω_g r_g. By
        Woodbury's identity u_g = D_g′Ω_g r_g + D_g′D_g (M − D_g′Ω_g D_g)⁻¹ D_g′Ω_g² r_g, which
        costs no more for large clusters than for small ones.
        """
        design, outcome, omega = design[self.rows], outcome[self.rows], self.omega[:, None]
        scale = np.sqrt((omega * design**2).sum(axis=0))
        design = design / np.where(scale > 0, scale, 1)
        gram = np.einsum("ia,ib->ab", omega * design, design)
        if np.linalg.eigvalsh(gram)[0] < 1e-12:
            raise InputError("The regression's columns are constant or collinear. Drop one.")
        inverse = np.linalg.inv(gram)
        coefficients = inverse @ np.einsum("ia,i->a", omega * design, outcome)
        scores = omega * design * (outcome - np.einsum("ia,a->i", design, coefficients))[:, None]
        if self.clustered:
            scores = self._leave_clusters_out(design, scores, gram)
        else:
            leverage = (omega * design * np.einsum("ia,ab->ib", design, inverse)).sum(axis=1)
            scores /= self._spare(1 - leverage)[:, None]
        covariance = inverse @ np.einsum("ia,ib->ab", scores, scores) @ inverse
        degrees = min(len(design) - len(gram), self.count - 1)
        return coefficients / scale, self.inflation * covariance / np.outer(scale, scale), degrees

    @staticmethod
    def _spare(shares: Floats) -> Floats:
        if shares.min() < 1e-12:
            raise InputError("One cluster or row alone fixes a coefficient. Drop that column.")
        return shares

    def _leave_clusters_out(self, design: Floats, scores: Floats, gram: Floats) -> Floats:
        size, omega = len(design), self.omega[:, None]
        add = scipy.sparse.csr_array((np.ones(size), (self.units, np.arange(size))))
        plain = np.stack([add @ (design * column[:, None]) for column in design.T], axis=1)
        inside = np.stack([add @ (omega * design * column[:, None]) for column in design.T], axis=1)
        self._spare(np.linalg.eigvalsh(gram - inside)[:, 0])
        correction = plain @ np.linalg.solve(gram - inside, (add @ (omega * scores))[:, :, None])
        return add @ scores + correction[:, :, 0]

    def folds(self, count: int, random: np.random.Generator) -> Counts:
        """A random fold for each of these rows. A cluster stays in one."""
        return (random.permutation(self.count) % count)[self.units]
