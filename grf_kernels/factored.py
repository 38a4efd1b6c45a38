"""Q·(M·statistics): local means and their little-bags variance, without forming α.

`leaves` is Q for one shard, (trees, queries). Every query adds its trees in forest order, so the
sums do not depend on how trees or queries are blocked.
"""

from typing import NamedTuple

from grf_kernels.arrays import Floats, Indices
from grf_kernels.jit import kernel, step
from grf_kernels.records import EMPTY_LEAF, Shard

BETWEEN, WITHIN, BAGS = range(3)


class Statistics(NamedTuple):
    """Row i's statistic t is weights[i] × columns[i, a] × columns[i, b], for (a, b) = pairs[t]."""

    columns: Floats
    weights: Floats
    pairs: Indices


@step
def _average(shard: Shard, leaf: int, statistics: Statistics, out: Floats) -> None:
    members = shard.members[shard.leaf_starts[leaf] : shard.leaf_starts[leaf + 1]]
    columns, weights, pairs = statistics
    for pair in range(len(out)):
        first, second, total = pairs[pair, 0], pairs[pair, 1], 0.0
        for row in members:
            total += weights[row] * columns[row, first] * columns[row, second]
        out[pair] = total / len(members)


@kernel
def average_leaves(shard: Shard, statistics: Statistics, out: Floats) -> None:
    """M·statistics: each leaf's plain means, into `out` (leaves, s)."""
    for leaf in range(1, len(out)):
        _average(shard, leaf, statistics, out[leaf])


@kernel
def average_found(shard: Shard, leaves: Indices, statistics: Statistics, out: Floats) -> None:
    """The same for only the `leaves` that some queries found, which then number lines of `out`."""
    for position in range(len(leaves)):
        if leaves[position] != EMPTY_LEAF:
            _average(shard, leaves[position], statistics, out[position + 1])
            leaves[position] = position + 1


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
