"""Q·(M·statistics): local means and their little-bags variance, without forming α.

`leaves` is Q for one block, (trees, queries). Every query adds its trees in forest order, so the
sums do not depend on how trees or queries are blocked.
"""

from typing import NamedTuple

from grf_kernels.arrays import HALF, WIDTH, Floats, Indices
from grf_kernels.compiler import lanes
from grf_kernels.compiler.jit import kernel, step
from grf_kernels.compiler.views import line
from grf_kernels.records import EMPTY_LEAF, TreeArrays

BETWEEN, WITHIN, BAGS = range(3)
TREES_PER_TILE = 8  # whose leaf means stay in cache together


class Statistics(NamedTuple):
    """Row i's statistic t is weights[i] × columns[i, a] × columns[i, b], for (a, b) = pairs[t]."""

    columns: Floats
    weights: Floats
    pairs: Indices


@step
def _average(trees: TreeArrays, leaf: int, statistics: Statistics, out: Floats) -> None:
    """Four statistics at a time, whose sums do not wait for each other."""
    members = trees.members[trees.leaf_starts[leaf] : trees.leaf_starts[leaf + 1]]
    (columns, weights, pairs), last = statistics, len(out) - 1
    for i in range(0, len(out), 4):
        j, k, m = min(i + 1, last), min(i + 2, last), min(i + 3, last)
        first = second = third = fourth = 0.0
        for row in members:
            weight, values = weights[row], columns[row]
            first += weight * values[pairs[i, 0]] * values[pairs[i, 1]]
            second += weight * values[pairs[j, 0]] * values[pairs[j, 1]]
            third += weight * values[pairs[k, 0]] * values[pairs[k, 1]]
            fourth += weight * values[pairs[m, 0]] * values[pairs[m, 1]]
        for index, total in ((i, first), (j, second), (k, third), (m, fourth)):
            out[index] = total / len(members)


@kernel
def average_leaves(trees: TreeArrays, leaves: Indices, statistics: Statistics, out: Floats) -> None:
    """M·statistics: each of these leaves' plain means, into `out` (leaves, s)."""
    for position, leaf in enumerate(leaves):
        if leaf != EMPTY_LEAF:
            _average(trees, leaf, statistics, out[position])


@kernel
def add_leaves(leaves: Indices, means: Floats, out: Floats, voters: Indices) -> None:
    """Add each query's leaf means to `out`, and count its trees in `voters`.

    `out` is (⌈s/8⌉, queries, 8), so that no store overlaps the next query's load.
    """
    size = means.shape[1]
    for first in range(0, len(leaves), TREES_PER_TILE):
        tile = leaves[first : first + TREES_PER_TILE]
        for part in range(len(out)):
            for query in range(len(voters)):
                query_sums = line(out[part], query, 0, HALF)
                sums = lanes.load_half(query_sums, 0)
                for tree in range(TREES_PER_TILE):
                    if tree < len(tile):
                        leaf = line(means, tile[tree, query], 0, size)
                        sums = sums + lanes.load_half(leaf, HALF * part)
                lanes.write(query_sums, 0, sums)
    for start in range(0, len(voters), WIDTH):
        count = lanes.load(voters, start)
        for tree_leaves in leaves:
            voting = lanes.load(tree_leaves, start) != EMPTY_LEAF
            count = lanes.where(voting, count + 1, count)
        lanes.store(voters, start, count)


@step
def _dot(first: Floats, second: Floats) -> float:
    if len(first) <= HALF:
        return lanes.total(lanes.load_half(first, 0) * lanes.load_half(second, 0))
    terms = lanes.load(first, 0) * lanes.load(second, 0)
    for start in range(WIDTH, len(first), WIDTH):
        terms = terms + lanes.load(first, start) * lanes.load(second, start)
    return lanes.total(terms)


@step
def _list_complete(bag: Indices, out: Indices) -> int:
    """The queries for which no tree of the bag abstains."""
    count = 0
    for start in range(0, len(out), WIDTH):
        complete = lanes.inside(out, start)
        for tree in bag:
            complete = complete & (lanes.load(tree, start) != EMPTY_LEAF)
        count = lanes.append(out, count, lanes.counting(start), complete)
    return count


@step
def count_bag(total: float, squares: float, query: int, out: Floats) -> None:
    """Add a complete bag, given the sum and the sum of squares of its trees' influences."""
    out[BETWEEN, query] += total * total
    out[WITHIN, query] += squares
    out[BAGS, query] += 1


@kernel
def add_bags(leaves: Indices, means: Floats, slopes: Floats, listed: Indices, out: Floats) -> None:
    """Accumulate one parameter's little-bags sums in `out` (3, queries).

    `leaves` is (bags, bag size, queries). A tree's influence is u = slopes[query] · its leaf's
    means. Over the bags whose trees all contribute, BETWEEN sums (Σu)², WITHIN sums Σu² and BAGS
    counts them. `listed` (queries) is scratch.
    """
    size = means.shape[1]
    for bag in leaves:
        for query in listed[: _list_complete(bag, listed)]:
            total, squares, query_slopes = 0.0, 0.0, line(slopes, query, 0, size)
            for tree in range(len(bag)):
                influence = _dot(query_slopes, line(means, bag[tree, query], 0, size))
                total, squares = total + influence, squares + influence * influence
            count_bag(total, squares, query, out)


class Joint(NamedTuple):
    """Parameters whose influence in a leaf is mixes′ · crossed′ · residual. Widths are padded."""

    crossed: Floats  # (leaves, r, l): each leaf's means of products of two sets of columns
    residuals: Floats  # (queries, r)
    mixes: Floats  # (queries, l or fewer, parameters)


@step
def _combine(lines: Floats, factors: Floats, out: Floats) -> None:
    """out = factors · lines"""
    for start in range(0, lines.shape[1], WIDTH):
        sums = lanes.doubles(0)
        for index in range(len(lines)):
            sums = sums + lanes.read(lines, index * lines.shape[1] + start) * factors[index]
        lanes.write(out, start, sums)


@kernel
def add_bags_jointly(leaves: Indices, joint: Joint, work: Floats, out: Floats) -> None:
    """`add_bags` for many parameters, into `out` (queries, 3, parameters).

    `work` (3, the greater width) is scratch.
    """
    moments, influences, totals = work[0], work[1], work[2]
    for query in range(len(out)):
        for bag in leaves:
            complete = True
            for tree in range(len(bag)):
                complete &= bag[tree, query] != EMPTY_LEAF
            if not complete:
                continue
            totals.fill(0.0)
            for tree in range(len(bag)):
                _combine(joint.crossed[bag[tree, query]], joint.residuals[query], moments)
                _combine(joint.mixes[query], moments, influences)
                for index in range(out.shape[2]):
                    totals[index] += influences[index]
                    out[query, WITHIN, index] += influences[index] ** 2
            for index in range(out.shape[2]):
                out[query, BETWEEN, index] += totals[index] ** 2
                out[query, BAGS, index] += 1


@kernel
def add_long_leaves(leaves: Indices, means: Floats, out: Floats, voters: Indices) -> None:
    """`add_leaves` for many statistics, into `out` (queries, s)."""
    for query in range(len(voters)):
        sums = out[query]
        for tree in range(len(leaves)):
            if leaves[tree, query] != EMPTY_LEAF:
                voters[query] += 1
                leaf = means[leaves[tree, query]]
                for index in range(len(sums)):
                    sums[index] += leaf[index]
