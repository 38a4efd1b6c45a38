"""A few wild cells, such as 9999 for "unknown", would steer a trend that all rows share."""

from dataclasses import replace
from typing import Any

import numpy as np

from grf_kernels.arrays import Floats
from grf_pipeline.runtime.cautions import Caution, Warn
from grf_pipeline.runtime.context import Context
from grf_pipeline.tables.partitions import Arrays, Partition, PartitionedTable
from grf_pipeline.tables.sample import ROLES, Sample

GAP = 4.0  # how many times further out than any other value a wild one lies
SPREADS = 15.0  # and how many standard deviations of the others
MOST_WILD, FEWEST_ORDINARY = 0.01, 20  # among the rows that differ from the median


def pull_in(column: Floats) -> Floats:
    """The column with its wild values moved to the nearest ordinary one; itself, without any."""
    distances = abs(column - np.median(column))
    differing = np.count_nonzero(distances)
    if differing <= FEWEST_ORDINARY:
        return column
    most = max(1, int(MOST_WILD * differing))
    furthest = np.sort(np.partition(distances, -most - 1)[-most - 1 :])
    for edge in np.flatnonzero(furthest[1:] > GAP * furthest[:-1]):
        ordinary = column[distances <= furthest[edge]]
        if furthest[edge + 1] > SPREADS * ordinary.std():
            return column.clip(ordinary.min(), ordinary.max())
    return column


def _warning(role: str, name: str, count: int, row: int, given: float, tamed: float) -> Caution:
    return Caution(
        "wild_values",
        f"The {role.removesuffix('s')} {name!r} has {count:,} wild value(s), such as {given:g} in "
        f"data row {row + 1}. Row estimates count it as {tamed:g}; averages count it in full. If "
        "it is a code, blank it.",
    )


def tame(sample: Sample, warn: Warn) -> Sample:
    """The sample with the wild cells of its roles pulled in. It keeps what was `observed`."""
    roles, observed = dict(sample.roles), {}
    for role, given in sample.roles.items():
        columns = [pull_in(column) for column in given.values.T]
        for name, column, tamed in zip(given.names, given.values.T, columns, strict=True):
            if len(wild := np.flatnonzero(tamed != column)):
                roles[role] = replace(given, values=np.column_stack(columns))
                observed[role] = given.values
                warn(_warning(role, name, len(wild), wild[0], column[wild[0]], tamed[wild[0]]))
    return replace(sample, roles=roles, observed=observed) if observed else sample


def _tame_partition(partition: Partition, limits: dict[str, Floats]) -> Arrays:
    arrays = {}
    for role, (lowest, highest, middle, reach) in limits.items():
        values = partition.sample.roles[role].values
        if (wild := abs(values - middle) > reach).any():
            arrays[role] = np.where(wild, values.clip(lowest, highest), values)
            arrays[f"observed {role}"] = values
    return arrays


def _find_wild(partition: Partition) -> dict[tuple[str, str], tuple[Any, ...]]:
    """By role and column: how many cells were tamed; then the first's row, value and new value."""
    found = {}
    for role, given in partition.sample.observed.items():
        tamed = partition.sample.roles[role]
        for name, before, after in zip(tamed.names, given.T, tamed.values.T, strict=True):
            if len(wild := np.flatnonzero(before != after)):
                found[role, name] = len(wild), wild[0], before[wild[0]], after[wild[0]]
    return found


def tame_table(table: PartitionedTable, tamed: Sample, context: Context) -> PartitionedTable:
    """Pull in the cells that would be wild beside the `tamed` core."""
    limits = {}
    for role in (role for role in tamed.roles if role in ROLES):
        values = tamed.roles[role].values
        distances = abs(values - (middle := np.median(values, axis=0)))
        reach = np.maximum(GAP * distances.max(axis=0), SPREADS * values.std(axis=0))
        reach[np.count_nonzero(distances, axis=0) <= FEWEST_ORDINARY] = np.inf
        limits[role] = np.array([values.min(axis=0), values.max(axis=0), middle, reach])
    table, wild = table.derive(context, _tame_partition, limits), dict[Any, list[Any]]()
    for start, found in zip(table.edges, table.map(context, _find_wild), strict=False):
        for column, (count, row, *values) in found.items():
            wild.setdefault(column, [0, start + row, *values])[0] += count
    for column, details in wild.items():
        context.warn(_warning(*column, *details))
    return table
