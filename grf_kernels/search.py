"""One node's split search: draw candidates, screen them all, scan the promising ones.

An ordering is a candidate column with its missing rows first (number 2 × draw) or last
(2 × draw + 1). Among tied gains the lowest-numbered ordering wins.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from grf_kernels import balance, scan, screen
from grf_kernels.arrays import Flags, Floats, Indices, Words
from grf_kernels.jit import step
from grf_kernels.presort import copy
from grf_kernels.records import MISSING, TOLERANCE, Labels, Options, Search
from grf_kernels.streams import shuffle_front, uniform

NODE_FACTORS, COLUMN_FACTORS, SQUARES = range(3)  # the lines of Search.tables


class Node(NamedTuple):
    """One side of `Sorted`, and the span of it that a node owns."""

    order: Indices
    keys: Indices
    carried: Indices
    tied: Flags
    start: int
    end: int


class Totals(NamedTuple):
    summary: Floats  # see screen.pack
    weight: float
    smallest_child: int  # in rows


@step
def smallest_child(size: int, options: Options) -> int:
    if len(options.balanced):
        return 2 * options.min_node_size
    return max(1, int(np.ceil(options.min_child_fraction * size - TOLERANCE)))


@step
def describe(
    labels: Labels, rows: Indices, summary: Floats, options: Options, search: Search
) -> Totals:
    """Compute what every candidate of a relabelled node shares."""
    weight = float(len(rows))
    if options.weighted:
        weight = 0.0
        for row in rows:
            weight += labels.weights[row]
        for row in rows:
            search.shares[row] = labels.weights[row] * (1 / weight)
    smallest = smallest_child(len(rows), options)
    for index in range(len(options.balanced)):
        balance.describe(labels, rows, options.balanced[index], search.balance[index])
        smallest = max(smallest, balance.fewest_rows(search.balance[index], options))
    screen.tabulate_factors(search.tables[NODE_FACTORS, : len(rows)], smallest)
    return Totals(summary, weight, smallest)


@step
def draw_candidates(stream: Words, options: Options, columns: Indices) -> int:
    """Move a Poisson number of columns to the front, and return that number."""
    draw, count = uniform(stream), 1
    for probability in options.candidate_cdf:
        count += probability <= draw
    count = min(count, len(columns))
    shuffle_front(stream, columns, count)
    return count


@step
def _count_missing(keys: Indices) -> int:
    missing = 0
    while missing < len(keys) and keys[missing] == MISSING:
        missing += 1
    return missing


@step
def ordering(node: Node, column: int, missing_last: int) -> int:
    """The line of the node that holds this ordering. The spare, last line is filled on demand."""
    if not missing_last:
        return column
    missing = _count_missing(node.keys[column, node.start : node.end])
    for lines in (node.order, node.keys):
        copy(lines[column, node.start + missing : node.end], lines[-1, node.start :])
        copy(lines[column, node.start : node.start + missing], lines[-1, node.end - missing :])
    return len(node.order) - 1


@step
def _ceiling(node: Node, column: int, skipped: int, options: Options, search: Search) -> float:
    """Screen a column, with its first `skipped` rows held on the right."""
    start, size = node.start + skipped, node.end - node.start - skipped
    rows, outputs = node.order[column, start : node.end], len(search.words)
    fields = screen.fields_per_word(outputs, node.end - node.start)
    factors, own = search.tables[NODE_FACTORS, :size], search.tables[COLUMN_FACTORS, :size]
    squares = search.tables[SQUARES, : size if outputs > fields else 0]
    if options.weighted:
        screen.weigh_factors(rows, search.shares, factors, own)
        factors = own
    keys = node.keys[column, start : node.end if node.tied[column] else start]
    if outputs > fields:
        screen.sum_squares(rows, search.words[1 : (outputs - 1) // fields + 1], fields, squares)
    return screen.ceiling(node.carried[column, start : node.end], fields, keys, factors, squares)


@step
def _screen_candidates(node: Node, candidates: int, options: Options, search: Search) -> None:
    for draw in range(candidates):
        column, orderings, missing = search.columns[draw], 1, 0
        if node.tied[column]:
            keys = node.keys[column, node.start : node.end]
            missing = _count_missing(keys)
            orderings = 0 if keys[0] == keys[-1] else 2 if missing else 1
        search.bounds[2 * draw] = search.bounds[2 * draw + 1] = 0
        for last in range(orderings):
            search.bounds[2 * draw + last] = (
                _ceiling(node, column, last * missing, options, search)
                if options.gradient
                else np.inf
            )


@step
def _take_most_promising(search: Search, orderings: int) -> tuple[float, int]:
    highest, chosen = np.float32(0), 0
    for index in range(orderings):
        higher = search.bounds[index] > highest
        highest = search.bounds[index] if higher else highest
        chosen = index if higher else chosen
    search.bounds[chosen] = 0
    return float(highest), chosen


@step
def find_split(
    criterion: Callable[..., None],
    score: Callable[..., None],
    labels: Labels,
    node: Node,
    totals: Totals,
    options: Options,
    search: Search,
    candidates: int,
) -> tuple[int, int]:
    """The winning ordering and its left child's size, which is 0 if no split gains."""
    _screen_candidates(node, candidates, options, search)
    unit = totals.summary[screen.QUANTUM] * np.sqrt(screen.MARGIN / totals.weight)
    best, winner, left_size = TOLERANCE * totals.summary[screen.ENERGY] / totals.weight, -1, 0
    while True:
        bound, index = _take_most_promising(search, 2 * candidates)
        if bound == 0 or (np.sqrt(bound) * unit + totals.summary[screen.SLACK]) ** 2 < best:
            return winner, left_size
        column = search.columns[index >> 1]
        line = ordering(node, column, index & 1)
        rows = node.order[line, node.start : node.end]
        least, most = scan.admissible_range(
            labels, rows, totals.smallest_child, search.balance, options
        )
        if least > most:
            continue
        gains = search.gains[0, : len(rows) - 1]
        for position in range(len(gains)):
            gains[position] = 0.0 if least <= position + 1 <= most else -np.inf
        if node.tied[column]:
            scan.forbid_ties(node.keys[line, node.start : node.end], gains)
        if options.imbalance_penalty > 0:
            scan.charge_imbalance(labels, rows, options, gains)
        if options.gradient:
            scan.add_gradient_gains(labels, rows, totals.weight, search.gains[1], gains)
        else:
            criterion(labels, rows, gains, score)
        gain, size = scan.best_cut(gains)
        if gain > best * (1 - TOLERANCE if index < winner else 1 + TOLERANCE):
            best, winner, left_size = gain, index, size
