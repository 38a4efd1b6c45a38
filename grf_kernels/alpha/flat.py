"""Sum leaf values at points as they are given, without ranking them first.

Every (tree, row) pair of a tile descends a level at a time. Their loads then overlap, whether
there is one row or many.
"""

from typing import NamedTuple

import numpy as np

from grf_kernels.arrays import Counts, Floats, Indices
from grf_kernels.compiler.jit import kernel, step
from grf_kernels.records import LEAF, MISSING

TILE = 256  # pairs
NODE, ROW, TREE, PENDING = range(4)  # the lines of a tile


class Nodes(NamedTuple):
    """A row goes left if its value is at most the cut. A blank does so if the shift is 0."""

    roots: Indices  # (trees): a split, or LEAF + a leaf's number
    splits: Indices  # (splits, 3): 2 × column + shift, the left child and the right one
    cuts: Floats  # (splits)
    first_places: Counts  # (p): where a category starts in `places`; −1 for a number
    places: Indices  # (trees, codes): the value that stands for each level


@step
def _descend(nodes: Nodes, points: Floats, tile: Indices, count: int) -> None:
    """Take the first `count` pending pairs to their leaves."""
    while count:
        remaining = 0
        for position in range(count):
            pair = tile[PENDING, np.uint32(position)]
            node = tile[NODE, pair]
            column = np.uint32(nodes.splits[node, 0] >> 1)
            value = points[tile[ROW, pair], column]
            if nodes.first_places[column] >= 0:
                code = int(value) if value > 0 else 0
                place = nodes.places[tile[TREE, pair], nodes.first_places[column] + code]
                value = np.nan if place == MISSING else np.float64(place)
            blank_left = (value != value) & (nodes.splits[node, 0] & 1 == 0)
            child = nodes.splits[node, np.uint32(2 - ((value <= nodes.cuts[node]) | blank_left))]
            tile[NODE, pair], tile[PENDING, np.uint32(remaining)] = child, pair
            remaining += child < LEAF
        count = remaining


@kernel
def add_leaf_values(
    nodes: Nodes, values: Floats, points: Floats, tile: Indices, out: Floats
) -> None:
    """Add the `values` of each row's leaves to `out`, in the trees' order. `tile` is (4, TILE)."""
    for first_row in range(0, len(points), TILE):
        end_row = min(first_row + TILE, len(points))
        trees_per_tile = TILE // (end_row - first_row)
        for first_tree in range(0, len(nodes.roots), trees_per_tile):
            pairs = pending = 0
            for tree in range(first_tree, min(first_tree + trees_per_tile, len(nodes.roots))):
                root = nodes.roots[tree]
                for row in range(first_row, end_row):
                    at = np.uint32(pairs)
                    tile[NODE, at], tile[ROW, at], tile[TREE, at] = root, row, tree
                    tile[PENDING, np.uint32(pending)] = at
                    pairs, pending = pairs + 1, pending + (root < LEAF)
            _descend(nodes, points, tile, pending)
            for pair in range(pairs):
                own, leaf = tile[ROW, pair], np.uint32(tile[NODE, pair] - LEAF)
                for index in range(values.shape[1]):
                    out[own, index] += values[leaf, index]
