"""Sum the leaf values of a whole forest at new points, however few they are.

All the (tree, row) pairs of a tile descend together, so that their loads overlap.
"""

from typing import NamedTuple

import numpy as np

from grf_kernels.arrays import WIDTH, Counts, Floats, Indices
from grf_kernels.compiler import lanes
from grf_kernels.compiler.jit import as_int64, kernel, step
from grf_kernels.records import COLUMN, LEAF, LEFT, MISSING, THRESHOLD

TILE, ROWS_PER_TILE = 1024, 1024  # pairs, and rows
# The lines of a tile. By pair: its row's first rank, its tree's first place, and its leaf. Then two
# lists, each of nodes and of their pairs: those under way, and those that have arrived.
RANKS, PLACES, REACHED, NODES, PAIRS, LEAVES, ARRIVED = range(LINES := 7)


class Nodes(NamedTuple):
    """Trees whose splits are as in `TreeArrays`."""

    roots: Indices
    splits: Indices
    first_places: Indices  # (p): 1 + where a category starts in `places`; 0 for a number
    places: Indices  # (trees, codes): the rank that stands for each level


@kernel
def rank_points(points: Floats, levels: Floats, starts: Counts, out: Indices) -> None:
    """Column j has levels[starts[j]:starts[j + 1]]. A rank is 1 + how many lie below the value."""
    for column in range(points.shape[1]):
        for row in range(len(points)):
            value, low, high = points[row, column], starts[column], starts[column + 1]
            while low < high:
                middle = (low + high) >> 1
                low, high = (middle + 1, high) if levels[middle] < value else (low, middle)
            out[row, column] = MISSING if np.isnan(value) else low - starts[column] + 1


@step
def _descend(nodes: Nodes, ranks: Indices, tile: Indices, count: int) -> int:
    """Take the pairs under way to their leaves, and return how many have so arrived."""
    arrived = 0
    while count:
        remaining = 0
        for start in range(0, count, WIDTH):
            inside = lanes.counting(start) < count
            pair = lanes.where(inside, lanes.read(tile[PAIRS], start), 0)
            split = lanes.where(inside, lanes.read(tile[NODES], start), 0) << 2
            packed = lanes.gather(nodes.splits, split + COLUMN)
            rank = lanes.gather(ranks, lanes.gather(tile[RANKS], pair) + (packed >> 1))
            if nodes.places.shape[1]:
                first = lanes.gather(nodes.first_places, packed >> 1)
                place = lanes.gather(tile[PLACES], pair) + lanes.where(
                    first > 0, first + rank - 1, 0
                )
                rank = lanes.where(first > 0, lanes.gather(nodes.places, place), rank)
            left = rank - (packed & 1) <= lanes.gather(nodes.splits, split + THRESHOLD)
            child = lanes.gather(nodes.splits, lanes.where(left, split, split + 1) + LEFT)
            going, done = inside & (child < LEAF), inside & (child >= LEAF)
            lanes.pour(tile[NODES], remaining, child, going)
            remaining = lanes.pour(tile[PAIRS], remaining, pair, going)
            lanes.pour(tile[LEAVES], arrived, child, done)
            arrived = lanes.pour(tile[ARRIVED], arrived, pair, done)
        count = remaining
    return arrived


@kernel
def add_leaf_values(
    nodes: Nodes, values: Floats, ranks: Indices, tile: Indices, out: Floats
) -> None:
    """Add the `values` of each row's leaves to `out`, in the trees' order.

    `ranks` is (rows, p), and `tile` (LINES, TILE + 16).
    """
    for first_row in range(0, len(ranks), ROWS_PER_TILE):
        rows = range(first_row, min(first_row + ROWS_PER_TILE, len(ranks)))
        for first_tree in range(0, len(nodes.roots), TILE // len(rows)):
            trees = range(first_tree, min(first_tree + TILE // len(rows), len(nodes.roots)))
            pair = going = 0
            for tree in trees:
                root = nodes.roots[tree]
                for row in rows:
                    tile[RANKS, pair] = (row - first_row) * ranks.shape[1]
                    tile[PLACES, pair] = tree * nodes.places.shape[1]
                    tile[REACHED, pair], tile[NODES, going], tile[PAIRS, going] = root, root, pair
                    pair, going = pair + 1, going + (root < LEAF)
            for at in range(_descend(nodes, ranks[first_row], tile, as_int64(going))):
                tile[REACHED, tile[ARRIVED, at]] = tile[LEAVES, at]
            for number in range(len(trees)):
                for row in rows:
                    leaf = np.uint32(tile[REACHED, number * len(rows) + row - first_row] - LEAF)
                    for index in range(values.shape[1]):
                        out[row, index] += values[leaf, index]
