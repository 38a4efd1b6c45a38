"""The moment s·d(y − θ′w) = 0 of means, effects or slopes, and the loss that goes with it."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from grf_kernels.arrays import Counts, Floats, Indices
from grf_pipeline.moments.base import Moment
from grf_pipeline.tables.sample import Sample
from grf_pipeline.weightings.forest.settings import ForestSettings

_BY_ROW = "y", "w", "instrument", "weights"


def is_single(sample: Sample) -> bool:
    """Whether there is just one outcome and at most one treatment and instrument."""
    single = all(len(role.names) == 1 and not role.labels for role in sample.roles.values())
    return single and "regressors" not in sample.roles


def multiplying_role(sample: Sample) -> str | None:
    """The role whose coefficients are estimated. A mean has none."""
    return next((role for role in ("treatment", "regressors") if role in sample.roles), None)


def multiplying_columns(sample: Sample, moment: Moment, role: str) -> list[int]:
    """All that role's columns but any baseline arm."""
    baseline = moment.baseline_of(sample)
    return [column for column, name in enumerate(sample.names(role)) if name != baseline]


def along(columns: Floats, theta: Floats) -> Floats:
    """θ′w for each outcome: (n, k) and (…, n or 1, outcomes × k) give (…, n, outcomes)."""
    theta = theta.reshape(*theta.shape[:-1], -1, columns.shape[1])
    return np.einsum("ik,...iok->...io", columns, theta)


@dataclass(frozen=True)
class LinearMoment:
    """The instrument d in ψ = d·(y − θ′w) is 1 for a mean, and W − ê(X) for an effect.

    Where there is an outside instrument, d is the fitted first stage.

    The loss Σ s·θ′d(θ′w − 2y) is then, up to a constant, an estimate of the squared error of θ(x).
    A θ is (n, parameters), listed by outcome. Sums use `einsum`, whose order no thread count
    changes.
    """

    y: Floats  # (n, outcomes)
    w: Floats  # (n, k)
    instrument: Floats  # (n, k)
    weights: Floats
    cluster: Indices | None
    origin: dict[str, Any] = field(default_factory=dict)  # how the columns were centred and scaled

    @classmethod
    def of(
        cls, sample: Sample, moment: Moment, settings: ForestSettings, like: Any = None
    ) -> "LinearMoment":
        """A partition's must be `like` that of the core."""
        y, origin = sample.residuals("outcome"), dict(like.origin) if like else {}
        weights = sample.target_weights(settings.equalize_cluster_weights)
        if sample.flat is not None:  # their effect is known, and would only dilute the others'
            weights = weights * ~sample.flat.all(axis=1)
        if not (role := multiplying_role(sample)):
            return cls(y, np.ones((len(y), 1)), np.ones((len(y), 1)), weights, sample.cluster)

        def centred(name: str, columns: Floats) -> Floats:
            if not like:
                origin[name] = np.average(columns, axis=0, weights=weights)
            return columns - origin[name]

        w = z = centred("w", sample.residuals(role)[:, multiplying_columns(sample, moment, role)])
        if "instrument" in sample.roles:
            z = centred("z", sample.residuals("instrument"))
            slope = np.einsum("i,ia,ia", weights, z, w) / (np.einsum("i,ia,ia", weights, z, z) or 1)
            z *= origin.setdefault("first stage", slope)
        return cls(centred("y", y), w, z, weights, sample.cluster, origin)

    def take(self, rows: Counts) -> "LinearMoment":
        cluster = None if self.cluster is None else self.cluster[rows]
        y, w, instrument = self.y[rows], self.w[rows], self.instrument[rows]
        return LinearMoment(y, w, instrument, self.weights[rows], cluster)

    def by_row(self) -> dict[str, Floats]:
        """The columns, so that those of several partitions can be joined."""
        return {name: getattr(self, name) for name in _BY_ROW}

    @classmethod
    def from_rows(cls, rows: dict[str, Any], clustered: bool) -> "LinearMoment":
        """From those of `by_row`, and the "keys" of the rows' units."""
        cluster = (
            np.unique(rows["keys"], return_inverse=True)[1].astype(np.uint32) if clustered else None
        )
        return cls(**{name: rows[name] for name in _BY_ROW}, cluster=cluster)

    @property
    def parameters(self) -> int:
        return self.y.shape[1] * self.w.shape[1]

    @cached_property
    def _weighted(self) -> Floats:
        return self.weights[:, None] * self.instrument

    @cached_property
    def slopes(self) -> Floats:
        """Σ s·dw′, (k, k)."""
        return np.einsum("ia,ib->ab", self._weighted, self.w)

    @cached_property
    def curvature(self) -> Floats:
        """Each row's s·d′d, which is never negative."""
        return np.einsum("ia,ia->i", self._weighted, self.instrument)

    @property
    def solvable(self) -> bool:
        """Whether the instrument moves every column of w, apart from the others."""
        sizes = np.sqrt(np.einsum("i,ia,ia->a", self.weights, self.w, self.w)) + 1e-150
        return bool(np.linalg.eigvalsh(self.slopes / np.outer(sizes, sizes))[0] > 1e-12)

    @property
    def informative(self) -> bool:
        """Whether there is anything to learn."""
        return bool(np.ptp(self.y[self.weights > 0], axis=0).any()) and self.solvable

    @property
    def strength(self) -> float:
        """A single instrument's robust first-stage F."""
        slopes = (self._weighted * self.w)[:, 0]
        sums = self.by_cluster((slopes - self.curvature)[:, None])
        variance = max((sums**2).sum(), 1e-12 * (slopes**2).sum())
        return max(float(slopes.sum()), 0.0) ** 2 / variance

    def by_cluster(self, values: Floats) -> Floats:
        """The sums of each column."""
        if self.cluster is None:
            return values
        return np.column_stack([np.bincount(self.cluster, column) for column in values.T])

    def residuals(self, theta: Floats) -> Floats:
        return self.y - along(self.w, np.atleast_2d(theta))

    def _influence(self, residuals: Floats) -> Floats:
        """Each row's share of the constant that solves the moment, (n, parameters)."""
        levers = np.einsum("ab,ib->ia", np.linalg.inv(self.slopes), self._weighted)
        return (residuals[:, :, None] * levers[:, None]).reshape(len(levers), -1)

    def level(self, theta: Floats | None = None) -> Floats:
        """The constant that, added to θ, solves the moment."""
        return self._influence(self.y if theta is None else self.residuals(theta)).sum(axis=0)

    def level_variance(self, theta: Floats) -> Floats:
        return (self.by_cluster(self._influence(self.residuals(theta))) ** 2).sum(axis=0)

    def loss(self, first: Floats, second: Floats) -> float:
        """The loss of θ from two independent forests, free of their Monte Carlo noise.

        It is per unit of curvature, and relative to a constant. A row without θ gets the constant.
        """
        level = self.level()
        first, second = (np.nan_to_num(theta - level) for theta in (first, second))
        change = along(self._weighted, first) * along(self.w, second)
        change -= along(self._weighted, first + second) * self.residuals(level)
        return float(change.sum() / self.curvature.sum())
