"""Send rows to either side of a split."""

from typing import Any

from grf_kernels import lanes
from grf_kernels.arrays import Floats, Indices
from grf_kernels.emitter import WIDTH
from grf_kernels.jit import step
from grf_kernels.ranks import Column, ranks_of
from grf_kernels.records import COLUMN, THRESHOLD, Labels, Sorted
from grf_kernels.views import copy, line, part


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
def _divide(values: Any, sides: Indices, cut: int, spare: Any) -> None:
    for start in range(0, len(values), WIDTH):
        lanes.write(spare, start, lanes.read(values, start))
    lefts, rights = 0, cut
    for start in range(0, len(values), WIDTH):
        own, right = lanes.read(spare, start), lanes.read(sides, start) != lanes.integers(0)
        lefts = lanes.append(values, lefts, own, right ^ lanes.inside(values, start))
        rights = lanes.append(values, rights, own, right)


@step
def renumber(
    tree: Sorted, labels: Labels, weighted: bool, node: tuple[int, Indices, int], spare: Floats
) -> None:
    """Stably move a node's data into its children's spans, and record their `tree.sources`.

    `node` is its start, its rows in the split's order, and how many of them go left.
    """
    start, chosen, cut = node
    size = len(chosen)
    sides, spill = line(tree.scratch, 0, 0, size), line(tree.scratch, 1, 0, size)
    for first in range(0, size, WIDTH):
        lanes.write(sides, first, lanes.integers(0))
        lanes.write(tree.sources, first, lanes.counting(first))
    for row in part(chosen, cut, size - cut):
        sides[row - start] = 1
    _divide(part(tree.sources, 0, size), sides, cut, spill)
    _divide(part(tree.training_row, start, size), sides, cut, spill)
    for word in range(len(tree.flags)):
        _divide(line(tree.flags, word, start, size), sides, cut, spill)
    for column in range(len(labels.values) + weighted):
        if column < len(labels.values):
            values = line(labels.values, column, start, size)
        else:
            values = part(labels.weights, start, size)
        _divide(values, sides, cut, spare)
