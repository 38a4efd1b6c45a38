"""The records and constants that several folders share.

Shapes: n training rows, p covariates, m growing rows of one tree, d pseudo-outcomes.
"""

from typing import NamedTuple

from grf_kernels.arrays import Bytes, Counts, Floats, Indices

MISSING = 0  # the rank of a missing covariate; observed values start at 1
LEAF = 1 << 31  # a child at or above this is leaf number child − LEAF
EMPTY_LEAF = 0  # each block's first leaf has no members: a tree that sends a row there abstains
COLUMN, THRESHOLD, LEFT, RIGHT = range(4)  # the fields of a split

# Gains this close, relatively, are tied. Rounding, and so a column's unit, never picks a split.
TOLERANCE = 1e-9


class Ranks(NamedTuple):
    """The covariates of some rows: by column, and then perhaps by row (see ranks.py)."""

    cells: Bytes
    layout: Counts  # (p, 5)
    rows: int
    record: int  # bytes per row in the second copy, or 0 without one


class TreeArrays(NamedTuple):
    """A block of trees as flat arrays.

    A split's COLUMN field is 2 × column + shift. A row goes left if rank − shift ≤ THRESHOLD in
    unsigned arithmetic, so shift 1 wraps MISSING around and sends it right.
    """

    roots: Indices  # (trees): a split or a leaf
    splits: Indices  # (splits, 4)
    leaf_starts: Indices  # (leaves + 1): leaf l owns members[leaf_starts[l]:leaf_starts[l + 1]]
    members: Indices  # training rows


class Labels(NamedTuple):
    """What a moment's callbacks see of one tree."""

    values: Floats  # (columns of the moment, m)
    weights: Floats  # (m)
    pseudo: Floats  # (d, m): weight × pseudo-outcome, summing to zero over the node
    settings: Floats  # constants of the moment
    work: Floats  # scratch of the size that the moment asked for
