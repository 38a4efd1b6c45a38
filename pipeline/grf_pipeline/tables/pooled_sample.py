"""The roles of a partitioned table as a sample of stand-ins, for fits under uniform weights."""

from dataclasses import replace
from typing import Any

import numpy as np

from grf_kernels.arrays import Floats
from grf_pipeline.runtime.context import Context
from grf_pipeline.tables.covariates import Covariates
from grf_pipeline.tables.partitions import Partition, PartitionedTable
from grf_pipeline.tables.pooling import Rows, count_units, pool
from grf_pipeline.tables.sample import Sample

FEWEST_ROWS = 100_000


def _columns(sample: Sample, centred: bool) -> dict[str, Any]:
    tables = {role: columns.values for role, columns in sample.as_observed().roles.items()}
    tables |= {f"{role}_hat": fit for role, fit in sample.nuisances.items() if centred}
    columns = {}
    for key, values in tables.items():
        is_arm = (
            key in ("treatment", "instrument") and key in sample.roles and sample.is_discrete(key)
        )
        for position, column in enumerate(values.T):
            columns[f"{key} {position}"] = column.astype(bool) if is_arm else column
    return columns


def _describe(partition: Partition, centred: bool) -> Rows:
    return Rows(partition.sample.weights, _columns(partition.sample, centred))


def pooled_sample(table: PartitionedTable, context: Context, centred: bool) -> Sample:
    """It has no covariates. If `centred`, it keeps the nuisances."""
    core = table.coding.core
    units = count_units(core, (len(_columns(core, centred)) + 1) ** 2)
    pooled = pool(table, context, _describe, centred, units=units)

    # Corrections for small samples count the rows, so there must never be few.
    rows = np.tile(np.arange(len(pooled.weights)), -(-FEWEST_ROWS // len(pooled.weights)))

    def gather(key: str, like: Floats) -> Floats:
        columns = [pooled.columns[f"{key} {position}"] for position in range(like.shape[1])]
        return np.column_stack(columns).astype(float)[rows]

    fitted = [role for role in core.roles if f"{role}_hat 0" in pooled.columns]
    return Sample(
        Covariates([], False, np.empty((0, len(rows)), np.uint8), [], [], []),
        {role: replace(own, values=gather(role, own.values)) for role, own in core.roles.items()},
        np.unique(pooled.units[rows], return_inverse=True)[1].astype(np.uint32),
        pooled.weights[rows],
        {role: gather(f"{role}_hat", core.roles[role].values) for role in fitted},
    )
