"""One node's split search: draw candidates, screen them all, scan the promising ones.

An ordering is a candidate column with its missing rows first (number 2 × draw) or last
(2 × draw + 1). Among tied gains the lowest-numbered ordering wins.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from grf_kernels import balance, dummies, lanes, scan, screen, words
from grf_kernels.arrays import Counts, Flags, Floats, Indices, Words
from grf_kernels.emitter import WIDTH
from grf_kernels.jit import step, word_sized
from grf_kernels.records import MISSING, TOLERANCE, Labels, Options, Search
from grf_kernels.streams import shuffle_front, uniform
from grf_kernels.views import line, part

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
    layout: words.Layout


class Totals(NamedTuple):
    summary: Floats  # see words.pack
    weight: float
    smallest_child: int  # in rows


@step
def smallest_child(size: int, options: Options) -> int:
    if len(options.balanced):
        return 2 * options.min_node_size
    return max(1, int(np.ceil(options.min_child_fraction * size - TOLERANCE)))


@step
def describe(
    labels: Labels, node: Node, summary: Floats, options: Options, search: Search
) -> Totals:
    """Compute what every candidate of a relabelled node shares."""
    weights, weight = part(labels.weights, node.start, node.size), float(node.size)
    if options.weighted:
        weight = 0.0
        for own in weights:
            weight += own
        for position in range(node.size):
            search.shares[position] = weights[position] * (1 / weight)
    smallest = smallest_child(node.size, options)
    for index in range(len(options.balanced)):
        values = line(labels.values, options.balanced[index], node.start, node.size)
        balance.describe(values, weights, weight, search.balance[index])
        smallest = max(smallest, balance.fewest_rows(values, search.balance[index], options))
    return Totals(summary, weight, smallest)


@step
def draw_candidates(stream: Words, options: Options, columns: Indices) -> int:
    """Move a Poisson number of columns to the front, and return that number."""
    draw, count = lanes.doubles(uniform(stream)), 1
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
    """Its words in order, and their keys if it has ties."""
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
    own, keys = _candidate(node, search.columns, ordering >> 1)
    bit = node.bits[search.columns[np.uint32(ordering >> 1)]]
    if bit >= 0:
        flags = line(node.flags, bit // dummies.PER_WORD, node.start, node.size)
        dummies.put_in_order(flags, bit % dummies.PER_WORD, own, keys)
    last = _count_missing(keys) if ordering & 1 else 0
    for start, size, to in ((last, node.size - last, 0), (0, last, node.size - last)):
        for first in range(0, size, WIDTH):
            found = words.positions(lanes.read(own, start + first), node.layout)
            lanes.write(search.rows, to + first, found + lanes.integers(node.start))
    return part(search.rows, 0, node.size), part(keys, last, len(keys) - last)


@step
def _ceiling(node: Node, own: Indices, keys: Indices, options: Options, search: Search) -> float:
    size, layout, outputs = len(own), node.layout, len(search.words)
    factors = line(search.tables, NODE_FACTORS, 0, size)
    if options.weighted:
        weighed = line(search.tables, COLUMN_FACTORS, 0, size)
        screen.weigh_factors(own, layout, search.shares, factors, weighed)
        factors = weighed
    squares = line(search.tables, SQUARES, 0, size if outputs > layout.first else 0)
    for first in range(0, len(squares), WIDTH):
        lanes.write(squares, first, lanes.singles(0))
    word, left = 1, outputs - layout.first
    while left > 0:
        later = line(search.words, word, node.start, node.size)
        screen.add_squares(own, layout, later, min(left, layout.later), squares)
        word, left = word + 1, left - layout.later
    return screen.ceiling(own, layout, keys, factors, squares)


@step
def _entry(bound: float, ordering: int) -> int:
    """For `search.bounds`. Positive floats order as their bit patterns do."""
    return int(np.int64(np.float32(bound).view(np.uint32))) << 32 | ordering


@step
def _screen_candidates(
    node: Node, candidates: int, options: Options, search: Search, dummy_unit: float
) -> int:
    """Fill `search.bounds`, and count them."""
    count = 0
    for draw in range(candidates):
        bit = node.bits[search.columns[draw]]
        if bit >= 0:
            gain = search.dummy_sums[dummies.GAIN, np.uint32(bit)]
            bound = gain * dummy_unit if options.gradient else np.inf
            search.bounds[np.uint32(count)] = _entry(bound, 2 * draw)
            count += bound > 0
            continue
        own, keys = _candidate(node, search.columns, draw)
        if len(keys) and keys[0] == keys[len(keys) - 1]:
            continue
        for ordering in range(2 * draw, 2 * draw + 2):
            bound = _ceiling(node, own, keys, options, search) if options.gradient else np.inf
            search.bounds[np.uint32(count)] = _entry(bound, ordering)
            count += 1
            # In the second ordering the missing rows stay on the right.
            missing = _count_missing(keys)
            if missing == 0:
                break
            own, keys = own[missing:], keys[missing:]
    return count


@step
def _take_most_promising(bounds: Counts, below: int) -> tuple[int, float]:
    """The highest entry that is `below` the last one taken, and its bound."""
    highest = 0
    for index in range(len(bounds)):
        highest = max(highest, bounds[index] if bounds[index] < below else 0)
    return highest, float(np.uint32(highest >> 32).view(np.float32))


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
    screen.tabulate_factors(line(search.tables, NODE_FACTORS, 0, node.size), totals.smallest_child)
    limits = totals.weight, (totals.smallest_child - 0.5) * (not options.weighted)
    dummies.find_gains(node.flags, labels, (node.start, node.size), limits, search.dummy_sums)
    dummy_unit = totals.weight / totals.summary[words.QUANTUM] ** 2
    bounds = part(
        search.bounds, 0, _screen_candidates(node, candidates, options, search, dummy_unit)
    )
    entry = word_sized(2**63 - 1)
    unit = totals.summary[words.QUANTUM] * np.sqrt(screen.MARGIN / totals.weight)
    best, winner, left_size = TOLERANCE * totals.summary[words.ENERGY] / totals.weight, -1, 0
    gains = line(search.gains, 0, 0, node.size - 1)
    while True:
        entry, bound = _take_most_promising(bounds, entry)
        if bound == 0 or (np.sqrt(bound) * unit + totals.summary[words.SLACK]) ** 2 < best:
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
