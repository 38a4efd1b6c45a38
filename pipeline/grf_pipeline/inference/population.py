"""Weighted means and regressions over the training rows, with cluster-robust errors."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse

from grf_kernels.arrays import Counts, Floats
from grf_pipeline.errors import InputError


@dataclass(frozen=True)
class Population:
    """Some training rows, with weights ω that sum to 1. Methods take arrays over all the rows."""

    rows: Counts
    omega: Floats
    units: Counts  # numbered from 0 among these rows
    count: int  # G

    @classmethod
    def of(cls, weights: Floats, cluster: Any, rows: Counts | None = None) -> "Population":
        rows = np.arange(len(weights)) if rows is None else rows
        return cls._weigh(rows, weights[rows], rows if cluster is None else cluster[rows])

    @classmethod
    def _weigh(cls, rows: Counts, weights: Floats, units: Any) -> "Population":
        counted = weights > 0
        distinct, units = np.unique(units[counted], return_inverse=True)
        if len(distinct) < 2:
            raise InputError(
                f"These rows come from {len(distinct)} cluster(s) or row(s) with weight, and a "
                "standard error needs two or more. Choose a larger group."
            )
        return cls(rows[counted], weights[counted] / weights.sum(), units, len(distinct))

    def tilt(self, factor: Any) -> "Population":
        """Multiply the weights by `factor`, which may be a mask."""
        return self._weigh(self.rows, self.omega * factor[self.rows], self.units)

    def take(self, positions: Counts) -> "Population":
        return self._weigh(self.rows[positions], self.omega[positions], self.units[positions])

    @property
    def clustered(self) -> bool:
        return self.count < len(self.rows)

    @property
    def degrees(self) -> float:
        return self.count - 1 if self.clustered else np.inf

    def average(self, values: Floats) -> float:
        return float((self.omega * values[self.rows]).sum())

    def variance(self, own: Floats) -> float:
        """V(c) = G/(G − 1) × Σ_g (Σ_{i∈g} ωᵢcᵢ)², for `own` values c of these rows only."""
        sums = np.bincount(self.units, self.omega * own)
        return float((sums**2).sum()) * self.count / (self.count - 1)

    def mean(self, values: Floats) -> tuple[float, float, float]:
        """The mean, its standard error and that error's degrees of freedom."""
        mean = self.average(values)
        return mean, np.sqrt(self.variance(values[self.rows] - mean)), self.degrees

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
        return coefficients / scale, covariance / np.outer(scale, scale), len(design) - len(gram)

    @staticmethod
    def _spare(shares: Floats) -> Floats:
        if shares.min() < 1e-12:
            raise InputError("One cluster or row alone fixes a coefficient. Drop that column.")
        return shares

    def _leave_clusters_out(self, design: Floats, scores: Floats, gram: Floats) -> Floats:
        size, omega = len(design), self.omega[:, None]
        add = scipy.sparse.csr_array((np.ones(size), (self.units, np.arange(size))))
        plain = np.stack([add @ (design * column[:, None]) for column in design.T], axis=1)
        own = np.stack([add @ (omega * design * column[:, None]) for column in design.T], axis=1)
        self._spare(np.linalg.eigvalsh(gram - own)[:, 0])
        correction = plain @ np.linalg.solve(gram - own, (add @ (omega * scores))[:, :, None])
        return add @ scores + correction[:, :, 0]

    def folds(self, count: int, random: np.random.Generator) -> Counts:
        """A random fold for each of these rows. A cluster stays in one."""
        return (random.permutation(self.count) % count)[self.units]
