"""Renumber a node's rows after its split, so that each child's are consecutive."""

from typing import Any

from grf_kernels.arrays import WIDTH, Floats, Indices
from grf_kernels.compiler import lanes
from grf_kernels.compiler.jit import as_int64, step
from grf_kernels.compiler.views import line, part
from grf_kernels.grow.state import Sorted
from grf_kernels.records import Labels


@step
def _divide(values: Any, sides: Indices, cut: int, spare: Any) -> None:
    for start in range(0, len(values), WIDTH):
        lanes.write(spare, start, lanes.read(values, start))
    ends = as_int64(0), cut
    for start in range(0, len(values), WIDTH):
        right, inside = lanes.read(sides, start) != 0, lanes.inside(values, start)
        ends = lanes.divide(lanes.read(spare, start), right, inside, (values, values), ends)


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
    for column in range(len(labels.values)):
        _divide(line(labels.values, column, start, size), sides, cut, spare)
    if weighted:
        _divide(part(labels.weights, start, size), sides, cut, spare)
