"""Renumber a node's rows after its split, so that each child's are consecutive."""

from typing import Any

from grf_kernels.arrays import WIDTH, Floats, Indices
from grf_kernels.compiler import lanes
from grf_kernels.compiler.jit import step
from grf_kernels.compiler.views import copy_padded, divide, line, part
from grf_kernels.grow.state import Sorted
from grf_kernels.records import Labels


@step
def _divide(values: Any, sides: Indices, cut: int, spare: Any) -> None:
    copy_padded(values, spare)
    divide(spare, sides, cut, values)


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
    for row in part(chosen, cut, size - cut):
        sides[row - start] = 1
    divide(tree.numbers, sides, cut, part(tree.sources, 0, size))
    _divide(part(tree.training_row, start, size), sides, cut, spill)
    for word in range(len(tree.flags)):
        _divide(line(tree.flags, word, start, size), sides, cut, spill)
    for column in range(len(labels.values)):
        _divide(line(labels.values, column, start, size), sides, cut, spare)
    if weighted:
        _divide(part(labels.weights, start, size), sides, cut, spare)
