"""Invert each query's distribution function F̂ without sorting all its neighbours.

One pass sums the weights in BANDS bands of the outcome's ranks. A second sorts only the entries in
the bands where a level is reached.
"""

from typing import NamedTuple

import numpy as np

from grf_kernels.alpha.assembly import Entries, Sparse, entries_of
from grf_kernels.alpha.tally import Tally, add, drain
from grf_kernels.arrays import WIDTH, Bytes, Floats, Indices
from grf_kernels.compiler import lanes
from grf_kernels.compiler.jit import as_int64, kernel, step
from grf_kernels.compiler.views import part
from grf_kernels.records import TOLERANCE

BANDS = 256


class Outcomes(NamedTuple):
    ranks: Indices  # (n)
    shift: int
    bands: Bytes  # (n): ranks >> shift, which stays in cache
    weights: Floats  # (n), or empty if all are 1


class Work(NamedTuple):
    tally: Tally
    below: Floats  # (BANDS + 1): the weight below each band
    wanted: Indices  # (BANDS): whether a level is reached there
    listed: Indices  # (a query's entries): their bands, and then those that are wanted
    ranks: Indices  # (distinct outcomes): those in the wanted bands, ascending
    reached: Floats  # likewise: the weight up to each


@step
def _weight(outcomes: Outcomes, row: int) -> float:
    return outcomes.weights[row] if len(outcomes.weights) else 1.0


@step
def _sum_bands(entries: Entries, outcomes: Outcomes, work: Work) -> None:
    (rows, weights, _), sums, total = entries, part(work.below, 1, BANDS), 0.0
    work.below.fill(0.0)
    for entry in range(len(rows)):
        band = work.listed[entry] = outcomes.bands[rows[entry]]
        sums[band] += weights[entry] * _weight(outcomes, rows[entry])
    for band in range(BANDS):
        sums[band] = total = total + sums[band]


@step
def _first_reaching(reached: Floats, level: float, total: float) -> int:
    """The first position whose weight is positive and reaches the level, or all the weight."""
    wanted, low, size = min(level * (1 - TOLERANCE), 1.0) * total, 0, len(reached)
    while size > 1:
        middle = reached[np.uint32(low + size // 2 - 1)]
        low, size = low + size // 2 * ((middle < wanted) | (middle == 0)), size - size // 2
    return low


@step
def _sort_wanted(entries: Entries, outcomes: Outcomes, work: Work) -> int:
    """Fill `work.ranks` and `work.reached`, and return their length."""
    (rows, weights, _), bands, count = entries, part(work.listed, 0, len(entries.rows)), as_int64(0)
    for start in range(0, len(bands), WIDTH):
        wanted = lanes.look_up(work.wanted, lanes.load(bands, start)) != 0
        wanted = wanted & lanes.inside(bands, start)
        count = lanes.append(bands, count, lanes.counting(start), wanted)
    for position in part(bands, 0, count):
        amount = weights[position] * _weight(outcomes, rows[position])
        if amount > 0:
            add(work.tally, outcomes.ranks[rows[position]], amount)
    count, reached, band, above = drain(work.tally, work.ranks, work.reached), work.reached, -1, 0.0
    # Counting down from each band's top makes the two passes agree there to the last bit.
    for entry in range(count - 1, -1, -1):
        later, band = band, as_int64(work.ranks[entry]) >> outcomes.shift
        above *= band == later
        amount, reached[entry] = reached[entry], max(work.below[band + 1] - above, work.below[band])
        above += amount
    return count


@kernel
def invert(
    alpha: Sparse, outcomes: Outcomes, levels: Floats, work: Work, out: tuple[Floats, Floats]
) -> None:
    """`out` gets the lowest rank whose F̂ reaches each of `levels` (queries, k), and that F̂.

    It is left as it is for a query without neighbours or a level that is NaN.
    """
    for query in range(len(levels)):
        entries = entries_of(alpha, query)
        _sum_bands(entries, outcomes, work)
        total = work.below[BANDS]
        work.wanted.fill(0)
        for level in levels[query]:
            work.wanted[_first_reaching(part(work.below, 1, BANDS), level, total)] = 1
        reached = part(work.reached, 0, _sort_wanted(entries, outcomes, work))
        for index, level in enumerate(levels[query]):
            if total > 0 and not np.isnan(level):
                entry = _first_reaching(reached, level, total)
                out[0][query, index] = work.ranks[entry]
                out[1][query, index] = reached[entry] / total


@kernel
def influence(
    alpha: Sparse, outcomes: Outcomes, solved: tuple[Floats, Floats], out: Floats
) -> None:
    """out[k, entry] = sᵢ(1{Yᵢ ≤ θₖ} − F̂(θₖ)) / Σαs, where `solved` is what `invert` wrote."""
    for query in range(len(alpha.starts) - 1):
        (rows, weights, first), total = entries_of(alpha, query), 0.0
        for entry in range(len(rows)):
            total += weights[entry] * _weight(outcomes, rows[entry])
        for level in range(len(out)):
            rank, share = solved[0][query, level], solved[1][query, level]
            level_out = out[level, first:]
            for entry in range(len(rows)):
                excess = (outcomes.ranks[rows[entry]] <= rank) - share
                level_out[entry] = _weight(outcomes, rows[entry]) * excess * (1 / total)
