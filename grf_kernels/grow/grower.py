"""The one tree grower. A moment enters only through its callbacks.

Honest rows travel down the tree as it grows. Pruning is therefore immediate: a split that leaves
one side without honest rows is not recorded, and that side is never grown.
"""

import numpy as np

from grf_kernels.arrays import Bytes, Counts, Indices, Uint64s
from grf_kernels.compiler.callbacks import Criterion, Relabel, Score
from grf_kernels.compiler.jit import as_int64, kernel, step
from grf_kernels.compiler.views import copy, line, part
from grf_kernels.grow import loading, packing, presort
from grf_kernels.grow.categories import order_levels
from grf_kernels.grow.packing import ENERGY
from grf_kernels.grow.partition import renumber
from grf_kernels.grow.search import Node, find_split, list_rows, smallest_child
from grf_kernels.grow.state import ROOT, Growth, Options, Pending, Training, Workspace
from grf_kernels.ranks import apply_split, find_column, threshold_between
from grf_kernels.records import COLUMN, EMPTY_LEAF, LEAF, LEFT, RIGHT, THRESHOLD, TreeArrays

Children = tuple[Pending, Pending]


@step
def _push(stack: Counts, depth: int, node: Pending, slot: int) -> int:
    top = stack[depth]
    top[0], top[1], top[2], top[3], top[4] = node.start, node.size, node.first, node.members, slot
    return depth + 1


@step
def _read(top: Counts) -> Pending:
    return Pending(top[0], top[1], top[2], top[3], top[4])


@step
def _attach(trees: TreeArrays, tree: int, slot: int, child: int) -> None:
    if slot == ROOT:
        trees.roots[tree] = child
    else:
        trees.splits[slot >> 2, slot & 3] = child


@step
def _add_leaf(trees: TreeArrays, tree: int, node: Pending, honest: Indices, leaves: int) -> int:
    """Return the new number of leaves."""
    _attach(trees, tree, node.slot, LEAF + (leaves if node.members else EMPTY_LEAF))
    offset = trees.leaf_starts[leaves]
    copy(line(honest, 0, node.first, node.members), part(trees.members, offset, node.members))
    trees.leaf_starts[leaves + 1] = offset + node.members
    return leaves + (node.members > 0)


@step
def _may_split(node: Pending, options: Options) -> bool:
    """Pruning would fold any subtree over a single honest row back into one leaf."""
    large = node.size > options.min_node_size and node.members > options.prune
    return large and node.size >= 2 * smallest_child(node.size, options)


@step
def _label(
    relabel: Relabel, score: Score, space: Workspace, options: Options, children: Children
) -> bool:
    """Pack the children's rows and write their summaries, where an ENERGY of 0 makes a leaf.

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
            packing.pack(space.labels, node.start, node.size, side, space.search.packed, summary)
            needed = True
        else:
            line(space.search.packed, 0, node.start, node.size).fill(side)
    return needed


@step
def _view(growth: Growth, node: Pending) -> Node:
    training, tree = growth.training, growth.space.tree
    layout = packing.lay_out(len(growth.space.labels.pseudo), node.size)
    columns = tree.lines, tree.keys, tree.flags, training.tied, training.bits
    return Node(*columns, node.start, node.size, growth.options.on_demand, layout)


@step
def _divide(
    growth: Growth, node: Pending, view: Node, best: tuple[int, int], split: Indices
) -> tuple[Pending, Pending, bool]:
    """Make the split that `find_split` chose. Return the children, and whether either may split.

    Only then are their rows moved. They start as leaves.
    """
    (winner, cut), options = best, growth.options
    labels, tree, search, _, summaries = growth.space
    chosen, rows = list_rows(view, search, winner)[0], tree.training_row
    split[COLUMN] = 2 * search.columns[winner >> 1] + (winner & 1)
    column = find_column(growth.training.ranks, growth.places, split[COLUMN] >> 1, node.members)
    below, above = rows[chosen[cut - 1]], rows[chosen[cut]]
    split[THRESHOLD] = threshold_between(column, below, above) - (winner & 1)
    honest = line(tree.honest, 0, node.first, node.members)
    lefts = apply_split(split, column, honest, tree.honest[1:])
    rights = node.members - lefts
    left = Pending(node.start, cut, node.first, lefts, node.slot)
    right = Pending(node.start + cut, node.size - cut, node.first + lefts, rights, ROOT)
    summaries[left.start, ENERGY] = summaries[right.start, ENERGY] = 0.0
    fresh = _may_split(left, options) or _may_split(right, options)
    if fresh:
        renumber(tree, labels, options.weighted, (node.start, chosen, cut), search.gains[1])
    return left, right, fresh


@step
def _plant(training: Training, roles: Bytes, options: Options, space: Workspace) -> Children:
    """Load one tree's rows. Its root starts as the left child of a split with nothing right."""
    size = loading.load_growing_rows(training, roles, options.weighted, space.tree, space.labels)
    honest = loading.list_honest_rows(roles, options.weighted, space.tree.honest[0])
    for column in range(len(space.search.columns)):
        space.search.columns[column] = column
    return Pending(0, size, 0, honest, ROOT), Pending(size, 0, honest, 0, ROOT)


@kernel
def grow_trees(
    relabel: Relabel,
    criterion: Criterion,
    score: Score,
    training: Training,
    places: Indices | None,
    options: Options,
    draws: tuple[Bytes, Uint64s],
    space: Workspace,
    trees: TreeArrays,
) -> tuple[int, int]:
    """Grow a tree for each of the roles and streams in `draws`; count the splits and the leaves.

    `places` (trees, codes) gets each tree's order of the levels. Without categorical columns it
    is None, and their code is not compiled.
    """
    (labels, tree, search, stack, summaries), (roles, streams) = space, draws
    splits, leaves, marked, fewest = 0, 1, -1, smallest_child(as_int64(0), options)
    for number in range(len(roles)):
        tree_places = search.rows[:0] if places is None else places[number]
        growth = Growth(training, options, space, tree_places, streams[number])
        left, right = _plant(training, roles[number], options, space)
        depth = _push(stack, as_int64(0), left, as_int64(ROOT))
        usable, fresh, root = len(search.columns), True, True
        while depth:
            # Relabel the newest children, and bring the sorted lines down to them.
            labelled = fresh and _label(relabel, score, space, options, (left, right))
            if labelled and not options.on_demand:
                packed = line(search.packed, 0, left.start, left.size + right.size)
                if not root:
                    presort.partition_lines(training, tree, (left.start, left.size, fewest), packed)
                elif len(training.ordered):
                    marked = presort.filter_lines(training, roles, (number, marked), tree, packed)

            # Search the next node.
            depth -= 1
            node, winner, cut = _read(stack[depth]), 0, 0
            view = _view(growth, node)
            if summaries[node.start, ENERGY] > 0:
                if places is not None and root:
                    rows, at_root = tree.training_row[: node.size], (labels, summaries[0, ENERGY])
                    usable = order_levels(training.ranks, tree_places, rows, at_root, search)
                winner, cut = find_split(criterion, score, growth, view, usable, root)
            fresh = root = False
            if cut == 0:
                leaves = _add_leaf(trees, number, node, tree.honest, leaves)
                continue

            # Split it.
            left, right, fresh = _divide(growth, node, view, (winner, cut), trees.splits[splits])
            if options.prune and not (left.members and right.members):
                depth = _push(stack, depth, left if left.members else right, node.slot)
            else:
                _attach(trees, number, node.slot, splits)
                depth = _push(stack, depth, right, 4 * splits + RIGHT)
                depth = _push(stack, depth, left, 4 * splits + LEFT)
                splits += 1
    return splits, leaves
