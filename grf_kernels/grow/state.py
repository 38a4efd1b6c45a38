"""The records that the grower reads and writes, grouped by lifetime. Shapes are as in records.py.

Inside a tree the growing rows are renumbered at every split, so that a node's rows are
consecutive: its values are then read as vectors, and stay in cache.
"""

from typing import NamedTuple

from grf_kernels.arrays import Counts, Flags, Floats, Indices, Singles, Uint64s
from grf_kernels.records import Labels, Ranks

ROOT = -1  # the slot of a node without a parent


class Training(NamedTuple):
    ranks: Ranks
    tied: Flags  # (p): whether a column has repeated or missing values
    lined: Indices  # the columns that stay sorted down a tree: all but the dummies
    ordered: Indices  # those of them for which a tree filters `order`
    unordered: Indices  # the others, which a tree sorts for itself
    bits: Counts  # (p): a dummy column's bit in `flags`, or −1 (see dummies.py)
    flags: Indices  # (⌈dummies / 32⌉, n)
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


class Sorted(NamedTuple):
    """One tree's rows. A node owns the same span of every line."""

    lines: Indices  # (p, m): the packed rows (see packing.py), in each covariate's order
    keys: Indices  # (p, m): the ranks of those rows, for tied columns only
    flags: Indices  # (⌈dummies / 32⌉, m): the rows' Training.flags
    numbers: Indices  # (m): 0, 1, …
    training_row: Indices  # (m)
    sources: Indices  # (m): where in the last parent each row of its children stood
    scratch: Indices  # (4, m)
    table: Indices  # (max(n, 2m)): packed rows by their earlier number
    marks: Indices  # (ordered, n): Training.order, with spare bits for the trees that a row grows
    honest: Indices  # (3, rows that fill the leaves): the rows, and two lines of scratch


class Search(NamedTuple):
    """Scratch for one node's split search."""

    columns: Indices  # (p): a permutation whose front is the node's candidates
    bounds: Counts  # (2p): per ordering, its ceiling in the high half and its number in the low
    balance: Floats  # (balanced columns, 3): see balance.describe
    rows: Indices  # (m): the ordering being scanned
    gains: Floats  # (2, m): its gains, and scratch
    packed: Indices  # (d, m): `pseudo`, rounded (see packing.py)
    shares: Singles  # (m): each row's share of the node's weight
    tables: Singles  # (3, m): the node's factors, a column's factors, summed squares
    level_sums: Floats  # (5, most levels + 2): see categories.py


class Pending(NamedTuple):
    """A node that waits its turn. A row of the stack holds these fields."""

    start: int  # its span of the growing rows
    size: int
    first: int  # its span of the honest rows
    members: int
    slot: int  # ROOT, or 4 × its parent's split + LEFT or RIGHT


class Workspace(NamedTuple):
    labels: Labels
    tree: Sorted
    search: Search
    stack: Counts  # (m + 1, 5)
    summaries: Floats  # (m + 1, 3): of the pending node that starts at each position


class Growth(NamedTuple):
    """What one tree grows from."""

    training: Training
    options: Options
    space: Workspace
    places: Indices  # its order of the levels
    stream: Uint64s
