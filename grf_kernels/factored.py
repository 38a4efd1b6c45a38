"""Q·(M·statistics): local means and their little-bags variance, without forming α.

`leaves` is Q for one shard, (trees, queries). Every query adds its trees in forest order, so the
sums do not depend on how trees or queries are blocked.
"""

from grf_kernels.arrays import Floats, Indices
from grf_kernels.jit import kernel
from grf_kernels.records import EMPTY_LEAF, Shard

BETWEEN, WITHIN, BAGS = range(3)


@kernel
def average_leaves(shard: Shard, statistics: Floats, out: Floats) -> None:
    """M·statistics: add each leaf's plain mean of `statistics` (n, s) to `out` (leaves, s)."""
    for leaf in range(1, len(out)):
        members = shard.members[shard.leaf_starts[leaf] : shard.leaf_starts[leaf + 1]]
        for row in members:
            for column in range(out.shape[1]):
                out[leaf, column] += statistics[row, column]
        for column in range(out.shape[1]):
            out[leaf, column] /= len(members)


@kernel
def add_leaves(leaves: Indices, means: Floats, out: Floats, voters: Indices) -> None:
    """Add each query's leaf means to `out` (s, queries), and count its trees in `voters`."""
    for tree in leaves:
        for query in range(len(tree)):
            voters[query] += tree[query] != EMPTY_LEAF
        for column in range(len(out)):
            for query in range(len(tree)):
                out[column, query] += means[tree[query], column]


@kernel
def add_bags(
    leaves: Indices, means: Floats, terms: Indices, slopes: Floats, work: Floats, out: Floats
) -> None:
    """Accumulate one parameter's little-bags sums in `out` (3, queries).

    `leaves` is (bags, bag size, queries). A tree's influence is u = Σₜ slopes[t] × its leaf's
    mean of statistic terms[t]. Over the bags whose trees all contribute, BETWEEN sums (Σu)²,
    WITHIN sums Σu² and BAGS counts them. `work` (4, queries) is scratch.
    """
    influence, total, squares, complete = work[0], work[1], work[2], work[3]
    queries = leaves.shape[2]
    for bag in leaves:
        for query in range(queries):
            influence[query], total[query], squares[query], complete[query] = 0.0, 0.0, 0.0, 1.0
        for tree in bag:
            for term in range(len(terms)):
                column = terms[term]
                for query in range(queries):
                    influence[query] += slopes[term, query] * means[tree[query], column]
            for query in range(queries):
                total[query] += influence[query]
                squares[query] += influence[query] * influence[query]
                complete[query] *= tree[query] != EMPTY_LEAF
                influence[query] = 0.0
        for query in range(queries):
            out[BETWEEN, query] += complete[query] * total[query] * total[query]
            out[WITHIN, query] += complete[query] * squares[query]
            out[BAGS, query] += complete[query]
