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
from grf_kernels.views import line, part

BYTES, BY_COLUMN, BY_ROW, FIRST_PLACE, PLACES = range(5)  # the fields of Ranks.layout
SCATTERED = 32  # rows this far apart share no cache lines within a column
ROWS_PER_TILE = 128


@step
def _narrow(ranks: Indices, width: int, stride: int, cells: Bytes) -> None:
    for row in range(len(ranks)):
        for byte in range(width):
            cells[np.uint64(row * stride + byte)] = ranks[row] >> 8 * byte


@step
def _pack(ranks: Indices, width: int, stride: int, cells: Bytes) -> None:
    """A `stride` of 0 means `width`. Given as constants, the two let the loops be vectorised."""
    one = word_sized(1)
    if width == 1:
        _narrow(ranks, one, stride or one, cells)
    elif width == 2:
        _narrow(ranks, 2 * one, stride or 2 * one, cells)
    elif width == 3:
        _narrow(ranks, 3 * one, stride or 3 * one, cells)
    else:
        _narrow(ranks, width, stride or width, cells)


@kernel
def pack_by_column(columns: tuple[int, int], ranks: Indices, first_row: int, out: Ranks) -> None:
    """Fill this span of `out`'s columns from ranks[:, first_row:]."""
    for column in range(*columns):
        own, source = out.layout[column], line(ranks, column, first_row, out.rows)
        _pack(source, own[BYTES], word_sized(0), out.cells[own[BY_COLUMN] :])


@kernel
def pack_by_row(rows: tuple[int, int], ranks: Indices, out: Ranks) -> None:
    for first in range(rows[0], rows[1], ROWS_PER_TILE):
        for column, own in enumerate(out.layout):
            source = line(ranks, column, first, min(ROWS_PER_TILE, rows[1] - first))
            _pack(source, own[BYTES], out.record, out.cells[own[BY_ROW] + first * out.record :])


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
