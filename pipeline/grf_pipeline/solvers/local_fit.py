"""Linear GMM at many queries at once, on standardised columns centred at their local means.

Shapes: q queries, K regressors, L instruments, O outcomes. Column 0 is the constant.
"""

from typing import Any

import numpy as np
import scipy.special

from grf_kernels.alpha.entries import Form
from grf_kernels.arrays import Counts, Flags, Floats
from grf_pipeline.solvers.neighbourhoods import Influence, Neighbourhoods, Products

SINGULAR = 1e-12  # for a variance relative to its second moment, or a correlation's eigenvalue


def form(columns: Any, slopes: Floats) -> Form:
    return Form(np.array(columns, np.uint32), np.ascontiguousarray(slopes))


def full_rank(matrices: Floats, diagonal: Floats) -> Flags:
    """Whether symmetric matrices are positive definite, in units where `diagonal` is 1."""
    units = np.sqrt(diagonal)
    scaled = matrices / units[:, :, None] / units[:, None, :]
    scaled[~np.isfinite(scaled)] = 0
    values = scaled[:, 0] if scaled.shape[1] == 1 else np.linalg.eigvalsh(scaled)
    return np.all(values > SINGULAR, axis=1)


def or_identity(matrices: Floats, usable: Flags) -> Floats:
    """One singular matrix would make LAPACK refuse the whole stack."""
    if usable.all():
        return matrices
    return np.where(usable[:, None, None], matrices, np.eye(*matrices.shape[1:]))


def _diagonal(matrices: Floats) -> Floats:
    return matrices.diagonal(axis1=1, axis2=2)


class LocalMoments:
    """Means and covariances under the weights αs."""

    def __init__(self, local: Neighbourhoods, products: Products) -> None:
        self.local, self.products = local, products
        sums = local.means(products)
        self.mass = sums[:, 0]
        self._moments = sums / self.mass[:, None]

    def means(self, columns: Counts) -> Floats:
        return self._moments.take(self.products.position[0].take(columns), axis=1)

    def covariance(self, first: Counts, second: Counts) -> Floats:
        product = self._moments.take(self.products.position[first[:, None], second], axis=1)
        return product - self.means(first)[:, :, None] * self.means(second)[:, None, :]

    def independent(self, columns: Counts) -> Flags:
        """Whether the columns vary here, and not in step with each other."""
        covariance = self.covariance(columns, columns)
        return full_rank(covariance, _diagonal(covariance) + self.means(columns) ** 2)

    def centred(self, columns: Counts, slopes: Floats, constant: Any = 0.0) -> Form:
        """constant + Σ slopes × (column − its local mean)."""
        offset = constant - (slopes * self.means(columns)).sum(axis=1)
        return form([0, *columns], np.column_stack([offset, slopes]))

    def variance(self, influence: Influence, fitted: int) -> Floats:
        return self.local.linear_variance(self.products, influence, fitted)


class LocalFit:
    """θ = H·g, where g is the mean of (1, z)y and the projection H is (q, 1 + K, 1 + L).

    It starts as two-stage least squares. θ is (q, 1 + K, O), led by the fit at the mean of w.
    """

    def __init__(self, moments: LocalMoments, y: Counts, w: Counts, z: Counts) -> None:
        self.moments, self.y, self.w, self.z = moments, y, w, z
        self.solved = (moments.mass > 0) & moments.independent(z)
        self._cross = moments.covariance(z, w)
        self._target = np.hstack([moments.means(y)[:, None], moments.covariance(z, y)])
        own_instruments = w.tolist() == z.tolist()
        spread = self._cross if own_instruments else moments.covariance(z, z)
        inverse: Any = np.linalg.inv(or_identity(spread, self.solved))
        if not own_instruments:
            self._first_stage = inverse @ self._cross
            explained = self._cross.mT @ self._first_stage
            self.solved &= full_rank(explained, _diagonal(moments.covariance(w, w)))
            self._precision = np.linalg.inv(or_identity(explained, self.solved))
            inverse = self._precision @ self._first_stage.mT
        self.project(self._with_constant(inverse))

    @staticmethod
    def _with_constant(blocks: Floats) -> Floats:
        out = np.zeros(np.add(blocks.shape, (0, 1, 1)))
        out[:, 0, 0], out[:, 1:, 1:] = 1.0, blocks
        return out

    def project(self, projection: Floats) -> None:
        self.projection, self.theta = projection, projection @ self._target

    def weigh(self, root: Floats) -> None:
        """Use the weight matrix root′root."""
        whitened = or_identity(root @ self._with_constant(self._cross), self.solved)
        self.project(np.linalg.pinv(whitened) @ root)

    def influence(self, outcome: int, mix: Floats) -> Influence:
        """sᵢ × mix·(1, zᵢ) × residualᵢ / Σαs, for `mix` (q, 1 + L)."""
        moments, theta, y = self.moments, self.theta[:, :, outcome], self.y[[outcome]]
        mix = mix / moments.mass[:, None]
        slopes = np.column_stack([np.ones(len(theta)), -theta[:, 1:]])
        offset = moments.means(y)[:, 0] - theta[:, 0]
        residual = moments.centred(np.append(y, self.w), slopes, offset)
        return [(moments.centred(self.z, mix[:, 1:], mix[:, 0]), residual)]

    def weigh_efficiently(self) -> tuple[dict[str, Floats], Flags]:
        """Take the second step of GMM. Return Hansen's J test, and where the step was possible."""
        local, size = self.moments.local, len(self.z) + 1
        terms = [self.influence(0, np.tile(unit, (len(self.solved), 1))) for unit in np.eye(size)]
        covariance, _ = local.sandwich(local.expand(self.moments.products, terms))
        usable = self.solved & full_rank(covariance, _diagonal(covariance))
        root = np.linalg.inv(np.linalg.cholesky(or_identity(covariance, usable)))
        self.weigh(root)
        misfit = root @ (self._target - self._with_constant(self._cross) @ self.theta)
        statistic = np.where(usable, (misfit**2).sum(axis=(1, 2)), np.nan)
        p_value = scipy.special.chdtrc(len(self.z) - len(self.w), statistic)
        return {"j_statistic": statistic, "j_p_value": p_value}, usable

    def first_stage(self, treatment: int) -> Floats:
        """A robust F statistic for one treatment, given the other regressors.

        As in Sanderson and Windmeijer, v = δ′w is the treatment less its 2SLS fit on the others,
        and γ′z is v's first stage. F is the squared t statistic of Cov(γ′z, v), over L − K + 1.
        """
        moments, diagonal = self.moments, self._precision[:, treatment, treatment]
        delta = self._precision[:, :, treatment] / diagonal[:, None]
        gamma = (self._first_stage * delta[:, None, :]).sum(axis=2)
        fitted = moments.centred(self.z, gamma / moments.mass[:, None])
        residual = moments.centred(np.append(self.w, self.z), np.hstack([delta, -gamma]))
        variance = moments.variance([(fitted, residual)], len(self.z) + 1)
        return 1 / (diagonal**2 * variance * (len(self.z) - len(self.w) + 1))
