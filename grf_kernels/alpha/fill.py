"""Fill leaves with rows that no tree has grown on, wherever those rows lie."""

import numpy as np

from grf_kernels.arrays import Bytes, Floats, Indices
from grf_kernels.compiler.jit import kernel, step
from grf_kernels.records import EMPTY_LEAF


@step
def _scramble(key: int, salt: int) -> np.uint32:
    """Uniform below 2³², by the last steps of MurmurHash3."""
    bits = np.uint32(key ^ salt)
    bits = np.uint32((bits ^ (bits >> np.uint32(16))) * np.uint32(0x85EBCA6B))
    bits = np.uint32((bits ^ (bits >> np.uint32(13))) * np.uint32(0xC2B2AE35))
    return np.uint32(bits ^ (bits >> np.uint32(16)))


@kernel
def draw_by_hash(keys: Indices, salts: Indices, shares: tuple[float, float], out: Bytes) -> None:
    """Flag in `out` (trees, rows) the rows whose unit, known by its key, each tree draws.

    `salts` is (trees, 2): that of the tree's bag, then its own. A bag takes shares[0] of all
    units, and a tree shares[1] of its bag's.
    """
    in_bag, in_tree = np.uint32(shares[0] * (2**32 - 1)), np.uint32(shares[1] * (2**32 - 1))
    for tree in range(len(out)):
        bag_salt, tree_salt, drawn = salts[tree, 0], salts[tree, 1], out[tree]
        for row in range(len(keys)):
            bagged = _scramble(keys[row], bag_salt) <= in_bag
            drawn[row] = bagged & (_scramble(keys[row], tree_salt) <= in_tree)


@kernel
def add_to_leaves(leaves: Indices, statistics: Floats, listed: Indices, sums: Floats) -> None:
    """Add each row of `statistics` to its leaf's `sums`, in each tree of `leaves` (trees, rows).

    `listed` (rows + 1) is scratch. Listing the rows first spares a branch that cannot be foreseen.
    """
    for tree_leaves in leaves:
        count = np.uint32(0)
        for row in range(len(tree_leaves)):
            listed[count] = row
            count = np.uint32(count + (tree_leaves[row] != EMPTY_LEAF))
        for row in listed[:count]:
            leaf = tree_leaves[row]
            for column in range(statistics.shape[1]):
                sums[leaf, column] += statistics[row, column]
