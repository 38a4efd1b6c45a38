"""One node's split search: draw candidates, screen them all, scan the promising ones.

An ordering is a candidate column with its missing rows first (number 2 × draw) or last
(2 × draw + 1). Among tied gains the lowest-numbered ordering wins.
"""

from typing import NamedTuple

import numpy as np

from grf_kernels.arrays import WIDTH, Counts, Flags, Floats, Indices, Uint64s
from grf_kernels.compiler import lanes
from grf_kernels.compiler.callbacks import Criterion, Score
from grf_kernels.compiler.jit import as_int64, step
from grf_kernels.compiler.views import line, part, sum_of
from grf_kernels.grow import balance, dummies, packing, scan, screen
from grf_kernels.grow.sorting import sort_column
from grf_kernels.grow.state import Growth, Options, Search
from grf_kernels.grow.streams import shuffle_front, uniform
from grf_kernels.ranks import find_column
from grf_kernels.records import MISSING, TOLERANCE, Labels

NODE_FACTORS, COLUMN_FACTORS, SQUARES = range(3)  # the lines of Search.tables


class Node(NamedTuple):
    """A node's rows, and where its candidates stand sorted."""

    lines: Indices
    keys: Indices
    flags: Indices
    tied: Flags
    bits: Counts
    start: int
    size: int
    on_demand: bool  # if so, at the head of lines 0, 1, …; otherwise in its span of their own
    layout: packing.Layout


class Totals(NamedTuple):
    summary: Floats  # see packing.pack
    weight: float
    smallest_child: int  # in rows


@step
def smallest_child(size: int, options: Options) -> int:
    if len(options.balanced):
        return 2 * options.min_node_size
    return max(1, int(np.ceil(options.min_child_fraction * size - TOLERANCE)))


@step
def _describe(
    labels: Labels, node: Node, summary: Floats, options: Options, search: Search
) -> Totals:
    """Compute what every candidate of a relabelled node shares."""
    weights, weight = part(labels.weights, node.start, node.size), float(node.size)
    if options.weighted:
        weight = sum_of(weights)
        for position in range(node.size):
            search.shares[position] = weights[position] * (1 / weight)
    smallest = smallest_child(node.size, options)
    for index in range(len(options.balanced)):
        values = line(labels.values, options.balanced[index], node.start, node.size)
        balance.describe(values, weights, weight, search.balance[index])
        smallest = max(smallest, balance.fewest_rows(values, search.balance[index], options))
    return Totals(summary, weight, smallest)


@step
def _draw_candidates(stream: Uint64s, options: Options, columns: Indices) -> int:
    """Move a Poisson number of columns to the front, and return that number."""
    draw, count = uniform(stream), 1
    for start in range(0, len(options.candidate_cdf), WIDTH):
        lane = lanes.first_true(lanes.load(options.candidate_cdf, start) > draw)
        count += lane
        if lane < WIDTH:
            break
    count = min(count, len(columns))
    shuffle_front(stream, columns, count)
    return count


@step
def _candidate(node: Node, columns: Indices, draw: int) -> tuple[Indices, Indices]:
    """Its packed rows in order, and their keys if it has ties."""
    column = columns[np.uint32(draw)]
    index, start = (draw, 0) if node.on_demand else (np.int64(column), node.start)
    keys = line(node.keys, index, start, node.size if node.tied[column] else 0)
    return line(node.lines, index, start, node.size), keys


@step
def _count_missing(keys: Indices) -> int:
    missing = 0
    while missing < len(keys) and keys[missing] == MISSING:
        missing += 1
    return missing


@step
def list_rows(node: Node, search: Search, ordering: int) -> tuple[Indices, Indices]:
    """An ordering's rows, in `search.rows`; and their keys, less those of any put last."""
    packed, keys = _candidate(node, search.columns, ordering >> 1)
    bit = node.bits[search.columns[np.uint32(ordering >> 1)]]
    if bit >= 0:
        flags = line(node.flags, bit // dummies.PER_WORD, node.start, node.size)
        dummies.put_in_order(flags, bit % dummies.PER_WORD, packed, keys)
    last = _count_missing(keys) if ordering & 1 else 0
    for start, size, to in ((last, node.size - last, 0), (0, last, node.size - last)):
        for first in range(0, size, WIDTH):
            positions = packing.positions(lanes.read(packed, start + first), node.layout)
            lanes.write(search.rows, to + first, positions + node.start)
    return part(search.rows, 0, node.size), part(keys, last, len(keys) - last)


@step
def _ceiling(node: Node, packed: Indices, keys: Indices, options: Options, search: Search) -> float:
    size, layout, outputs = len(packed), node.layout, len(search.packed)
    factors = line(search.tables, NODE_FACTORS, 0, size)
    if options.weighted:
        weighed = line(search.tables, COLUMN_FACTORS, 0, size)
        screen.weigh_factors(packed, layout, search.shares, factors, weighed)
        factors = weighed
    squares = line(search.tables, SQUARES, 0, size if outputs > layout.first else 0)
    for first in range(0, len(squares), WIDTH):
        lanes.write(squares, first, lanes.singles(0))
    index, left = 1, outputs - layout.first
    while left > 0:
        later = line(search.packed, index, node.start, node.size)
        screen.add_squares(packed, layout, later, min(left, layout.later), squares)
        index, left = index + 1, left - layout.later
    return screen.ceiling(packed, layout, keys, factors, squares)


@step
def _entry(bound: float, ordering: int) -> int:
    """For `search.bounds`. Positive floats order as their bit patterns do."""
    return int(np.int64(np.float32(bound).view(np.uint32))) << 32 | ordering


@step
def _screen_candidates(
    labels: Labels, node: Node, totals: Totals, options: Options, search: Search, candidates: int
) -> int:
    """Fill `search.bounds`, and count them."""
    limits = totals.weight, (totals.smallest_child - 0.5) * (not options.weighted)
    count, dummy_unit = 0, totals.weight / totals.summary[packing.QUANTUM] ** 2
    for draw in range(candidates):
        bit = node.bits[search.columns[draw]]
        if bit >= 0:
            flags = line(node.flags, bit // dummies.PER_WORD, node.start, node.size)
            gain = dummies.find_gain(flags, bit % dummies.PER_WORD, labels, node.start, limits)
            bound = gain * dummy_unit if options.gradient else np.inf
            search.bounds[np.uint32(count)] = _entry(bound, 2 * draw)
            count += bound > 0
            continue
        packed, keys = _candidate(node, search.columns, draw)
        if len(keys) and keys[0] == keys[len(keys) - 1]:
            continue
        for ordering in range(2 * draw, 2 * draw + 2):
            bound = _ceiling(node, packed, keys, options, search) if options.gradient else np.inf
            search.bounds[np.uint32(count)] = _entry(bound, ordering)
            count += 1
            # In the second ordering the missing rows stay on the right.
            missing = _count_missing(keys)
            if missing == 0:
                break
            packed, keys = packed[missing:], keys[missing:]
    return count


@step
def _take_most_promising(bounds: Counts, below: int) -> tuple[int, float]:
    """The highest entry that is `below` the last one taken, and its bound."""
    highest = 0
    for index in range(len(bounds)):
        highest = max(highest, bounds[index] if bounds[index] < below else 0)
    return highest, float(np.uint32(highest >> 32).view(np.float32))


@step
def _best_split(
    criterion: Criterion,
    score: Score,
    labels: Labels,
    node: Node,
    totals: Totals,
    options: Options,
    search: Search,
    candidates: int,
) -> tuple[int, int]:
    """Screen the candidates, then scan them from the highest ceiling down, while one can win."""
    screen.tabulate_factors(line(search.tables, NODE_FACTORS, 0, node.size), totals.smallest_child)
    orderings = _screen_candidates(labels, node, totals, options, search, candidates)
    bounds, entry = part(search.bounds, 0, orderings), as_int64(2**63 - 1)
    unit = totals.summary[packing.QUANTUM] * np.sqrt(screen.MARGIN / totals.weight)
    best, winner, left_size = TOLERANCE * totals.summary[packing.ENERGY] / totals.weight, -1, 0
    gains = line(search.gains, 0, 0, node.size - 1)
    while True:
        entry, bound = _take_most_promising(bounds, entry)
        if bound == 0 or (np.sqrt(bound) * unit + totals.summary[packing.SLACK]) ** 2 < best:
            return winner, left_size
        ordering = entry & 0xFFFFFFFF
        rows, keys = list_rows(node, search, ordering)
        least, most = scan.admissible_range(
            labels, rows, totals.smallest_child, search.balance, options
        )
        most = min(most, len(keys) - 1) if len(keys) else most
        if least > most:
            continue
        scan.open_cuts(least, most, keys, gains)
        if options.imbalance_penalty > 0:
            scan.charge_imbalance(labels, rows, options, gains)
        if options.gradient:
            weights = part(labels.weights, 0, len(labels.weights) * options.weighted)
            scan.sum_squares(labels.pseudo, rows, search.gains[1])
            scan.add_gradient_gains(weights, rows, totals.weight, search.gains[1], gains)
        else:
            criterion(labels, rows, gains, score)
        gain, size = scan.best_cut(gains)
        if gain > best * (1 - TOLERANCE if ordering < winner else 1 + TOLERANCE):
            best, winner, left_size = gain, ordering, size


@step
def _sort(growth: Growth, node: Node, drawn: int) -> None:
    """Sort a node's `drawn` candidates, or the columns that a root could not filter."""
    training, tree, search = growth.training, growth.space.tree, growth.space.search
    rows = part(tree.training_row, node.start, node.size)
    packed = line(search.packed, 0, node.start, node.size)
    columns = part(search.columns, 0, drawn) if node.on_demand else training.unordered
    for draw in range(len(columns)):
        column = as_int64(columns[draw])
        if training.bits[column] < 0:
            index, keys = draw if node.on_demand else column, node.size * training.tied[column]
            out = line(tree.lines, index, 0, node.size), line(tree.keys, index, 0, keys)
            ranks = find_column(training.ranks, growth.places, column, node.size)
            sort_column(ranks, rows, packed, tree.scratch, out)


@step
def find_split(
    criterion: Criterion, score: Score, growth: Growth, node: Node, usable: int, root: bool
) -> tuple[int, int]:
    """The best split among candidates drawn from the first `usable` columns.

    That is the winning ordering and its left child's size, which is 0 if no split gains.
    """
    options, (labels, _, search, _, summaries) = growth.options, growth.space
    count = _draw_candidates(growth.stream, options, part(search.columns, 0, usable))
    totals = _describe(labels, node, summaries[node.start], options, search)
    if 2 * totals.smallest_child > node.size:
        return 0, 0
    if node.on_demand or root:
        _sort(growth, node, count)
    return _best_split(criterion, score, labels, node, totals, options, search, count)
