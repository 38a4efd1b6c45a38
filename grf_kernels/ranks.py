"""Covariates as dense ranks, packed into as few bytes as each column needs.

Reading ranks of scattered rows is limited by the cache, so every byte saved is time saved.
"""

from typing import Any, NamedTuple

import numpy as np

from grf_kernels import lanes
from grf_kernels.arrays import Bytes, Indices
from grf_kernels.emitter import WIDTH
from grf_kernels.jit import kernel, step, word_sized
from grf_kernels.records import Ranks
from grf_kernels.views import part

BYTES, BY_COLUMN, BY_ROW, FIRST_PLACE, PLACES = range(5)  # the fields of Ranks.layout
SCATTERED = 32  # rows this far apart share no cache lines within a column
ROWS_PER_TILE = 256
ROWS_PER_TASK = 256 * ROWS_PER_TILE


@kernel
def pack(first_row: int, ranks: Indices, out: Ranks) -> None:
    """Fill `out.cells` from `ranks` (p, rows), for up to ROWS_PER_TASK rows."""
    for first in range(first_row, min(first_row + ROWS_PER_TASK, out.rows), ROWS_PER_TILE):
        for column, own in enumerate(out.layout):
            source = ranks[column, first : first + ROWS_PER_TILE]
            for start, stride in ((own[BY_COLUMN], own[BYTES]), (own[BY_ROW], out.record)):
                for byte in range(own[BYTES] if stride else 0):
                    cells = out.cells[start + first * stride + byte :]
                    for row in range(len(source)):
                        cells[np.uint32(row * stride)] = source[row] >> 8 * byte


class Column(NamedTuple):
    """Row i's rank starts at cells[i × stride]. A category's is the code of its level."""

    cells: Bytes
    stride: int
    mask: int
    places: Indices  # the rank that stands for each code in this tree; empty for a number


@step
def find_column(ranks: Ranks, places: Indices, column: int, rows: int) -> Column:
    """In the layout that suits so many rows. By row, a subtree keeps meeting the same lines."""
    own, by_row = ranks.layout[np.uint32(column)], ranks.record > 0
    by_row &= rows * SCATTERED < ranks.rows
    start, stride = (own[BY_ROW], ranks.record) if by_row else (own[BY_COLUMN], own[BYTES])
    cells, mask = part(ranks.cells, start, ranks.rows * own[BYTES]), (1 << 8 * own[BYTES]) - 1
    return Column(cells, stride, mask, part(places, own[FIRST_PLACE], own[PLACES]))


@step
def ranks_of(column: Column, rows: Any) -> Any:
    codes = lanes.gather(column.cells, rows * lanes.integers(column.stride))
    codes = codes & lanes.integers(column.mask)
    return lanes.gather(column.places, codes) if len(column.places) else codes


@step
def fetch(column: Column, rows: Indices, out: Indices) -> tuple[int, int]:
    """Write the ranks of `rows` to a padded array; return the lowest and the highest."""
    lowest, highest = lanes.integers(-1), lanes.integers(0)
    for start in range(0, len(rows), WIDTH):
        own = lanes.where(
            lanes.inside(rows, start), lanes.read(rows, start), lanes.integers(rows[0])
        )
        found = ranks_of(column, own)
        lanes.write(out, start, found)
        lowest, highest = lanes.smaller(found, lowest), lanes.larger(found, highest)
    return word_sized(lanes.smallest(lowest)), word_sized(lanes.largest(highest))
