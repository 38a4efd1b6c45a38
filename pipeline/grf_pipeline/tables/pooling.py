"""A few weighted rows that stand in for all those of a partitioned table.

Rows that share a unit, a label and some flags make a *cell*. Its weight, means and covariances add
across partitions. With k columns, k + 1 *stand-ins* reproduce them exactly. So any weighted sum of
a column, or of a product of two, is the table's own, within every unit. Averages, regressions and
their clustered errors need nothing else, and so run on the stand-ins unchanged.

Past a limit, units are merged at random. Errors stay valid, with a little noise of their own.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
import scipy.sparse

from grf_kernels.arrays import Counts, Flags, Floats, Uint64s
from grf_pipeline.runtime.context import Context
from grf_pipeline.runtime.errors import InputError
from grf_pipeline.tables.partitions import Partition
from grf_pipeline.tables.sample import Sample
from grf_pipeline.tables.whole_table import AnyTable, WholeTable

UNIT_BITS, LABEL_BITS, FLAG_BITS = 20, 12, 32  # of a cell's key
MOST_UNITS, FEWEST_UNITS = 2**14, 2**9
MOST_MOMENTS = 2_700_000  # labels × units × columns²
MOST_COLUMNS = 60
STEP_COST = 10  # numbers for each step and unit, in `pool_along`


class Rows(NamedTuple):
    """What one partition gives to be pooled. Rows without weight are left out."""

    weights: Floats
    columns: dict[str, Any]  # flags, or numbers
    labels: Counts | int = 0


@dataclass(frozen=True)
class Cells:
    flags: list[str]
    numbers: list[str]
    keys: Uint64s
    weights: Floats
    counts: Floats  # (cells, 2): the rows, and the sum of their squared weights
    means: Floats  # (cells, numbers)
    scatter: Floats | None  # (cells, pairs of numbers): weighted sums of products about the means


@dataclass(frozen=True)
class StandIns:
    columns: dict[str, Any]
    labels: Counts
    weights: Floats
    units: Any  # None, for real rows without clusters
    # (2, stand-ins): the real rows that each stands for; and as many of equal weight.
    sizes: Floats | None


def _collapse(parts: Cells, spread: bool) -> Cells:
    """Join those that share a key."""
    keys, cells = np.unique(parts.keys, return_inverse=True)
    entries = np.ones(len(cells)), (cells, np.arange(len(cells)))
    add = scipy.sparse.csr_array(entries, shape=(len(keys), len(cells)))
    weights, scatter = add @ parts.weights, None
    means = add @ (parts.weights[:, None] * parts.means) / weights[:, None]
    if spread:
        gaps = parts.means - means[cells]
        weighted = parts.weights[:, None] * gaps
        scatter = np.hstack([add @ (weighted[:, [a]] * gaps[:, a:]) for a in range(gaps.shape[1])])
        scatter += 0 if parts.scatter is None else add @ parts.scatter
    return Cells(parts.flags, parts.numbers, keys, weights, add @ parts.counts, means, scatter)


def _merge(parts: list[Cells]) -> Cells:
    spread = parts[0].scatter is not None
    names = ("keys", "weights", "counts", "means", *["scatter"] * spread)
    joined: dict[str, Any] = {
        name: np.concatenate([getattr(part, name) for part in parts]) for name in names
    }
    return _collapse(replace(parts[0], **joined), spread)


def _blank(name: str) -> str:
    return f"{name} is blank"


def with_blanks(columns: dict[str, Any]) -> dict[str, Any]:
    """Columns whose blanks will come back in the stand-ins."""
    numbers = {name: own for name, own in columns.items() if own.dtype != bool}
    blanks = {_blank(name): ~np.isfinite(own) for name, own in numbers.items()}
    filled = {name: np.where(blanks[_blank(name)], 0, own) for name, own in numbers.items()}
    return columns | filled | blanks


def _cells_of(
    partition: Partition, describe: Callable[..., Rows], units: int, spread: bool, *common: Any
) -> Cells:
    (weights, columns, labels), links = describe(partition, *common), partition.sample.links
    assert links
    flags = [name for name, own in columns.items() if own.dtype == bool]
    numbers = [name for name in columns if name not in flags]
    if len(flags) > FLAG_BITS or len(numbers) > MOST_COLUMNS:
        raise InputError(
            "This summary has too many columns for a partitioned table. Use fewer, or raise "
            "max_growing_rows until one process holds the table."
        )
    keys = links.keys % np.uint64(units) | np.asarray(labels, np.uint64) << np.uint64(UNIT_BITS)
    for bit, name in enumerate(flags, UNIT_BITS + LABEL_BITS):
        keys |= columns[name].astype(np.uint64) << np.uint64(bit)
    kept: Flags = weights > 0
    values = np.column_stack([columns[name] for name in numbers]).astype(float)[kept]
    counts = np.column_stack([np.ones(len(values)), weights[kept] ** 2])
    return _collapse(Cells(flags, numbers, keys[kept], weights[kept], counts, values, None), spread)


def _spread_out(cells: Cells) -> Floats:
    """(cells, k + 1, k): the corners of a simplex with each cell's means and covariances."""
    assert cells.scatter is not None
    size = len(cells.numbers)
    covariance, (first, second) = np.zeros((len(cells.keys), size, size)), np.triu_indices(size)
    covariance[:, second, first] = cells.scatter / cells.weights[:, None]
    scales = np.sqrt(np.diagonal(covariance, axis1=1, axis2=2))
    scales = np.where(scales > 1e-13 * abs(cells.means), scales, 0)  # a constant stays one
    units = np.where(scales > 0, scales, np.inf)
    values, vectors = np.linalg.eigh(covariance / units[:, :, None] / units[:, None])
    roots = scales[:, :, None] * vectors * np.sqrt(np.where(values > 1e-13, values, 0))[:, None]
    corners = scipy.linalg.helmert(size + 1) * np.sqrt(size + 1)
    return cells.means[:, None] + np.einsum("cab,bk->cka", roots, corners)


def _stand_ins(cells: Cells) -> StandIns:
    values = cells.means[:, None] if cells.scatter is None else _spread_out(cells)
    each = values.shape[1]
    keys = cells.keys.repeat(each)
    columns: dict[str, Any] = {
        name: values[:, :, k].ravel() for k, name in enumerate(cells.numbers)
    }
    for bit, name in enumerate(cells.flags, UNIT_BITS + LABEL_BITS):
        columns[name] = (keys >> np.uint64(bit) & np.uint64(1)).astype(bool)
    for name in cells.numbers:
        columns[name][columns.pop(_blank(name), [])] = np.nan
    units = (keys % 2**UNIT_BITS).astype(np.int64)
    labels = (keys // 2**UNIT_BITS % 2**LABEL_BITS).astype(np.int64)
    by_cell = np.array([cells.weights, cells.counts[:, 0], cells.weights**2 / cells.counts[:, 1]])
    shares = by_cell.repeat(each, axis=1) / each
    return StandIns(columns, labels, shares[0], units, shares[1:])


def count_units(core: Sample, numbers_per_unit: int) -> int:
    """How many units to keep apart. If the core shows few clusters, that is all of them."""
    most = int(np.clip(MOST_MOMENTS // numbers_per_unit, FEWEST_UNITS, MOST_UNITS))
    return 2**UNIT_BITS if core.cluster is not None and core.cluster.max() < most else most


def pool(
    table: AnyTable,
    context: Context,
    describe: Callable[..., Rows],
    *common: Any,
    units: int,
    spread: bool = True,
) -> StandIns:
    """For the rows of describe(partition, *common). Without `spread`, only the means are kept.

    The rows of a whole table stand for themselves, even those without weight.
    """
    if isinstance(table, WholeTable):
        weights, columns, labels = next(table.map(context, describe, *common))
        return StandIns(columns, np.resize(labels, len(weights)), weights, table.core.cluster, None)
    arguments = describe, units, spread, *common
    return _stand_ins(table.total(context, _cells_of, _merge, *arguments, label="Summing"))


def _along(partition: Partition, describe: Callable[..., Rows], key: str, edges: Floats) -> Rows:
    rows = describe(partition)
    steps = edges[1:].searchsorted(rows.columns[key], "right")
    return Rows(rows.weights, rows.columns | {key: rows.columns[key] - edges[steps]}, steps)


def pool_along(
    table: AnyTable, context: Context, describe: Callable[..., Rows], key: str, edges: Floats
) -> StandIns:
    """Means in fine steps of the column `key`, for local polynomials in it.

    Each edge starts a step. A step's stand-ins share one value, so that ties stay ties.
    """
    if isinstance(table, WholeTable):
        return pool(table, context, describe, units=0)
    units = count_units(table.core, STEP_COST * len(edges))
    pooled = pool(table, context, _along, describe, key, edges, units=units, spread=False)
    steps, weights = np.unique(pooled.labels, return_inverse=True)[1], pooled.weights
    means = np.bincount(steps, weights * pooled.columns[key]) / np.bincount(steps, weights)
    return replace(pooled, columns=pooled.columns | {key: edges[pooled.labels] + means[steps]})
