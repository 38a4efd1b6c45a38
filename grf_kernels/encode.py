"""From a table's values (columns, rows) to dense ranks.

NumPy sorts integers several times faster than it finds an order. So a value's leading bits and its
row are sorted as one key, and the rare values that differ only in later bits are put right after.
"""

import numpy as np

from grf_kernels.arrays import Counts, Flags, Floats, Indices, Uint64s
from grf_kernels.compiler.jit import kernel, step
from grf_kernels.compiler.views import bit_length
from grf_kernels.records import MISSING


@step
def _row_mask(rows: int) -> np.uint64:
    return np.uint64((1 << bit_length(rows)) - 1)


@kernel
def make_keys(values: Floats, keys: Uint64s) -> None:
    """Flipping the sign bit, and all the others of a negative number, orders floats as integers."""
    mask = _row_mask(values.shape[1])
    for column in range(len(values)):
        numbers, bits = values[column], values[column].view(np.int64)
        for row in range(len(numbers)):
            key = 0 if np.isnan(numbers[row]) else bits[row] ^ (bits[row] >> 63 | -1 << 63)
            keys[column, row] = np.uint64(key) & ~mask | np.uint64(row)


@step
def sort_by_value(values: Floats, order: Indices) -> None:
    """Shell's sort, for lists that are short or rare."""
    gap = len(order)
    while gap > 1:
        gap = max(1, gap * 5 // 11)
        for start in range(gap, len(order)):
            item, position = order[start], start
            while position >= gap and values[order[position - gap]] > values[item]:
                order[position] = order[position - gap]
                position -= gap
            order[position] = item


@step
def _finish_order(values: Floats, keys: Uint64s, order: Indices) -> None:
    mask, start, ascending = _row_mask(len(keys)), 0, True
    for position in range(len(keys)):
        order[position] = keys[position] & mask
    for position in range(1, len(keys) + 1):
        if position < len(keys) and keys[position] ^ keys[position - 1] <= mask:
            ascending &= not values[order[position]] < values[order[position - 1]]
            continue
        if not ascending:
            sort_by_value(values, order[start:position])
        start, ascending = position, True


@kernel
def rank_densely(
    values: Floats, keys: Uint64s, order: Indices, ranks: Indices, out: Counts
) -> None:
    """Rank from sorted `keys`, and write over them the distinct values, which `out` counts.

    `order` (rows) is scratch.
    """
    for column in range(len(values)):
        numbers, levels, count, last = values[column], keys[column].view(np.float64), 0, np.nan
        _finish_order(numbers, keys[column], order)
        for row in order:
            value = levels[np.uint32(count)] = numbers[row]
            count += (value != last) & (not np.isnan(value))
            ranks[column, row], last = MISSING if np.isnan(value) else count, value
        out[column] = count


@kernel
def find_ties(ranks: Indices, seen: Flags, tied: Flags) -> None:
    """Flag the columns in which rows share a rank or lack one. `seen` (ranks) is scratch."""
    for column in range(len(ranks)):
        if not tied[column]:
            seen.fill(False)
            for rank in ranks[column]:
                seen[rank] = True
            distinct = 0
            for flag in seen[MISSING + 1 :]:
                distinct += flag
            tied[column] = distinct < ranks.shape[1]
