"""Send rows to either side of a split."""

from typing import Any, NamedTuple

from grf_kernels import lanes
from grf_kernels.arrays import Floats, Indices
from grf_kernels.emitter import WIDTH
from grf_kernels.jit import step
from grf_kernels.records import COLUMN, THRESHOLD, Labels, Sorted, Training
from grf_kernels.views import copy, line, part, take

SCATTERED = 32  # rows this far apart share no cache lines within a column


class Column(NamedTuple):
    """Row i's rank is cells[i × stride]."""

    cells: Indices
    stride: int


@step
def find_column(training: Training, column: int, rows: int) -> Column:
    """In the layout that suits so many rows. By row, a subtree keeps meeting the same lines."""
    columns, everyone = training.ranks.shape
    if rows * SCATTERED < everyone and len(training.by_row):
        return Column(part(training.by_row, column, len(training.by_row) - column), columns)
    return Column(line(training.ranks, column, 0, everyone), 1)


@step
def ranks_of(column: Column, rows: Any) -> Any:
    return lanes.gather(column.cells, rows * lanes.integers(column.stride))


@step
def apply_split(split: Indices, column: Column, rows: Indices, spill: Indices) -> int:
    """Stably move the `rows` that `split` sends left to the front; return their number."""
    shift, threshold = lanes.integers(split[COLUMN] & 1), lanes.integers(split[THRESHOLD])
    lefts = rights = 0
    for start in range(0, len(rows), WIDTH):
        chunk, inside = lanes.load(rows, start), lanes.inside(rows, start)
        left = (ranks_of(column, chunk) - shift <= threshold) & inside
        lefts = lanes.append(rows, lefts, chunk, left)
        rights = lanes.append(spill, rights, chunk, left ^ inside)
    copy(part(spill, 0, rights), part(rows, lefts, rights))
    return lefts


@step
def _permute(values: Any, sources: Indices, spare: Any) -> None:
    for start in range(0, len(values), WIDTH):
        lanes.write(spare, start, lanes.read(values, start))
    take(spare, sources, values)


@step
def renumber(
    tree: Sorted, labels: Labels, weighted: bool, node: tuple[int, Indices, int], spare: Floats
) -> None:
    """Stably move a node's data into its children's spans, and record their `tree.sources`.

    `node` is its start, its rows in the split's order, and how many of them go left.
    """
    start, chosen, cut = node
    size, lefts, rights = len(chosen), 0, cut
    sides, sources = line(tree.scratch, 0, 0, size), part(tree.sources, 0, size)
    for first in range(0, size, WIDTH):
        lanes.write(sides, first, lanes.integers(0))
    for row in part(chosen, cut, size - cut):
        sides[row - start] = 1
    for first in range(0, size, WIDTH):
        right = lanes.read(sides, first) != lanes.integers(0)
        position, left = lanes.counting(first), right ^ lanes.inside(sides, first)
        lefts = lanes.append(sources, lefts, position, left)
        rights = lanes.append(sources, rights, position, right)
    _permute(part(tree.training_row, start, size), sources, sides)
    for column in range(len(labels.values) + weighted):
        if column < len(labels.values):
            values = line(labels.values, column, start, size)
        else:
            values = part(labels.weights, start, size)
        _permute(values, sources, spare)
