"""The training sample: covariates, and every other column by its role."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from grf_kernels.arrays import Counts, Floats, Indices
from grf_pipeline.errors import InputError, fields_of
from grf_pipeline.tables.columns import Columns, as_frame, finite_columns
from grf_pipeline.tables.covariates import Covariates

ROLES = ("outcome", "treatment", "instrument", "regressors", "event")
_TABLES = ("covariates", "controls")


@dataclass(frozen=True)
class Sample:
    covariates: Covariates
    roles: dict[str, Columns]
    cluster: Indices | None = None  # numbered from 0
    sample_weight: Floats | None = None
    nuisances: dict[str, Floats] = field(default_factory=dict)  # E[role | X], shaped like the role
    controls: Covariates | None = None  # seen by the nuisance models only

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

    def spaced_rows(self, most: int) -> Counts:
        """Every so many rows, so that there are at most `most`."""
        return np.arange(0, len(self), -(-len(self) // most))

    def target_weights(self, equalize: bool) -> Floats:
        """How much each row counts in an average. Equalised clusters count once each."""
        return 1 / np.bincount(self.units)[self.units] if equalize else self.weights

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
            {role: replace(own, values=own.values[rows]) for role, own in self.roles.items()},
            cluster,
            None if self.sample_weight is None else self.sample_weight[rows],
            {role: fitted[rows] for role, fitted in self.nuisances.items()},
        )

    def state(self) -> dict[str, Any]:
        roles = {role: vars(columns) for role, columns in self.roles.items()}
        tables = {key: fields_of(own, Covariates) for key in _TABLES if (own := getattr(self, key))}
        return fields_of(self, Sample) | tables | {"roles": roles}

    @classmethod
    def restore(cls, state: dict[str, Any]) -> "Sample":
        roles = {role: Columns(**columns) for role, columns in state["roles"].items()}
        tables = {key: Covariates(**state[key]) for key in _TABLES if state[key]}
        fields: dict[str, Any] = state | tables | {"roles": roles}
        return cls(**fields)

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


def check_weights(data: Any) -> Floats:
    columns = finite_columns(as_frame(data, "sample_weight"), "sample weight")
    if len(columns.names) != 1:
        raise InputError("sample_weight must be one column.")
    weights, name = columns.values[:, 0], columns.names[0]
    if (weights < 0).any():
        row = int(np.argmax(weights < 0))
        raise InputError(
            f"The sample weight {name!r} is negative in data row {row + 1} ({weights[row]:g}). "
            "Weights must be zero or more."
        )
    if not weights.any():
        raise InputError(f"The sample weight {name!r} is zero in every row. Some must be positive.")
    return weights


def check_nuisance(data: Any, role: str, columns: Columns) -> Floats:
    """A known E[role | X]: a number, one number per column, or one value per row and column."""
    key, shape = f"{role}_hat", columns.values.shape
    constant = np.ndim(data) == 0 or (np.shape(data) == shape[1:] and shape[1] > 1)
    frame = as_frame(np.reshape(data, (1, -1)) if constant else data, key)
    if columns.labels is not None and set(frame.columns) == set(columns.names):
        frame = frame[columns.names]
    values = finite_columns(frame, key).values
    if not constant and values.shape != shape:
        raise InputError(f"{key} has shape {values.shape}, but the {role} has shape {shape}.")
    values = np.array(np.broadcast_to(values, shape))
    binary = np.isin(columns.values, (0, 1)).all(axis=0) & (role != "outcome")
    if ((values < 0) | (values > 1))[:, binary].any():
        raise InputError(f"{key} must lie between 0 and 1, because the {role} is 0 or 1.")
    return values
