"""α = Q·M / trees as compressed sparse rows, and little-bags sums over its entries."""

from typing import NamedTuple

import numpy as np

from grf_kernels import lanes
from grf_kernels.arrays import Counts, Floats, Indices
from grf_kernels.emitter import WIDTH
from grf_kernels.factored import BAGS, BETWEEN, WITHIN
from grf_kernels.jit import kernel, step
from grf_kernels.records import Shard
from grf_kernels.tally import Tally, add, drain
from grf_kernels.views import indices_at, part, prefetch

LOOK_AHEAD = 12  # trees
TERMS_IN_CACHE = 1024


class Spans(NamedTuple):
    """Where each query's leaf keeps its members, (queries, trees).

    Addresses let one kernel read every shard in place. They are valid while the shards live.
    """

    address: Counts
    size: Indices


class Sparse(NamedTuple):
    """Compressed sparse rows: query i owns entries starts[i]:starts[i + 1]."""

    starts: Counts
    rows: Indices  # training rows
    weights: Floats


@step
def entries_of(alpha: Sparse, query: int) -> tuple[Indices, Floats]:
    start, size = alpha.starts[query], alpha.starts[query + 1] - alpha.starts[query]
    return part(alpha.rows, start, size), part(alpha.weights, start, size)


@kernel
def count_members(shard: Shard, leaves: Indices, out: Counts) -> None:
    """Add the sizes of each query's `leaves` (trees, queries) to `out`."""
    for tree in leaves:
        for query in range(len(tree)):
            out[query] += shard.leaf_starts[tree[query] + 1] - shard.leaf_starts[tree[query]]


@kernel
def locate(shard: Shard, leaves: Indices, first_query: int, first_tree: int, spans: Spans) -> None:
    """Fill one shard's columns of `spans` from its `leaves` (trees, queries)."""
    base = np.int64(shard.members.ctypes.data)
    for query in range(len(spans.size)):
        for tree in range(len(leaves)):
            leaf = leaves[tree, first_query + query]
            start = shard.leaf_starts[leaf]
            spans.address[query, first_tree + tree] = base + 4 * np.int64(start)
            spans.size[query, first_tree + tree] = shard.leaf_starts[leaf + 1] - start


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
        for entry in range(alpha.starts[query], alpha.starts[query + 1]):
            dense[alpha.rows[entry]] = influence[entry]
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
                out[BETWEEN, query] += total * total
                out[WITHIN, query] += squares
                out[BAGS, query] += 1
