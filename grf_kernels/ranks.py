"""Covariates as dense ranks, packed into as few bytes as each column needs.

Reading ranks of scattered rows is limited by the cache, so every byte saved is time saved.
"""

from typing import Any, NamedTuple

import numpy as np

from grf_kernels.arrays import WIDTH, Bytes, Indices
from grf_kernels.compiler import lanes
from grf_kernels.compiler.jit import as_int64, kernel, step
from grf_kernels.compiler.views import divide, line, part
from grf_kernels.records import COLUMN, MISSING, THRESHOLD, Ranks

BYTES, BY_COLUMN, BY_ROW, FIRST_PLACE, PLACES = range(5)  # the fields of Ranks.layout
SCATTERED = 32  # rows this far apart share no cache lines within a column
ROWS_PER_TILE = 128


@step
def _narrow(ranks: Indices, width: int, cells: Bytes) -> None:
    for row in range(len(ranks)):
        for byte in range(width):
            cells[np.uint64(row * width + byte)] = ranks[row] >> 8 * byte


@kernel
def pack_by_column(columns: tuple[int, int], ranks: Indices, first_row: int, out: Ranks) -> None:
    """Fill this span of `out`'s columns from ranks[:, first_row:]."""
    for column in range(*columns):
        source, width = line(ranks, column, first_row, out.rows), out.layout[column, BYTES]
        cells = out.cells[out.layout[column, BY_COLUMN] :]
        if width == 1:  # a constant width lets the loop be vectorised
            _narrow(source, as_int64(1), cells)
        elif width == 2:
            _narrow(source, as_int64(2), cells)
        elif width == 3:
            _narrow(source, as_int64(3), cells)
        else:
            _narrow(source, width, cells)


@kernel
def pack_by_row(rows: tuple[int, int], ranks: Indices, out: Ranks) -> None:
    """Fill this span of `out`'s rows."""
    for first in range(rows[0], rows[1], ROWS_PER_TILE):
        for column, layout in enumerate(out.layout):
            source = line(ranks, column, first, min(ROWS_PER_TILE, rows[1] - first))
            for byte in range(layout[BYTES]):
                start = layout[BY_ROW] + first * out.record + byte
                for row in range(len(source)):
                    out.cells[np.uint64(start + row * out.record)] = source[row] >> 8 * byte


class Column(NamedTuple):
    """Row i's rank starts at cells[i × stride]. A category's is the code of its level."""

    cells: Bytes
    stride: int
    mask: int
    places: Indices  # the rank that stands for each code in this tree; empty for a number


@step
def find_column(ranks: Ranks, places: Indices, column: int, rows: int) -> Column:
    """In the layout that suits so many rows. By row, a subtree keeps meeting the same lines."""
    layout, by_row = ranks.layout[np.uint32(column)], ranks.record > 0
    by_row &= rows * SCATTERED < ranks.rows
    start, stride = (layout[BY_ROW], ranks.record) if by_row else (layout[BY_COLUMN], layout[BYTES])
    cells, mask = part(ranks.cells, start, ranks.rows * layout[BYTES]), (1 << 8 * layout[BYTES]) - 1
    return Column(cells, stride, mask, part(places, layout[FIRST_PLACE], layout[PLACES]))


@step
def _ranks_of(column: Column, rows: Any) -> Any:
    codes = lanes.gather(column.cells, rows * column.stride)
    codes = codes & column.mask
    return lanes.gather(column.places, codes) if len(column.places) else codes


@step
def fetch(column: Column, rows: Indices, out: Indices) -> tuple[int, int]:
    """Write the ranks of `rows` to a padded array; return the lowest and the highest."""
    lowest, highest = lanes.integers(-1), lanes.integers(0)
    for start in range(0, len(rows), WIDTH):
        chunk = lanes.where(lanes.inside(rows, start), lanes.read(rows, start), rows[0])
        ranks = _ranks_of(column, chunk)
        lanes.write(out, start, ranks)
        lowest, highest = lanes.smaller(ranks, lowest), lanes.larger(ranks, highest)
    return as_int64(lanes.smallest(lowest)), as_int64(lanes.largest(highest))


@step
def threshold_between(column: Column, lower: int, upper: int) -> int:
    """Midway by rank between two training rows; MISSING parts missing from observed."""
    first = lanes.counting(0) <= 0
    ranks = _ranks_of(column, lanes.where(first, lanes.integers(lower), upper))
    below, above = lanes.smallest(ranks), lanes.largest(ranks)
    return MISSING if below == MISSING else (below + above) // 2


@step
def apply_split(split: Indices, column: Column, rows: Indices, scratch: Indices) -> int:
    """Stably move the `rows` that `split` sends left to the front; return their number.

    They and the two lines of `scratch` are padded.
    """
    shift, threshold, lefts = split[COLUMN] & 1, split[THRESHOLD], lanes.integers(0)
    for start in range(0, len(rows), WIDTH):
        inside = lanes.inside(rows, start)
        chunk = lanes.where(inside, lanes.read(rows, start), rows[0])
        left = (_ranks_of(column, chunk) - shift <= threshold) & inside
        lanes.write(scratch[0], start, chunk)
        lanes.write(scratch[1], start, lanes.where(left, lanes.integers(0), 1))
        lefts = lanes.where(left, lefts + 1, lefts)
    cut = as_int64(lanes.total(lefts))
    divide(scratch[0], scratch[1], cut, rows)
    return cut
