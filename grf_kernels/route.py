"""Send query rows down a shard's trees: the query-by-leaf indicator Q."""

import numpy as np

from grf_kernels.arrays import Bytes, Counts, Indices
from grf_kernels.categories import place_rows
from grf_kernels.jit import kernel, step, word_sized
from grf_kernels.partition import Column, apply_split
from grf_kernels.records import COLUMN, LEAF, LEFT, RIGHT, Levels, Shard
from grf_kernels.views import line


@step
def _route_tree(
    splits: Indices, ranks: Indices, lists: Indices, stack: Counts, leaves: Indices
) -> None:
    """Divide the queries node by node. A stack entry is a node and its span of lists[0]."""
    depth = 1
    while depth:
        depth -= 1
        node, start, end = stack[depth, 0], stack[depth, 1], stack[depth, 2]
        if node >= LEAF:
            for query in line(lists, 0, start, end - start):
                leaves[query] = node - LEAF
            continue
        split = splits[node]
        column = Column(ranks[split[COLUMN] >> 1], word_sized(1))
        middle = start + apply_split(split, column, line(lists, 0, start, end - start), lists[1])
        stack[depth, 0], stack[depth, 1] = split[RIGHT], middle
        depth += middle < end
        stack[depth, 0], stack[depth, 1], stack[depth, 2] = split[LEFT], start, middle
        depth += start < middle


@kernel
def route(
    shard: Shard,
    columns: tuple[Indices, Levels],
    sampled: Bytes,
    rows: Counts,
    scratch: tuple[Indices, Counts],
    leaves: Indices,
) -> None:
    """Write each query's leaf to `leaves` (trees, queries), which starts as EMPTY_LEAF.

    `columns` is the ranks, (p, queries), and the levels from which categorical ones are filled.
    If the queries are training `rows`, a tree leaves out those whose bit is set in `sampled`.
    `scratch` is lists (2, queries + 1) and a stack (queries + 1, 3).
    """
    (ranks, levels), (lists, stack) = columns, scratch
    for tree in range(len(shard.roots)):
        place_rows(levels, tree, ranks)
        total, bits = 0, sampled[tree]
        for query in range(ranks.shape[1]):
            lists[0, np.uint32(total)] = query
            total += 1
            if len(rows):
                total -= (bits[np.uint32(rows[query] >> 3)] >> (7 - (rows[query] & 7))) & 1
        stack[0, 0], stack[0, 1], stack[0, 2] = shard.roots[tree], 0, total
        _route_tree(shard.splits, ranks, lists, stack, leaves[tree])
