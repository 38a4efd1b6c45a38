"""A few wild cells, such as 9999 for "unknown", would steer a trend that all rows share."""

from dataclasses import replace

import numpy as np

from grf_kernels.arrays import Floats
from grf_pipeline.runtime.errors import Warn
from grf_pipeline.tables.sample import Sample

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


def tame(sample: Sample, warn: Warn) -> Sample:
    """The sample with the wild cells of its roles pulled in. It keeps what was `observed`."""
    roles, observed = dict(sample.roles), {}
    for role, given in sample.roles.items():
        columns = [pull_in(column) for column in given.values.T]
        for name, column, tamed in zip(given.names, given.values.T, columns, strict=True):
            if len(wild := np.flatnonzero(tamed != column)):
                roles[role] = replace(given, values=np.column_stack(columns))
                observed[role] = given.values
                warn(
                    f"The {role.removesuffix('s')} {name!r} has {len(wild):,} wild value(s), such "
                    f"as {column[wild[0]]:g} in data row {wild[0] + 1}. Row estimates count it as "
                    f"{tamed[wild[0]]:g}; averages count it in full. If it is a code, blank it."
                )
    return replace(sample, roles=roles, observed=observed) if observed else sample
