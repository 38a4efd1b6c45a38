"""α = Q·M / trees as compressed sparse rows, and little-bags sums over its entries."""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import extending
from numba.core import cgutils, types
from numba.cpython.unsafe import numbers
from numpy.typing import NDArray

from grf_kernels import lanes
from grf_kernels.arrays import Counts, Floats, Indices, Words
from grf_kernels.emitter import WIDTH
from grf_kernels.factored import BAGS, BETWEEN, WITHIN
from grf_kernels.jit import kernel, step
from grf_kernels.records import Shard

LOOK_AHEAD = 12  # trees
# Numba's stubs count an intrinsic's typing context among the arguments of its callers.
intrinsic: Any = extending.intrinsic
trailing_zeros: Any = numbers.trailing_zeros


class Spans(NamedTuple):
    """Where each query's leaf keeps its members, (queries, trees).

    Addresses let one kernel read every shard in place. They are valid while the shards live.
    """

    address: Counts
    size: Indices


class Sparse(NamedTuple):
    """Compressed sparse rows: query i owns entries starts[i]:starts[i + 1]."""

    starts: Counts
    rows: NDArray[np.int32]  # training rows
    weights: Floats


class Tally(NamedTuple):
    """Sums by index that can be read back in index order. The arrays start and end as zeros."""

    sums: Floats  # (n)
    seen: Words  # (⌈n/64⌉): one bit per index
    busy: Indices  # whether each word of `seen` has any, so that reading back skips the others


def new_tally(size: int) -> Tally:
    words = -(-size // 64)
    return Tally(np.zeros(size), np.zeros(words, np.uint64), np.zeros(words + WIDTH, np.uint32))


@intrinsic
def _member(context: Any, address: Any, position: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        base = builder.inttoptr(arguments[0], ir.IntType(32).as_pointer())
        return builder.load(builder.gep(base, [arguments[1]]))

    return types.uint32(types.int64, types.int64), lower


@intrinsic
def _prefetch(context: Any, address: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        word = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, word, word, word])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        pointer = builder.inttoptr(arguments[0], cgutils.voidptr_t)
        builder.call(function, [pointer, word(0), word(3), word(1)])
        return context.get_dummy_value()

    return types.none(types.int64), lower


@step
def add(tally: Tally, index: int, amount: float) -> None:
    tally.sums[index] += amount
    tally.seen[index >> 6] |= np.uint64(1) << np.uint64(index & 63)
    tally.busy[index >> 6] = 1


@step
def drain(tally: Tally, indices: NDArray[np.int32], sums: Floats) -> int:
    """Move the tally's entries out in index order; return their number."""
    count = 0
    for start in range(0, len(tally.seen), WIDTH):
        busy = lanes.bits(lanes.read(tally.busy, start) != lanes.integers(0))
        if busy:
            lanes.write(tally.busy, start, lanes.integers(0))
        while busy:
            position, busy = start + trailing_zeros(busy), busy & busy - 1
            word, tally.seen[position] = tally.seen[position], 0
            while word:
                index = np.uint32(64 * position + np.int64(trailing_zeros(word)))
                indices[count], sums[count] = index, tally.sums[index]
                tally.sums[index] = 0.0
                word &= word - np.uint64(1)
                count += 1
    return count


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


@kernel
def assemble(spans: Spans, tally: Tally, out: Sparse) -> None:
    """αᵢ = the mean, over the trees that do not abstain, of 1{i ∈ leaf} / |leaf|."""
    queries, trees = spans.size.shape
    for query in range(queries):
        address, size, voters = spans.address[query], spans.size[query], 0
        for tree in range(trees):
            _prefetch(address[min(tree + LOOK_AHEAD, trees - 1)])
            voters += size[tree] > 0
            share = 1.0 / size[tree]
            for position in range(size[tree]):
                add(tally, _member(address[tree], position), share)
        start = out.starts[query]
        weights = out.weights[start:]
        count = drain(tally, out.rows[start:], weights)
        for entry in range(count):
            weights[entry] /= voters
        out.starts[query + 1] = start + count


@kernel
def add_entry_bags(
    spans: Spans, bag_size: int, alpha: Sparse, influence: Floats, dense: Floats, out: Floats
) -> None:
    """The sums of `factored.add_bags`, where `influence` has a value for each entry of α.

    `dense` (n) is scratch.
    """
    queries, trees = spans.size.shape
    for query in range(queries):
        address, size = spans.address[query], spans.size[query]
        for entry in range(alpha.starts[query], alpha.starts[query + 1]):
            dense[np.uint32(alpha.rows[entry])] = influence[entry]
        for first in range(0, trees, bag_size):
            total, squares, complete = 0.0, 0.0, True
            for tree in range(first, first + bag_size):
                _prefetch(address[min(tree + LOOK_AHEAD, trees - 1)])
                leaf_sum = 0.0
                for position in range(size[tree]):
                    leaf_sum += dense[_member(address[tree], position)]
                mean = leaf_sum / size[tree]
                total, squares = total + mean, squares + mean * mean
                complete &= size[tree] > 0
            if complete:
                out[BETWEEN, query] += total * total
                out[WITHIN, query] += squares
                out[BAGS, query] += 1
