"""α = Q·M / trees as compressed sparse rows, and little-bags sums over its entries."""

from typing import NamedTuple

import numpy as np

from grf_kernels.alpha.factored import count_bag
from grf_kernels.alpha.tally import Tally, add, drain
from grf_kernels.arrays import WIDTH, Counts, Floats, Indices
from grf_kernels.compiler import lanes
from grf_kernels.compiler.jit import kernel, step
from grf_kernels.compiler.views import indices_at, part, prefetch
from grf_kernels.records import TreeArrays

LOOK_AHEAD = 12  # trees
TERMS_IN_CACHE = 1024


class Spans(NamedTuple):
    """Where each query's leaf keeps its members, (queries, trees).

    Addresses let one kernel read every block of trees in place, while those blocks live.
    """

    address: Counts
    size: Indices


class Sparse(NamedTuple):
    """Compressed sparse rows: query i owns entries starts[i]:starts[i + 1]."""

    starts: Counts
    rows: Indices  # training rows
    weights: Floats


class Entries(NamedTuple):
    """One query's part of a `Sparse`."""

    rows: Indices
    weights: Floats
    first: int  # where it starts, in any array that has a value for each entry


@step
def entries_of(alpha: Sparse, query: int) -> Entries:
    first, size = alpha.starts[query], alpha.starts[query + 1] - alpha.starts[query]
    return Entries(part(alpha.rows, first, size), part(alpha.weights, first, size), first)


@kernel
def count_members(trees: TreeArrays, leaves: Indices, out: Counts) -> None:
    """Add the sizes of each query's `leaves` (trees, queries) to `out`."""
    for tree in leaves:
        for query in range(len(tree)):
            out[query] += trees.leaf_starts[tree[query] + 1] - trees.leaf_starts[tree[query]]


@kernel
def locate(
    trees: TreeArrays, leaves: Indices, first_query: int, first_tree: int, spans: Spans
) -> None:
    """Fill one block's columns of `spans` from its `leaves` (trees, queries)."""
    base = np.int64(trees.members.ctypes.data)
    for query in range(len(spans.size)):
        for tree in range(len(leaves)):
            leaf = leaves[tree, first_query + query]
            start = trees.leaf_starts[leaf]
            spans.address[query, first_tree + tree] = base + 4 * np.int64(start)
            spans.size[query, first_tree + tree] = trees.leaf_starts[leaf + 1] - start


@step
def _members(spans: Spans, query: int, tree: int) -> tuple[Indices, int]:
    prefetch(spans.address[query, min(tree + LOOK_AHEAD, spans.size.shape[1] - 1)])
    return indices_at(spans.address[query, tree], spans.size[query, tree]), spans.size[query, tree]


@step
def _list_terms(members: Indices, share: float, out: Sparse, end: int) -> int:
    """Append whole vectors, even for no members, since a leaf's size cannot be predicted."""
    start = 0
    while start == 0 or start < len(members):
        lanes.write(out.rows, end + start, lanes.load(members, start))
        lanes.write(out.weights, end + start, lanes.doubles(share))
        start += WIDTH
    return end + len(members)


@kernel
def assemble(spans: Spans, always_merge: bool, tally: Tally, out: Sparse) -> None:
    """αᵢ = the mean, over the trees that do not abstain, of 1{i ∈ leaf} / |leaf|.

    Unless it must `always_merge`, a query with at most n terms just lists them. Past its
    entries, `out` needs room for TERMS_IN_CACHE, the largest leaf and a vector.
    """
    queries, trees = spans.size.shape
    for query in range(queries):
        voters = terms = 0
        for tree in range(trees):
            voters, terms = voters + (spans.size[query, tree] > 0), terms + spans.size[query, tree]
        merge = always_merge or terms > len(tally.sums)
        start = end = out.starts[query]
        for tree in range(trees):
            members, size = _members(spans, query, tree)
            end = _list_terms(members, 1.0 / (voters * size), out, end)
            if merge and (end - start > TERMS_IN_CACHE or tree == trees - 1):
                for entry in range(np.uint64(start), np.uint64(end)):
                    add(tally, out.rows[entry], out.weights[entry])
                end = start
        if merge:
            end += drain(tally, out.rows[start:], out.weights[start:])
        out.starts[query + 1] = end


@kernel
def add_entry_bags(
    spans: Spans, bag_size: int, alpha: Sparse, influence: Floats, dense: Floats, out: Floats
) -> None:
    """The sums of `factored.add_bags`, where `influence` has a value for each entry of α.

    `dense` (n) is scratch.
    """
    queries, trees = spans.size.shape
    for query in range(queries):
        entries = entries_of(alpha, query)
        for entry, row in enumerate(entries.rows):
            dense[row] = influence[entries.first + entry]
        for first in range(0, trees, bag_size):
            total, squares, complete = 0.0, 0.0, True
            for tree in range(first, first + bag_size):
                (members, size), leaf_sum = _members(spans, query, tree), 0.0
                for member in members:
                    leaf_sum += dense[member]
                mean = leaf_sum / size
                total, squares = total + mean, squares + mean * mean
                complete &= size > 0
            if complete:
                count_bag(total, squares, query, out)
