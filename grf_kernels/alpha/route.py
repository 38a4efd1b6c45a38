"""Send query rows down a block of trees: the query-by-leaf indicator Q."""

from grf_kernels.arrays import WIDTH, Bytes, Counts, Indices
from grf_kernels.compiler import lanes
from grf_kernels.compiler.jit import kernel, step
from grf_kernels.compiler.views import line
from grf_kernels.ranks import apply_split, find_column
from grf_kernels.records import COLUMN, LEAF, LEFT, RIGHT, Ranks, TreeArrays


@step
def _route_tree(
    splits: Indices, ranks: Ranks, places: Indices, scratch: tuple[Indices, Counts], leaves: Indices
) -> None:
    """Divide the queries node by node. A stack entry is a node and its span of lists[0]."""
    (lists, stack), depth = scratch, 1
    while depth:
        depth -= 1
        node, start, end = stack[depth, 0], stack[depth, 1], stack[depth, 2]
        queries = line(lists, 0, start, end - start)
        if node >= LEAF:
            for query in queries:
                leaves[query] = node - LEAF
            continue
        split = splits[node]
        column = find_column(ranks, places, split[COLUMN] >> 1, len(queries))
        middle = start + apply_split(split, column, queries, lists[1:])
        stack[depth, 0], stack[depth, 1] = split[RIGHT], middle
        depth += middle < end
        stack[depth, 0], stack[depth, 1], stack[depth, 2] = split[LEFT], start, middle
        depth += start < middle


@kernel
def route(
    trees: TreeArrays,
    ranks: Ranks,
    places: Indices,
    skipped: Bytes,
    scratch: tuple[Indices, Counts],
    leaves: Indices,
) -> None:
    """Write each query's leaf to `leaves` (trees, queries), which starts as EMPTY_LEAF.

    A tree leaves out the queries that its line of `skipped` flags; one line may serve all trees.
    `scratch` is lists (3, queries + 16) and a stack (queries + 1, 3).
    """
    lists, stack = scratch
    for tree in range(len(trees.roots)):
        total, flags = 0, skipped[tree % len(skipped)]
        for start in range(0, len(flags), WIDTH):
            wanted = (lanes.load(flags, start) <= 0) & lanes.inside(flags, start)
            total = lanes.pour(lists[0], total, lanes.counting(start), wanted)
        stack[0, 0], stack[0, 1], stack[0, 2] = trees.roots[tree], 0, total
        _route_tree(trees.splits, ranks, places[tree], scratch, leaves[tree])
