"""Carry what the core shows of the design to every row of a partitioned table."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy.special

from grf_kernels.arrays import Flags, Floats
from grf_pipeline.runtime.backend import Carried
from grf_pipeline.runtime.context import Context
from grf_pipeline.strategies.design.guards import Guards
from grf_pipeline.strategies.design.overlap import ROUNDING, Overlap, by_arm
from grf_pipeline.strategies.design.propensity import calibration_curve
from grf_pipeline.strategies.design.segments import Region, studied_part
from grf_pipeline.tables.partitions import Arrays, Partition, PartitionedTable, add_up
from grf_pipeline.tables.sample import Sample
from grf_pipeline.weightings.base import Queries
from grf_pipeline.weightings.forest.growth import Grower

SHARES = scipy.special.expit(np.linspace(-8, 8, 321))  # at which fitted propensities are binned


def _on_its_scale(sample: Sample, role: str) -> Floats:
    """A nuisance, on the scale on which strata shift it."""
    fit = sample.nuisances[role]
    return scipy.special.logit(fit.clip(1e-9, 1 - 1e-9)) if sample.is_assignment(role) else fit


def _shift(partition: Partition, shifts: Carried) -> Arrays:
    sample, arrays = partition.sample, {}
    assert sample.links
    anchors = sample.links.anchors
    for role, by_row in shifts.value.items():
        fit = _on_its_scale(sample, role) + np.where(anchors[:, None] < 0, 0, by_row[anchors])
        arrays[f"{role}_hat"] = scipy.special.expit(fit) if sample.is_assignment(role) else fit
    return arrays


def absorb_strata(
    table: PartitionedTable, before: Sample, after: Sample, context: Context
) -> PartitionedTable:
    """Shift each row's nuisances as the strata shifted those of its cluster in the core."""
    roles = [role for role, fit in after.nuisances.items() if fit is not before.nuisances[role]]
    shifts = {role: _on_its_scale(after, role) - _on_its_scale(before, role) for role in roles}
    return table.derive(context, _shift, Carried(shifts)) if roles else table


@dataclass(frozen=True)
class _Support:
    """Places rows outside the overlap, and says which arm or dose they lack."""

    guards: Guards
    role: str
    lacking: dict[int, Region]  # by column of the overlap, for those that any core row lacks

    @classmethod
    def learn(cls, guards: Guards, role: str, seed: int, context: Context) -> "_Support":
        (rows, part), lacking = studied_part(guards.sample), {}
        grower = Grower(part, seed)
        for column, marked in enumerate(guards.overlap.off_support[rows].T):
            if learnt := Region.learn(grower, marked, f"outside {column}", context):
                lacking[column] = Region.restore(guards.sample, learnt)
        return cls(guards, role, lacking)

    def off_support(self, sample: Sample, outside: Flags) -> Flags:
        overlap = self.guards.overlap
        if overlap.known and overlap.propensity is not None:
            varies = np.ptp(overlap.propensity, axis=0) > 0
            return (by_arm(sample.nuisances[self.role]) <= ROUNDING) & varies
        shares = np.zeros((len(sample), overlap.off_support.shape[1]))
        for column, region in self.lacking.items() if outside.any() else ():
            shares[outside, column] = region.shares(
                Queries(coded=sample.covariates)[outside], Context()
            )
        return outside[:, None] & ((shares > 0.5) | (shares == shares.max(axis=1, keepdims=True)))


def _place(partition: Partition, support: Carried) -> Arrays:
    sample, guards = partition.sample, support.value.guards
    outside, flat = guards.place(Queries.training(sample), Context())
    arrays = {"off_support": support.value.off_support(sample, outside)}
    return arrays | ({} if guards.sample.flat is None else {"flat": flat})


def _count_members(partition: Partition, role: str, edges: Floats) -> Floats:
    """(columns, 3, bins): within the overlap, the weight, its members and its fitted members."""
    sample, sums = partition.sample, []
    weights = sample.weights * ~partition.arrays["off_support"].any(axis=1)
    by_column = sample.roles[role].values.T, sample.nuisances[role].T, edges
    for member, fitted, own in zip(*by_column, strict=True):
        bins = own.searchsorted(fitted)
        sums.append([np.bincount(bins, weights * x, len(own) + 1) for x in (1, member, fitted)])
    return np.array(sums)


def _calibrate(partition: Partition, role: str, curves: list[Any]) -> Arrays:
    by_column = zip(partition.sample.nuisances[role].T, curves, strict=True)
    return {"propensity": np.column_stack([np.interp(fit, *curve) for fit, curve in by_column])}


def extend_design(
    table: PartitionedTable, guards: Guards, role: str, seed: int, context: Context
) -> PartitionedTable:
    """The table with its overlap. Estimated propensities are calibrated on all its rows."""
    support, overlap = _Support.learn(guards, role, seed, context), guards.overlap
    table = table.derive(context, _place, Carried(support), label="Finding the overlap")
    if overlap.known or overlap.propensity is None or overlap.decided:
        return table
    edges = np.quantile(guards.sample.nuisances[role], SHARES, axis=0).T.copy()
    sums = table.total(context, _count_members, add_up, role, edges)
    return table.derive(context, _calibrate, role, [calibration_curve(*own) for own in sums])


def overlap_of(partition: Partition, core: Overlap, role: str) -> Overlap:
    """That of one partition of such a table."""
    propensity = partition.arrays.get("propensity", partition.sample.nuisances[role])
    propensity = None if core.propensity is None else by_arm(propensity)
    return replace(core, off_support=partition.arrays["off_support"], propensity=propensity)
