"""The training sample: covariates, and every other column by its role."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from grf_kernels.arrays import Counts, Flags, Floats, Indices, Uint64s
from grf_pipeline.runtime.errors import InputError
from grf_pipeline.tables.columns import Columns
from grf_pipeline.tables.covariates import Covariates

ROLES = ("outcome", "treatment", "instrument", "regressors", "event")  # that a ψ may read
ALL_ROLES = (*ROLES, "unit", "time", "running", "fixed_effects")
LABEL_ROLES = ("unit", "fixed_effects")  # whose values only tell rows apart
CLUSTERED_LEVELS = 50  # a set of fixed effects with so many is the default cluster


def scrambled(numbers: Any, seed: int = 0) -> Uint64s:
    """A hash of each whole number, under this seed."""
    salt = pd.util.hash_array(np.array([seed % 2**64], np.uint64))
    return pd.util.hash_array(np.ravel(numbers).astype(np.uint64) ^ salt).reshape(np.shape(numbers))


class Links(NamedTuple):
    """How the rows of a partition relate to the core of their table (see partitions.py)."""

    keys: Uint64s  # a hash of the seed and the row's unit
    anchors: Counts  # a core row of the same unit, or −1
    in_core: Flags
    trends: dict[str, Floats]  # the values of trends that have been evaluated there, by their name

    def take(self, rows: Any) -> "Links":
        trends = {name: values[rows] for name, values in self.trends.items()}
        return Links(self.keys[rows], self.anchors[rows], self.in_core[rows], trends)


@dataclass(frozen=True)
class Sample:
    covariates: Covariates
    roles: dict[str, Columns]
    cluster: Indices | None = None  # numbered from 0
    sample_weight: Floats | None = None
    nuisances: dict[str, Floats] = field(default_factory=dict)  # E[role | X], shaped like the role
    controls: Covariates | None = None  # seen by the nuisance models only
    observed: dict[str, Floats] = field(default_factory=dict)  # roles whose wild cells were tamed
    flat: Flags | None = None  # (n, outcomes): in a segment where that outcome never varies
    links: Links | None = None  # of a partition's rows
    absorbed: float | None = None  # if fixed effects were: the factor on variances for them

    def __len__(self) -> int:
        return int(self.covariates.ranks.shape[1])

    @property
    def units(self) -> Indices:
        """Each row's sampling unit: its cluster, or itself."""
        return np.arange(len(self), dtype=np.uint32) if self.cluster is None else self.cluster

    @property
    def weights(self) -> Floats:
        """Sample weights with mean 1, so that a common factor changes nothing."""
        if self.sample_weight is None:
            return np.ones(len(self))
        relative = self.sample_weight / self.sample_weight.max()
        return relative / relative.mean()

    def default_cluster(self) -> tuple[str, int] | None:
        """The role and the column of any labels whose rows depend on each other by design."""
        for role in (role for role in LABEL_ROLES if role in self.roles):
            levels = self.roles[role].values.max(axis=0) + 1
            if role == "unit" or levels.max() >= CLUSTERED_LEVELS:
                return role, int(levels.argmax())
        return None

    def spaced_rows(self, most: int) -> Counts:
        """Every so many rows, so that there are at most `most`."""
        return np.arange(0, len(self), -(-len(self) // most))

    def target_weights(self, equalize: bool) -> Floats:
        """How much each row counts in an average. Equalised clusters count once each."""
        return 1 / np.bincount(self.units)[self.units] if equalize else self.weights

    def design_effect(self, residual: Floats) -> float:
        """By how much clusters and weights raise the variance of a residual's mean. At least 1."""
        sums = np.bincount(self.units, self.weights * residual)
        return max(1.0, float((sums**2).sum() / ((self.weights * residual**2).sum() or 1.0)))

    def as_observed(self) -> "Sample":
        """With any wild cells as they were given."""
        given = {role: replace(self.roles[role], values=raw) for role, raw in self.observed.items()}
        return replace(self, roles=self.roles | given, observed={})

    @cached_property
    def confounders(self) -> Covariates:
        """The covariates, then the controls."""
        return self.covariates.beside(self.controls) if self.controls else self.covariates

    def take(self, rows: Counts) -> "Sample":
        """Some of the rows, without the controls."""
        cluster = None
        if self.cluster is not None:
            cluster = np.unique(self.cluster[rows], return_inverse=True)[1].astype(np.uint32)
        return Sample(
            self.covariates.take(rows),
            {role: replace(full, values=full.values[rows]) for role, full in self.roles.items()},
            cluster,
            None if self.sample_weight is None else self.sample_weight[rows],
            {role: fitted[rows] for role, fitted in self.nuisances.items()},
            flat=None if self.flat is None else self.flat[rows],
        )

    def identity(self) -> tuple[Any, ...]:
        """All but the covariates and controls, for a checkpoint's key."""
        values = {role: columns.values for role, columns in self.roles.items()}
        return values, self.nuisances, self.cluster, self.sample_weight, self.flat

    def with_outcomes(self, outcomes: Floats) -> "Sample":
        """With these columns, already centred, as its outcomes."""
        columns = Columns([f"y{index}" for index in range(outcomes.shape[1])], outcomes)
        nuisances = {role: fit for role, fit in self.nuisances.items() if role != "outcome"}
        return replace(self, roles=self.roles | {"outcome": columns}, nuisances=nuisances)

    def is_discrete(self, role: str) -> bool:
        """Whether the role is arms, or one column of 0 and 1."""
        columns = self.roles[role]
        binary = len(columns.names) == 1 and np.isin(columns.values, (0, 1)).all()
        return bool(columns.labels or binary)

    def is_assignment(self, role: str) -> bool:
        """Whether the role's nuisance fit is a propensity."""
        return role != "outcome" and self.is_discrete(role)

    def names(self, role: str) -> list[str]:
        return self.roles[role].names if role in self.roles else []

    def residuals(self, role: str) -> Floats:
        """The role's columns less their nuisance fit, if they have one: (n, columns)."""
        if role not in self.roles:
            return np.empty((len(self), 0))
        return self.roles[role].values - self.nuisances.get(role, 0.0)

    def require_variation(self, role: str) -> None:
        counted = self.weights > 0
        for name, column in zip(self.names(role), self.roles[role].values.T, strict=True):
            if np.ptp(column[counted]) == 0:
                rows = "every row" if counted.all() else "every row that has weight"
                raise InputError(
                    f"The {role.removesuffix('s')} {name!r} is constant: it is "
                    f"{column[counted][0]:g} in {rows}. Its coefficient needs rows that differ."
                )
