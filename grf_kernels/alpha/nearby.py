"""The training rows within a distance of each query, from two levels of bounding boxes.

Sixteen points make a leaf and sixteen leaves a group, so one vector tests all the parts of either.
Rows are always found in the index's order, and distances are squared.
"""

from typing import Any, NamedTuple

import numpy as np

from grf_kernels.alpha.assembly import Sparse
from grf_kernels.arrays import WIDTH, Floats, Indices
from grf_kernels.compiler import lanes
from grf_kernels.compiler.jit import as_int64, kernel, step
from grf_kernels.compiler.views import part

NO_UNIT = 2**32 - 1
HALVINGS = 60  # after which two distances count as tied
FAR = 1e3  # a distance past which a search widens ever faster, as there may be too few rows


class Index(NamedTuple):
    """Each level is (⌈parts / 16⌉, corners, p, 16), padded with NaN. A point has one corner."""

    groups: Floats
    leaves: Floats
    points: Floats
    rows: Indices  # of the points, padded
    units: Indices


class Search(NamedTuple):
    points: Floats  # (queries, p)
    skipped: Indices  # (queries): the unit that each leaves out, or NO_UNIT
    listed: Indices  # (2, leaves + 32): scratch


@step
def _distances(corners: Floats, point: Floats) -> Any:
    """To sixteen boxes."""
    sums, low, high = lanes.doubles(0), corners[0], corners[len(corners) - 1]
    for column in range(len(point)):
        below = lanes.read(low, WIDTH * column) - point[column]
        gap = lanes.larger(below, point[column] - lanes.read(high, WIDTH * column))
        gap = lanes.larger(lanes.doubles(0), gap)
        sums = sums + gap * gap
    return sums


@step
def _within(index: Index, search: Search, query: int, limit: float, out: tuple[Any, Any]) -> int:
    """List the rows and their distances in `out`, which is padded. Return their number."""
    point, groups, leaves = search.points[query], search.listed[0], search.listed[1]
    near = count = found = as_int64(0)
    for block in range(len(index.groups)):
        reached = _distances(index.groups[block], point) <= limit
        near = lanes.pour(groups, near, lanes.counting(WIDTH * block), reached)
    for group in part(groups, 0, near):
        reached = _distances(index.leaves[group], point) <= limit
        count = lanes.pour(leaves, count, lanes.counting(WIDTH * group), reached)
    for leaf in part(leaves, 0, count):
        distances, first = _distances(index.points[leaf], point), WIDTH * as_int64(leaf)
        kept = (distances <= limit) & (lanes.read(index.units, first) != search.skipped[query])
        lanes.pour(out[1], found, distances, kept)
        found = lanes.pour(out[0], found, lanes.read(index.rows, first), kept)
    return found


@kernel
def find_within(index: Index, search: Search, limit: float, enough: int, out: Sparse) -> int:
    """Fill `out` with distances, until it has `enough` entries. Return the queries done.

    Beyond those, it needs room for all the rows and a vector.
    """
    for query in range(len(search.points)):
        start = out.starts[query]
        if start >= enough:
            return query
        ends = out.rows[start:], out.weights[start:]
        out.starts[query + 1] = start + _within(index, search, query, limit, ends)
    return len(search.points)


@step
def _limit_for(distances: Floats, wanted: int, highest: float) -> float:
    """A distance that exactly so many do not exceed; or −1, if ties rule that out."""
    lowest = 0.0
    for _ in range(HALVINGS):
        limit, count = (lowest + highest) / 2, 0
        for position in range(len(distances)):
            count += distances[position] <= limit
        if count == wanted:
            return limit
        lowest, highest = (limit, highest) if count < wanted else (lowest, limit)
    return -1.0


@kernel
def find_nearest(
    index: Index, search: Search, found: tuple[Indices, Floats], out: tuple[Indices, Floats]
) -> None:
    """Fill `out`, rows and distances (queries, k). `found` (rows + 16) is scratch.

    A query is left as it was if its k-th row ties with the next, or if there are fewer than k.
    """
    (rows, distances), wanted, limit = found, out[0].shape[1], 1e-4
    for query in range(len(search.points)):
        count = _within(index, search, query, limit, found)
        while count < wanted and limit < np.inf:
            limit *= max(1.3 if count else 4.0, limit / FAR)
            count = _within(index, search, query, limit, found)
        cut = _limit_for(distances[:count], wanted, min(limit, 1e300)) if count >= wanted else -1.0
        end = 0
        for start in range(0, count, WIDTH):
            kept = (lanes.read(distances, start) <= cut) & lanes.inside(rows[:count], start)
            lanes.pour(distances, end, lanes.read(distances, start), kept)
            end = lanes.pour(rows, end, lanes.read(rows, start), kept)
        for position in range(end):
            out[0][query, position], out[1][query, position] = rows[position], distances[position]
        limit = 1.2 * cut if cut > 0 else 1e-4  # the next query is usually close by
