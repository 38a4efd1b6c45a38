"""Sets of labels whose levels are absorbed: least squares on their dummies, never stored dense."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
import scipy.sparse.linalg

from grf_kernels.arrays import Counts, Floats
from grf_pipeline.runtime.backend import Carried
from grf_pipeline.runtime.context import Context
from grf_pipeline.runtime.errors import InputError
from grf_pipeline.tables.columns import Columns, to_codes
from grf_pipeline.tables.partitions import LABELS, Arrays, Partition, add_up
from grf_pipeline.tables.whole_table import AnyTable

ROLE = "fixed_effects"  # a sample has it only until they are absorbed
ABSORBING = ("causal", "instrumental", "linear")  # the moments in which they add to the outcome
TOLERANCE, MOST_STEPS, NOTHING_LEFT = 1e-12, 5000, 1e-12
MOST_UNKNOWNS = 10_000_000  # levels × columns that are solved for together


def encode_levels(frame: pd.DataFrame) -> Columns:
    codes = [to_codes(frame[[name]], "fixed effect")[0] for name in frame]
    return Columns(list(frame), np.column_stack(codes).astype(float))


def _labels(partition: Partition) -> Any:
    """(sets, rows)"""
    sample = partition.sample
    return (partition.arrays[LABELS] if sample.links else sample.roles[ROLE].values).T


def _distinct_labels(partition: Partition) -> list[Any]:
    return list(map(np.unique, _labels(partition)))


def _join_labels(parts: list[list[Any]]) -> list[Any]:
    return [np.unique(np.concatenate(own)) for own in zip(*parts, strict=True)]


def _dummies(partition: Partition, known: Carried) -> Arrays:
    """Those of the levels that are "present", among the levels of all the sets."""
    firsts = np.cumsum([0, *map(len, known.value)])
    by_set = zip(firsts, known.value, _labels(partition), strict=False)
    levels = np.column_stack([first + labels.searchsorted(own) for first, labels, own in by_set])
    present, columns = np.unique(levels.ravel(), return_inverse=True)
    starts = np.arange(0, levels.size + 1, levels.shape[1])
    dummies = scipy.sparse.csr_array((np.ones(levels.size), columns, starts))
    return {"present": present, "dummies": dummies, "ones": np.ones((len(levels), 1))}


def _fitted(partition: Partition, effects: Carried) -> Floats:
    return partition.arrays["dummies"] @ effects.value[partition.arrays["present"]]


def _scaled(partition: Partition, key: str, span: slice, origin: Floats) -> Floats:
    return (partition.arrays[key][:, span] - origin[0]) / origin[1]


def _level_sums(partition: Partition, columns_of: Any, *common: Any) -> tuple[Counts, Floats]:
    weighted = partition.sample.weights[:, None] * columns_of(partition, *common)
    return partition.arrays["present"], partition.arrays["dummies"].T @ weighted


def _less_effects(
    partition: Partition, key: str, span: slice, origin: Floats, effects: Carried
) -> Arrays:
    columns = partition.arrays[key].copy()
    columns[:, span] -= origin[0] + origin[1] * _fitted(partition, effects)
    return {key: columns}


def _role_as_array(partition: Partition, role: str) -> Arrays:
    return {role: partition.sample.roles[role].values}


def _mean_squares(partition: Partition, role: str, rows: int) -> Floats:
    return (partition.arrays[role] ** 2).sum(axis=0) / rows


@dataclass(frozen=True)
class FixedEffects:
    """The client holds one number for each level and column. Only passes see the rows."""

    table: AnyTable  # with the dummies
    context: Context
    counts: list[int]  # of each set's levels

    @classmethod
    def of(cls, table: AnyTable, context: Context) -> "FixedEffects":
        known = table.total(context, _distinct_labels, _join_labels)
        return cls(table.derive(context, _dummies, Carried(known)), context, list(map(len, known)))

    @property
    def share(self) -> float:
        """Levels per row."""
        return sum(self.counts) / len(self.table)

    def _sums(self, table: AnyTable, width: int, *columns: Any) -> Floats:
        """(levels, width): weighted sums of the columns that a function and its arguments give."""
        sums = np.zeros((sum(self.counts), width))
        for present, own in table.map(self.context, _level_sums, *columns):
            sums[present] += own
        return sums

    @cached_property
    def _scales(self) -> Floats:
        """They give each dummy unit length under the weights, which speeds the solver."""
        sizes = self._sums(self.table, 1, _scaled, "ones", slice(None), np.array([0, 1]))
        return np.where(sizes > 0, sizes, np.inf) ** -0.5

    def _solve(self, sums: Floats) -> Floats:
        """The levels' effects, by conjugate gradients. The columns have about unit variance."""
        scales, width = self._scales, sums.shape[1]

        def multiply(unknowns: Floats) -> Floats:
            effects = Carried(scales * unknowns.reshape(-1, width))
            return (scales * self._sums(self.table, width, _fitted, effects)).ravel()

        normal = scipy.sparse.linalg.LinearOperator((sums.size,) * 2, multiply, dtype=float)
        close = TOLERANCE * np.sqrt(len(self.table) * width)
        found = scipy.sparse.linalg.cg(
            normal, (scales * sums).ravel(), rtol=TOLERANCE, atol=close, maxiter=MOST_STEPS
        )
        return scales * found[0].reshape(-1, width)

    def within(self, table: AnyTable, key: str) -> AnyTable:
        """The table, which has the dummies, with the residuals of that array in its place."""
        (core,), step = table.in_core(self.context, key), max(1, MOST_UNKNOWNS // sum(self.counts))
        for span in (slice(start, start + step) for start in range(0, core.shape[1], step)):
            means, spreads = core[:, span].mean(axis=0), core[:, span].std(axis=0)
            columns = key, span, np.array([means, np.where(spreads > 0, spreads, 1)])
            effects = self._solve(self._sums(table, len(means), _scaled, *columns))
            table = table.derive(self.context, _less_effects, *columns, Carried(effects))
        return table

    def _inflation(self) -> float:
        """The degrees of freedom that are lost. Clustering allows for levels within a cluster."""
        core, lost = self.table.core, 0
        for count, own in zip(self.counts, core.roles[ROLE].values.T.astype(int), strict=True):
            first = np.unique(own, return_index=True)[1]
            nested = core.cluster is not None and (core.cluster == core.cluster[first[own]]).all()
            lost += (count - 1) * (not nested)
        return len(self.table) / max(len(self.table) - lost, 1)

    def absorbed(self) -> AnyTable:
        """The table with only what varies within the levels, which must be something."""
        table, core, context = self.table, self.table.core, self.context
        roles = {role: own for role, own in core.roles.items() if role != ROLE}
        for role, own in roles.items():
            table = self.within(table.derive(context, _role_as_array, role), role)
            roles[role] = Columns(own.names, *table.in_core(context, role))
            left = table.total(context, _mean_squares, add_up, role, len(table))
            for column in np.flatnonzero(left <= NOTHING_LEFT * own.values.var(axis=0)):
                raise InputError(
                    f"The {role.removesuffix('s')} {own.names[column]!r} does not vary within the "
                    f"fixed effects {core.names(ROLE)}, so they absorb it. Remove one."
                )
        return table.recoded(replace(core, roles=roles, absorbed=self._inflation()))
