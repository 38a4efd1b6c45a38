"""Sums by index that can be read back in index order, in time proportional to their number.

Three levels of flags lead to the indices in use: a flag stands for sixteen of the level below.
"""

from typing import NamedTuple

import numpy as np

from grf_kernels.arrays import WIDTH, Bytes, Floats, Indices
from grf_kernels.compiler import lanes
from grf_kernels.compiler.jit import as_int64, step
from grf_kernels.compiler.views import part


class Tally(NamedTuple):
    """The sums and flags start and end as zeros."""

    sums: Floats  # (n)
    fine: Bytes  # (n)
    middle: Bytes  # (n // 16 + 1)
    coarse: Bytes  # (n // 256 + 1)
    listed: Indices  # (2, n // 16 + 1): scratch


@step
def add(tally: Tally, index: int, amount: float) -> None:
    tally.sums[index] += amount
    tally.fine[index] = 1
    tally.middle[np.uint32(index >> 4)] = 1
    tally.coarse[np.uint32(index >> 8)] = 1


@step
def _list_group(flags: Bytes, start: int, out: Indices, count: int) -> int:
    raised = lanes.load(flags, start) != 0
    return lanes.append(out, count, lanes.counting(start), raised)


@step
def _descend(flags: Bytes, groups: Indices, below: Bytes, out: Indices) -> int:
    """Lower the `flags` of these `groups`, and list the raised ones `below` them."""
    count = as_int64(0)
    for group in groups:
        flags[group] = 0
        count = _list_group(below, WIDTH * as_int64(group), out, count)
    return count


@step
def drain(tally: Tally, indices: Indices, sums: Floats) -> int:
    """Move the tally's entries out in index order; return their number."""
    count, top, groups = as_int64(0), tally.listed[0], tally.listed[1]
    for start in range(0, len(tally.coarse), WIDTH):
        count = _list_group(tally.coarse, start, top, count)
    count = _descend(tally.coarse, part(top, 0, count), tally.middle, groups)
    count = _descend(tally.middle, part(groups, 0, count), tally.fine, indices)
    for entry in range(count):
        index = indices[entry]
        sums[entry], tally.sums[index], tally.fine[index] = tally.sums[index], 0.0, 0
    return count
