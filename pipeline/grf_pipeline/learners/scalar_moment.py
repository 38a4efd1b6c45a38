"""The moment s·d(y − θw) = 0 of one mean or one effect, and the loss that goes with it."""

from dataclasses import dataclass

import numpy as np

from grf_kernels.arrays import Counts, Floats, Indices
from grf_pipeline.moments.base import Moment
from grf_pipeline.tables.sample import Sample
from grf_pipeline.weightings.forest.settings import ForestSettings


def is_single(sample: Sample) -> bool:
    """Whether there is just one outcome and at most one treatment and instrument."""
    single = all(len(role.names) == 1 and not role.labels for role in sample.roles.values())
    return single and "regressors" not in sample.roles


def total(*factors: Floats) -> float:
    """Σ of a product, in an order that no thread count changes."""
    return float(np.einsum(",".join("i" * len(factors)) + "->", *factors))


@dataclass(frozen=True)
class ScalarMoment:
    """The instrument d in ψ = d·(y − θw) is 1 for a mean, and W − ê(X) for an effect.

    Where there is an outside instrument, d is the fitted first stage.

    The loss Σ s·d·θ(θw − 2y) is then, up to a constant, an estimate of the squared error of θ(x).
    """

    y: Floats
    w: Floats
    instrument: Floats
    weights: Floats
    cluster: Indices | None

    @classmethod
    def of(cls, sample: Sample, moment: Moment, settings: ForestSettings) -> "ScalarMoment":
        y = sample.residuals("outcome")[:, 0]
        weights = sample.target_weights(settings.equalize_cluster_weights)
        if sample.flat is not None:  # their effect is known, and would only dilute the others'
            weights = weights * ~sample.flat[:, 0]
        if not moment.assigned:
            return cls(y, np.ones(len(y)), np.ones(len(y)), weights, sample.cluster)
        roles = "outcome", "treatment", moment.assigned
        columns = (sample.residuals(role)[:, 0] for role in roles)
        y, w, z = (column - np.average(column, weights=weights) for column in columns)
        first_stage = total(weights, z, w) / (total(weights, z, z) or 1.0)
        return cls(y, w, first_stage * z, weights, sample.cluster)

    def take(self, rows: Counts) -> "ScalarMoment":
        cluster = None if self.cluster is None else self.cluster[rows]
        y, w, instrument = self.y[rows], self.w[rows], self.instrument[rows]
        return ScalarMoment(y, w, instrument, self.weights[rows], cluster)

    @property
    def informative(self) -> bool:
        """Whether the outcome varies, and the instrument moves the treatment at all."""
        varies = np.ptp(self.y[self.weights > 0]) > 0
        return bool(varies and self.curvature.sum() > 1e-12 * total(self.weights, self.w, self.w))

    @property
    def slopes(self) -> Floats:
        return self.weights * self.instrument * self.w

    @property
    def strength(self) -> float:
        """The instrument's robust first-stage F."""
        sums = self._by_cluster(self.slopes - self.curvature)
        variance = max(total(sums, sums), 1e-12 * total(self.slopes, self.slopes))
        return max(float(self.slopes.sum()), 0.0) ** 2 / variance

    @property
    def curvature(self) -> Floats:
        """What `slopes` average to, but never negative."""
        return self.weights * self.instrument**2

    def scores(self, theta: Floats | float) -> Floats:
        return self.weights * self.instrument * (self.y - theta * self.w)

    def level(self, theta: Floats | float = 0.0) -> float:
        """The constant that, added to θ, solves the moment."""
        return float(self.scores(theta).sum() / self.slopes.sum())

    def _by_cluster(self, values: Floats) -> Floats:
        return values if self.cluster is None else np.bincount(self.cluster, values).astype(float)

    def level_variance(self, theta: Floats) -> float:
        sums = self._by_cluster(self.scores(theta))
        return total(sums, sums) / float(self.slopes.sum()) ** 2

    def loss(self, first: Floats, second: Floats) -> float:
        """The loss of θ from two independent forests, free of their Monte Carlo noise.

        It is per unit of curvature, and relative to a constant. A row without θ gets the constant.
        """
        level = self.level()
        first, second = (np.nan_to_num(theta - level) for theta in (first, second))
        change = total(self.slopes, first, second) - total(self.scores(level), first + second)
        return change / float(self.curvature.sum())

    def noise(self, scores: Floats, directions: Floats) -> Floats:
        """The variance of Σ score × direction per unit of curvature, for each of (k, n) directions.

        It is never below the average over rows; clusters and uneven noise can raise it.
        """
        curvature = self.curvature
        means = np.einsum("ki,i->k", directions, curvature / curvature.sum())
        centred = directions - means[:, None]
        sums = centred * scores
        if self.cluster is not None:
            sums = np.array(list(map(self._by_cluster, sums)))
        sizes = np.einsum("ki,ki,i->k", centred, centred, curvature)
        along = np.einsum("kg,kg->k", sums, sums) / np.where(sizes > 0, sizes, np.inf)
        return np.maximum(along, total(scores, scores) / curvature.sum())
