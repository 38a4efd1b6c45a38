"""The records that the grower reads and writes, grouped by lifetime, and its callback types.

Shapes: n training rows, p covariates, m growing rows of one tree, d pseudo-outcomes. Inside a
tree the growing rows are renumbered at every split, so that a node's rows are consecutive: its
values are then read as vectors, and stay in cache.
"""

from typing import Any, NamedTuple

from numba.core import types

from grf_kernels.arrays import Bytes, Counts, Flags, Floats, Indices, Singles

MISSING = 0  # the rank of a missing covariate; observed values start at 1
LEAF = 1 << 31  # a child at or above this is leaf number child − LEAF
EMPTY_LEAF = 0  # every shard's first leaf has no members: a tree that sends a row there abstains
COLUMN, THRESHOLD, LEFT, RIGHT = range(4)  # the fields of a split

# Gains this close, relatively, are tied. Rounding, and so a column's unit, never picks a split.
TOLERANCE = 1e-9


class Ranks(NamedTuple):
    """The covariates of some rows: by column, and then perhaps by row (see ranks.py)."""

    cells: Bytes
    layout: Counts  # (p, 5)
    rows: int
    record: int  # bytes per row in the second copy, or 0 without one


class Training(NamedTuple):
    ranks: Ranks
    tied: Flags  # (p): whether a column has repeated or missing values
    lined: Indices  # the columns that stay sorted down a tree: all but the dummies
    ordered: Indices  # those of them for which a tree filters `order`
    unordered: Indices  # the others, which a tree sorts for itself
    bits: Counts  # (p): a dummy column's bit in `flags`, or −1 (see dummies.py)
    flags: Indices  # (words, n)
    order: Indices  # (ordered, n): rows by rank
    values: Floats  # (n, columns of the moment)
    weights: Floats  # (n), with mean 1
    visit: Indices  # (n): the order in which a relabeling sees rows; empty if any will do


class Options(NamedTuple):
    candidate_cdf: Floats  # (p): P(candidates ≤ j + 1)
    balanced: Counts  # the columns of `values` that stabilise splits
    events: int  # the column of `values` that marks events, of which a child needs its share; or −1
    min_node_size: int
    min_child_fraction: float
    imbalance_penalty: float
    on_demand: bool  # whether each node sorts its candidates; otherwise all columns stay sorted
    prune: bool
    weighted: bool
    gradient: bool  # otherwise the moment's own criterion ranks the splits


class Shard(NamedTuple):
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


class Sorted(NamedTuple):
    """One tree's rows. A node owns the same span of every line."""

    lines: Indices  # (p, m): the rows' first words (see words.py), in each covariate's order
    keys: Indices  # (p, m): the ranks of those rows, for tied columns only
    flags: Indices  # (words, m): the rows' Training.flags
    numbers: Indices  # (m): 0, 1, …
    training_row: Indices  # (m)
    sources: Indices  # (m): where in the last parent each row of its children stood
    scratch: Indices  # (3, m)
    table: Indices  # (max(n, 2m)): words by a row's earlier number
    marks: Indices  # (ordered, n): Training.order, with spare bits for the trees that a row grows
    honest: Indices  # (2, rows that fill the leaves): the rows, and spill space


class Search(NamedTuple):
    """Scratch for one node's split search."""

    columns: Indices  # (p): a permutation whose front is the node's candidates
    bounds: Counts  # (2p): per ordering, its ceiling in the high half and its number in the low
    balance: Floats  # (balanced columns, 3): see balance.describe
    rows: Indices  # (m): the ordering being scanned
    gains: Floats  # (2, m): its gains, and scratch
    words: Indices  # (d, m): `pseudo`, rounded and packed
    shares: Singles  # (m): each row's share of the node's weight
    tables: Singles  # (3, m): the node's factors, a column's factors, summed squares
    dummy_sums: Floats  # (2, 32 × words)
    level_sums: Floats  # (5, most levels + 2): see categories.py


_floats, _matrix, _rows = types.float64[::1], types.float64[:, ::1], types.uint32[::1]
_types: Any = types
LABELS = _types.NamedTuple([_matrix, _floats, _matrix, _floats, _floats], Labels)

# score(theta, values, rows, weights, psi, jacobian): see grf_kernels.moments.smooth.
SCORE = _types.FunctionType(types.void(_floats, _matrix, _rows, _floats, _matrix, _matrix))
# relabel(labels, rows, score) fills labels.pseudo[:, rows] and returns its sum of squares, or 0
# if the node must be a leaf. The rows are consecutive.
RELABEL = _types.FunctionType(types.float64(LABELS, _rows, SCORE))
# criterion(labels, rows, gains, score) adds to each finite gains[i] the gain of sending
# rows[:i + 1] left.
CRITERION = _types.FunctionType(types.void(LABELS, _rows, _floats, SCORE))
