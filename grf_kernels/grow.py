"""The one tree grower. A moment enters only through its callbacks.

Honest rows travel down the tree as it grows. Pruning is therefore immediate: a split that leaves
one side without honest rows is not recorded, and that side is never grown.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from grf_kernels import enrol, lanes, partition, presort, records, words
from grf_kernels.arrays import Bytes, Counts, Floats, Indices, Words
from grf_kernels.categories import order_levels
from grf_kernels.jit import kernel, kernel_with_callbacks, step, word_sized
from grf_kernels.ranks import Column, find_column, ranks_of
from grf_kernels.records import (
    COLUMN,
    EMPTY_LEAF,
    LEAF,
    LEFT,
    MISSING,
    RIGHT,
    THRESHOLD,
    Labels,
    Options,
    Search,
    Shard,
    Sorted,
    Training,
)
from grf_kernels.search import (
    Node,
    describe,
    draw_candidates,
    find_split,
    list_rows,
    smallest_child,
)
from grf_kernels.sorting import sort_column
from grf_kernels.views import copy, line, part
from grf_kernels.words import ENERGY

ROOT = -1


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
    stream: Words


@kernel
def no_score(
    theta: Floats, values: Floats, rows: Indices, weights: Floats, psi: Floats, jacobian: Floats
) -> None:
    """The `score` of moments whose relabeling needs none."""


@kernel
def no_criterion(labels: Labels, rows: Indices, gains: Floats, score: object) -> None:
    """The `criterion` of forests that split by the gradient."""


@step
def _push(stack: Counts, depth: int, node: Pending, slot: int) -> int:
    top = stack[depth]
    top[0], top[1], top[2], top[3], top[4] = node.start, node.size, node.first, node.members, slot
    return depth + 1


@step
def _read(top: Counts) -> Pending:
    return Pending(top[0], top[1], top[2], top[3], top[4])


@step
def _attach(shard: Shard, tree: int, slot: int, child: int) -> None:
    if slot == ROOT:
        shard.roots[tree] = child
    else:
        shard.splits[slot >> 2, slot & 3] = child


@step
def _add_leaf(shard: Shard, tree: int, node: Pending, honest: Indices, leaves: int) -> int:
    """Return the new number of leaves."""
    _attach(shard, tree, node.slot, LEAF + (leaves if node.members else EMPTY_LEAF))
    offset = shard.leaf_starts[leaves]
    copy(line(honest, 0, node.first, node.members), part(shard.members, offset, node.members))
    shard.leaf_starts[leaves + 1] = offset + node.members
    return leaves + (node.members > 0)


@step
def _may_split(node: Pending, options: Options) -> bool:
    """Pruning would fold any subtree over a single honest row back into one leaf."""
    large = node.size > options.min_node_size and node.members > options.prune
    return large and node.size >= 2 * smallest_child(node.size, options)


@step
def _label(
    relabel: Callable[..., float],
    score: Callable[..., None],
    space: Workspace,
    options: Options,
    children: tuple[Pending, Pending],
) -> bool:
    """Write the children's words and summaries, where an ENERGY of 0 makes a leaf.

    Return whether either may split.
    """
    needed = False
    for side in range(2):
        node = children[side]
        summary, energy = space.summaries[node.start], 0.0
        if _may_split(node, options):
            energy = relabel(space.labels, part(space.tree.numbers, node.start, node.size), score)
        summary[ENERGY] = energy if 0 < energy < np.inf else 0.0
        if summary[ENERGY]:
            words.pack(space.labels, node.start, node.size, side, space.search.words, summary)
            needed = True
        else:
            for row in range(node.start, node.start + node.size):
                space.search.words[0, row] = side
    return needed


@step
def _view(growth: Growth, node: Pending) -> Node:
    training, tree = growth.training, growth.space.tree
    layout = words.lay_out(len(growth.space.labels.pseudo), node.size)
    columns = tree.lines, tree.keys, tree.flags, training.tied, training.bits
    return Node(*columns, node.start, node.size, growth.options.on_demand, layout)


@step
def _sort(growth: Growth, node: Node, drawn: int) -> None:
    """Sort a node's `drawn` candidates, or the columns that a root could not filter."""
    training, tree, search = growth.training, growth.space.tree, growth.space.search
    rows = part(tree.training_row, node.start, node.size)
    own = line(search.words, 0, node.start, node.size)
    columns = part(search.columns, 0, drawn) if node.on_demand else training.unordered
    for draw in range(len(columns)):
        column = word_sized(columns[draw])
        if training.bits[column] < 0:
            index, keys = draw if node.on_demand else column, node.size * training.tied[column]
            out = line(tree.lines, index, 0, node.size), line(tree.keys, index, 0, keys)
            ranks = find_column(training.ranks, growth.places, column, node.size)
            sort_column(ranks, rows, own, tree.scratch, out)


@step
def _search(
    criterion: Callable[..., None],
    score: Callable[..., None],
    growth: Growth,
    node: Node,
    usable: int,
    root: bool,
) -> tuple[int, int]:
    """`find_split` among candidates drawn from the first `usable` columns."""
    options, (labels, _, search, _, summaries) = growth.options, growth.space
    count = draw_candidates(growth.stream, options, part(search.columns, 0, usable))
    totals = describe(labels, node, summaries[node.start], options, search)
    if 2 * totals.smallest_child > node.size:
        return 0, 0
    if node.on_demand or root:
        _sort(growth, node, count)
    return find_split(criterion, score, labels, node, totals, options, search, count)


@step
def _threshold(column: Column, lower: int, upper: int) -> int:
    """Midway by rank between two training rows; MISSING parts missing from observed."""
    first = lanes.counting(0) <= lanes.integers(0)
    ranks = ranks_of(column, lanes.where(first, lanes.integers(lower), lanes.integers(upper)))
    below, above = lanes.smallest(ranks), lanes.largest(ranks)
    return MISSING if below == MISSING else (below + above) // 2


@step
def _divide(
    growth: Growth, node: Pending, found: tuple[int, int], split: Indices
) -> tuple[Pending, Pending]:
    """Make the split that `_search` has `found`, and move the rows. Children start as leaves."""
    winner, cut = found
    options = growth.options
    labels, tree, search, _, summaries = growth.space
    chosen, rows = list_rows(_view(growth, node), search, winner)[0], tree.training_row
    split[COLUMN] = 2 * search.columns[winner >> 1] + (winner & 1)
    column = find_column(growth.training.ranks, growth.places, split[COLUMN] >> 1, node.members)
    split[THRESHOLD] = _threshold(column, rows[chosen[cut - 1]], rows[chosen[cut]]) - (winner & 1)
    honest = line(tree.honest, 0, node.first, node.members)
    lefts = partition.apply_split(split, column, honest, tree.honest[1])
    left = Pending(node.start, cut, node.first, lefts, node.slot)
    right = Pending(
        node.start + cut, node.size - cut, node.first + lefts, node.members - lefts, ROOT
    )
    summaries[left.start, ENERGY] = summaries[right.start, ENERGY] = 0.0
    if _may_split(left, options) or _may_split(right, options):
        moved = node.start, chosen, cut
        partition.renumber(tree, labels, options.weighted, moved, search.gains[1])
    return left, right


@step
def _plant(
    training: Training, roles: Bytes, options: Options, space: Workspace
) -> tuple[Pending, Pending]:
    """Load one tree's rows. Its root starts as the left child of a split with nothing right."""
    size = enrol.enrol_growing_rows(training, roles, options.weighted, space.tree, space.labels)
    honest = enrol.enrol_honest_rows(roles, options.weighted, space.tree.honest[0])
    for column in range(len(space.search.columns)):
        space.search.columns[column] = column
    return Pending(0, size, 0, honest, ROOT), Pending(size, 0, honest, 0, ROOT)


@kernel_with_callbacks(records.RELABEL, records.CRITERION, records.SCORE)
def grow_trees(
    relabel: Callable[..., float],
    criterion: Callable[..., None],
    score: Callable[..., None],
    training: Training,
    places: Indices | None,
    options: Options,
    draws: tuple[Bytes, Words],
    space: Workspace,
    shard: Shard,
) -> tuple[int, int]:
    """Grow a tree for each of the roles and streams in `draws`; count the splits and the leaves.

    `places` (trees, codes) gets each tree's order of the levels. Without categorical columns it
    is None, and their code is not compiled.
    """
    (labels, tree, search, stack, summaries), (roles, streams) = space, draws
    splits, leaves, marked, fewest = 0, 1, -1, smallest_child(word_sized(0), options)
    for number in range(len(roles)):
        own_places = search.rows[:0] if places is None else places[number]
        growth = Growth(training, options, space, own_places, streams[number])
        left, right = _plant(training, roles[number], options, space)
        depth = _push(stack, word_sized(0), left, word_sized(ROOT))
        usable, fresh, root = len(search.columns), True, True
        while depth:
            # Relabel the newest children, and bring the sorted lines down to them.
            if (
                fresh
                and _label(relabel, score, space, options, (left, right))
                and not options.on_demand
            ):
                own = line(search.words, 0, left.start, left.size + right.size)
                if not root:
                    presort.partition_lines(training, tree, (left.start, left.size, fewest), own)
                elif len(training.ordered):
                    marked = presort.filter_lines(training, roles, (number, marked), tree, own)

            # Search the next node.
            depth -= 1
            node, winner, cut = _read(stack[depth]), 0, 0
            if summaries[node.start, ENERGY] > 0:
                if places is not None and root:
                    rows, labelled = tree.training_row[: node.size], (labels, summaries[0, ENERGY])
                    usable = order_levels(training.ranks, own_places, rows, labelled, search)
                winner, cut = _search(criterion, score, growth, _view(growth, node), usable, root)
            fresh = root = False
            if cut == 0:
                leaves = _add_leaf(shard, number, node, tree.honest, leaves)
                continue

            # Split it.
            left, right = _divide(growth, node, (winner, cut), shard.splits[splits])
            fresh = _may_split(left, options) or _may_split(right, options)
            if options.prune and not (left.members and right.members):
                depth = _push(stack, depth, left if left.members else right, node.slot)
            else:
                _attach(shard, number, node.slot, splits)
                depth = _push(stack, depth, right, 4 * splits + RIGHT)
                depth = _push(stack, depth, left, 4 * splits + LEFT)
                splits += 1
    return splits, leaves
