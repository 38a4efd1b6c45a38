"""How a tree's leaf values change as the covariates, in some order, switch from a reference row's
values to a row's own. Stage k has the first k of them switched.

A row meets few leaves over all the stages. So it descends once, as an entry that holds its number
and a span of stages, which parts wherever the row and the reference go different ways.
"""

from typing import NamedTuple

import numpy as np

from grf_kernels.alpha.flat import Nodes
from grf_kernels.arrays import HALF, WIDTH, Counts, Floats, Indices
from grf_kernels.compiler import lanes
from grf_kernels.compiler.jit import kernel, step
from grf_kernels.compiler.views import line
from grf_kernels.records import COLUMN, LEAF, LEFT, RIGHT, THRESHOLD

BITS = 10  # of each end of a span. An entry is its row, its first stage and its end
STAGES = 2**BITS - 1


class Passes(NamedTuple):
    """Pass k takes tree k ÷ `repeats`, order k, and reference k ÷ 2. The last two go round."""

    references: Indices  # (references, p): their ranks
    stages: Indices  # (orders, p): the stage at which each covariate has switched
    switched: Indices  # (orders, p + 2): the covariate that each stage switches; p for the two ends
    repeats: int


class _Walk(NamedTuple):
    ranks: Indices  # (p, rows)
    reference: Indices
    stages: Indices
    places: Indices


@step
def _divide(
    nodes: Nodes, node: int, walk: _Walk, lists: Indices, count: int
) -> tuple[int, int, bool]:
    """Keep in lists[0] the stages that go as the reference does, and put the others in lists[1].

    Gives their numbers, and whether the reference goes left.
    """
    column, shift = nodes.splits[node, COLUMN] >> 1, nodes.splits[node, COLUMN] & 1
    threshold, first = nodes.splits[node, THRESHOLD], np.int64(nodes.first_places[column])
    theirs = walk.places[first - 1 + walk.reference[column]] if first else walk.reference[column]
    goes_left, stage, kept, moved = (
        np.uint32(theirs - shift) <= threshold,
        walk.stages[column],
        0,
        0,
    )
    for start in range(0, count, WIDTH):
        inside = lanes.counting(start) < count
        entry = lanes.where(inside, lanes.read(lists[0], start), 0)
        rank = lanes.gather(walk.ranks[column], entry >> 2 * BITS)
        if first:
            rank = lanes.gather(walk.places, rank + (first - 1))
        differs = lanes.where(rank - shift <= threshold, lanes.integers(1), 0) != np.uint32(
            goes_left
        )
        begin, end = (entry >> BITS) & STAGES, entry & STAGES
        cut = lanes.where(
            differs, lanes.smaller(lanes.larger(begin, lanes.integers(stage)), end), end
        )
        kept = lanes.pour(lists[0], kept, entry - end + cut, inside & (begin < cut))
        moved = lanes.pour(lists[1], moved, entry + ((cut - begin) << BITS), inside & (cut < end))
    return kept, moved, goes_left


@step
def _credit(entries: Indices, leaf: Floats, switched: Indices, out: Floats) -> None:
    """The covariate that brings a row here gains the values; that which moves it on loses them."""
    for start in range(0, len(leaf), HALF):
        values = lanes.load_half(leaf, start)
        for entry in entries:
            own = out[entry >> 2 * BITS]
            gainer = line(own, switched[(entry >> BITS) & STAGES], start, HALF)
            lanes.write(gainer, 0, lanes.load_half(gainer, 0) + values)
            loser = line(own, switched[entry & STAGES], start, HALF)
            lanes.write(loser, 0, lanes.load_half(loser, 0) - values)


@kernel
def add_changes(
    nodes: Nodes,
    values: Floats,
    ranks: Indices,
    passes: Passes,
    scratch: tuple[Indices, Counts],
    out: Floats,
) -> None:
    """Add each covariate's changes, over all passes, to `out` (rows, p + 1, a multiple of 8).

    `ranks` is (p, rows). `scratch` has, for two more than the greatest depth, lists of rows + 16
    entries and a stack of each list's node and length.
    """
    (lists, stack), rows = scratch, ranks.shape[1]
    for number in range(len(nodes.roots) * passes.repeats):
        tree, order = number // passes.repeats, number % len(passes.stages)
        reference = passes.references[number // 2 % len(passes.references)]
        walk = _Walk(ranks, reference, passes.stages[order], nodes.places[tree])
        for row in range(rows):
            lists[0, row] = (row << 2 * BITS) + len(ranks) + 1
        stack[0, 0], stack[0, 1], top = nodes.roots[tree], rows, 0
        while top >= 0:
            node, count = stack[top, 0], stack[top, 1]
            if node >= LEAF or not count:
                if count:
                    _credit(lists[top, :count], values[node - LEAF], passes.switched[order], out)
                top -= 1
                continue
            kept, moved, goes_left = _divide(nodes, node, walk, lists[top:], count)
            stack[top, 0], stack[top, 1] = nodes.splits[node, LEFT if goes_left else RIGHT], kept
            top += 1
            stack[top, 0], stack[top, 1] = nodes.splits[node, RIGHT if goes_left else LEFT], moved
