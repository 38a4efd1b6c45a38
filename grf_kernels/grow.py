"""The one tree grower. A moment enters only through its callbacks.

Honest rows travel down the tree as it grows. Pruning is therefore immediate: a split that leaves
one side without honest rows is not recorded, and that side is never grown.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from grf_kernels import categories, presort, records, small_nodes
from grf_kernels.arrays import Bytes, Counts, Floats, Indices, Words
from grf_kernels.jit import kernel, kernel_with_callbacks, step, word_sized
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
from grf_kernels.screen import ENERGY, pack
from grf_kernels.search import Node, describe, draw_candidates, find_split, ordering, smallest_child

ROOT = -1


class Pending(NamedTuple):
    """A node that waits its turn. A row of the stack holds these fields."""

    start: int  # its span of the growing rows
    end: int
    first: int  # its span of the honest rows
    last: int
    parity: int  # which buffer of Sorted.order holds it
    slot: int  # ROOT, or 4 × its parent's split + LEFT or RIGHT


class Workspace(NamedTuple):
    labels: Labels
    tree: Sorted
    search: Search
    stack: Counts  # (m + 1, 6)
    summaries: Floats  # (m + 1, 3): of the pending node that starts at each position


@kernel
def no_score(
    theta: Floats, values: Floats, rows: Indices, weights: Floats, psi: Floats, jacobian: Floats
) -> None:
    """The `score` of moments whose relabeling needs none."""


@kernel
def no_criterion(labels: Labels, rows: Indices, gains: Floats, score: object) -> None:
    """The `criterion` of forests that split by the gradient."""


@step
def _push(stack: Counts, depth: int, node: Pending) -> int:
    for field in range(len(node)):
        stack[depth, field] = node[field]
    return depth + 1


@step
def _attach(shard: Shard, tree: int, slot: int, child: int) -> None:
    if slot == ROOT:
        shard.roots[tree] = child
    else:
        shard.splits[slot >> 2, slot & 3] = child


@step
def _label(
    relabel: Callable[..., float],
    score: Callable[..., None],
    space: Workspace,
    options: Options,
    node: Pending,
    side: int,
) -> None:
    """Relabel a node that may split, and write its summary. An ENERGY of 0 makes it a leaf."""
    size, labels, summary = node.end - node.start, space.labels, space.summaries[node.start]
    summary[ENERGY] = 0.0
    if size <= options.min_node_size or size < 2 * smallest_child(size, options):
        return
    # Pruning would fold any subtree over a single honest row back into one leaf.
    if node.last - node.first <= options.prune:
        return
    rows = space.tree.order[node.parity, len(space.search.columns), node.start : node.end]
    summary[ENERGY] = energy = relabel(labels, rows, score)
    if 0 < energy < np.inf:
        pack(labels, rows, side, space.search, summary)
    else:
        summary[ENERGY] = 0.0


@step
def _prepare_children(
    relabel: Callable[..., float],
    score: Callable[..., None],
    training: Training,
    options: Options,
    space: Workspace,
    children: tuple[Pending, Pending],
) -> None:
    """Relabel both children, then split the sorted columns between them if either needs them."""
    left, right = children
    span = presort.Span(1 - left.parity, left.start, right.start, right.end, options.carry)
    words, columns, either = space.search.words[0], len(training.ranks), False
    presort.partition_lines(space.tree, columns, training.tied[columns:], words, span)
    for side in range(2):
        child = children[side]
        if child.end > child.start:
            _label(relabel, score, space, options, child, side)
            large = child.end - child.start > options.small_node
            either |= large and space.summaries[child.start, ENERGY] > 0
    if either and right.end > right.start:
        presort.partition_lines(space.tree, word_sized(0), training.tied[:columns], words, span)


@step
def _threshold(ranks: Indices, below: int, above: int) -> int:
    """Midway by rank between two neighbouring rows; MISSING parts missing from observed."""
    if ranks[below] == MISSING:
        return MISSING
    return int(ranks[below] + ranks[above]) // 2


@step
def _divide(
    training: Training, tree: Sorted, node: Pending, chosen: Indices, cut: int, split: Indices
) -> tuple[Pending, Pending]:
    """Complete `split`, whose COLUMN is set, move the honest rows and describe the children."""
    ranks, shift = training.ranks[split[COLUMN] >> 1], split[COLUMN] & 1
    below, above = tree.training_row[chosen[cut - 1]], tree.training_row[chosen[cut]]
    split[THRESHOLD] = _threshold(ranks, below, above) - shift
    honest = tree.honest[0, node.first : node.last]
    lefts = presort.apply_split(split, training.ranks, honest, tree.honest[1])
    middle, border, parity = node.start + cut, node.first + lefts, 1 - node.parity
    return (
        Pending(node.start, middle, node.first, border, parity, node.slot),
        Pending(middle, node.end, border, node.last, parity, node.slot),
    )


@step
def _plant(
    training: Training, roles: Bytes, number: int, space: Workspace
) -> tuple[Pending, Pending]:
    """Load one tree's rows. Its root starts as the left child of a split with nothing right."""
    marked = 32 - presort.row_bits(len(training.weights))
    if number % marked == 0:
        presort.mark_growing_rows(training, roles[number : number + marked], space.tree)
    size = presort.enrol_growing_rows(training, roles[number], space.tree, space.labels)
    honest = presort.enrol_honest_rows(training, roles[number], space.tree.honest[0])
    presort.sort_columns(training, space.tree, number % marked, size)
    for row in range(size):
        space.search.words[0, row] = 0
        space.search.lightness[row] = 1 / (space.labels.weights[row] + 1e-300)
    for column in range(len(space.search.columns)):
        space.search.columns[column] = column
    return Pending(0, size, 0, honest, 1, ROOT), Pending(size, size, honest, honest, 1, ROOT)


@kernel_with_callbacks(records.RELABEL, records.CRITERION, records.SCORE)
def grow_trees(
    relabel: Callable[..., float],
    criterion: Callable[..., None],
    score: Callable[..., None],
    training: Training,
    options: Options,
    roles: Bytes,
    streams: Words,
    space: Workspace,
    shard: Shard,
) -> tuple[int, int]:
    """Grow one tree per line of `roles` into `shard`; return how many splits and leaves it has."""
    labels, tree, search, stack, summaries = space
    splits, leaves = 0, 1
    for number in range(len(roles)):
        children = _plant(training, roles, number, space)
        size, usable = children[0].end, len(search.columns)
        if len(training.levels.columns):
            energy = relabel(labels, tree.order[0, len(training.ranks), :size], score)
            root = labels, size, energy
            usable = categories.order_levels(training, number, tree, root, search)
        depth, unprepared = _push(stack, word_sized(0), children[0]), True
        while depth:
            if unprepared:
                _prepare_children(relabel, score, training, options, space, children)
            depth -= 1
            top = stack[depth]
            node = Pending(top[0], top[1], top[2], top[3], top[4], top[5])
            order, keys = tree.order[node.parity], tree.keys[node.parity]
            view = Node(order, keys, tree.carried, training.tied, node.start, node.end)
            winner = cut = 0
            if summaries[node.start, ENERGY] > 0:
                rows = order[len(training.ranks), node.start : node.end]
                count = draw_candidates(streams[number], options, search.columns[:usable])
                if len(rows) <= options.small_node:
                    span, drawn = (node.parity, node.start, node.end), search.columns[:count]
                    small_nodes.sort_candidates(training, tree, span, drawn, search.words[0])
                elif not options.carry or len(rows) == size:
                    for column in search.columns[:count]:
                        line = order[column, node.start : node.end]
                        presort.take(search.words[0], line, tree.carried[column, node.start :])
                totals = describe(labels, rows, summaries[node.start], options, search)
                winner, cut = find_split(
                    criterion, score, labels, view, totals, options, search, count
                )
            unprepared = cut > 0
            if cut == 0:
                filled = node.last > node.first
                _attach(shard, number, node.slot, LEAF + (leaves if filled else EMPTY_LEAF))
                offset = shard.leaf_starts[leaves]
                presort.copy(tree.honest[0, node.first : node.last], shard.members[offset:])
                shard.leaf_starts[leaves + 1] = offset + node.last - node.first
                leaves += filled
                continue
            column = search.columns[winner >> 1]
            chosen = view.order[ordering(view, column, winner & 1), node.start : node.end]
            shard.splits[splits, COLUMN] = 2 * column + (winner & 1)
            for position in range(len(chosen)):
                search.words[0, chosen[position]] = position >= cut
            left, right = children = _divide(
                training, tree, node, chosen, cut, shard.splits[splits]
            )
            if options.prune and (left.first == left.last or right.first == right.last):
                depth = _push(stack, depth, right if left.first == left.last else left)
            else:
                _attach(shard, number, node.slot, splits)
                depth = _push(stack, _push(stack, depth, right), left)
                stack[depth - 2, 5], stack[depth - 1, 5] = 4 * splits + RIGHT, 4 * splits + LEFT
                splits += 1
    return splits, leaves


def allocate(
    training: Training, options: Options, rows: tuple[int, int], labels: Labels
) -> Workspace:
    """Buffers for trees of at most `rows` = (growing, honest) rows."""
    columns, everyone = training.ranks.shape
    growing, honest = rows
    stride = (growing // 32 + 1) * 32 + 16  # an odd count of cache lines spreads lines over sets

    def indices(*shape: int) -> Indices:
        return np.zeros(shape, np.uint32)

    tree = Sorted(
        order=indices(2, columns + 2, stride),
        keys=indices(2, columns + 2, stride),
        carried=indices(columns + 1, stride),
        looked_up=indices(2, stride),
        small=indices(4, small_nodes.LARGEST),
        training_row=indices(growing + 1),
        local_row=indices(everyone),
        marks=indices(columns, everyone),
        honest=indices(2, honest + 1),
    )
    search = Search(
        columns=indices(columns),
        bounds=np.zeros(2 * columns, np.float32),
        balance=np.zeros((len(options.balanced), 3)),
        gains=np.zeros((2, growing)),
        words=indices(len(labels.pseudo), stride),
        lightness=np.zeros(growing),
        shares=np.zeros(stride, np.float32),
        tables=np.zeros((3, stride), np.float32),
        level_sums=np.zeros((5, np.diff(training.levels.spans).max(initial=0) + 2)),
    )
    stack = np.empty((growing + 1, len(Pending._fields)), np.int64)
    return Workspace(labels, tree, search, stack, np.zeros((growing + 1, 3)))
