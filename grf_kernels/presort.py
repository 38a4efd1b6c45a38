"""Keep a tree's rows sorted by every covariate, so that no node sorts."""

from typing import NamedTuple

import numpy as np

from grf_kernels import lanes
from grf_kernels.arrays import Bytes, Flags, Indices
from grf_kernels.jit import kernel, step
from grf_kernels.lanes import WIDTH
from grf_kernels.records import COLUMN, THRESHOLD, Labels, Sorted, Training
from grf_kernels.sampling import COPY, FILLS, GROWS


class Span(NamedTuple):
    """A parent about to be split into the other buffer."""

    parity: int
    start: int
    middle: int  # where its right child starts
    end: int
    carry: bool


@step
def copy(source: Indices, out: Indices) -> None:
    for start in range(0, len(source), WIDTH):
        lanes.store(out[: len(source)], start, lanes.load(source, start))


@step
def take(source: Indices, positions: Indices, out: Indices) -> None:
    """out = source[positions]. Plain loads beat the gather instruction on patched processors."""
    for index in range(len(positions)):
        out[index] = source[positions[index]]


@step
def enrol_growing_rows(training: Training, roles: Bytes, tree: Sorted, labels: Labels) -> int:
    """Renumber the rows that choose the splits, copy their data and return their count."""
    count = 0
    for row in training.visit:
        grows = (roles[row] & GROWS) // GROWS
        tree.training_row[np.uint32(count)] = row
        tree.local_row[row] = count
        count += grows
    for local in range(count):
        row = tree.training_row[local]
        labels.weights[local] = training.weights[row] * (1 + roles[row] // COPY)
        for column in range(training.values.shape[1]):
            labels.values[local, column] = training.values[row, column]
    return count


@step
def enrol_honest_rows(training: Training, roles: Bytes, honest: Indices) -> int:
    """List the rows that fill the leaves. Rows of weight 0 would only pose as evidence."""
    count = 0
    for row in range(len(roles)):
        fills = ((roles[row] & FILLS) > 0) & (training.weights[row] > 0)
        honest[np.uint32(count)] = row
        count += fills
        if roles[row] >= COPY and fills:
            for _ in range(roles[row] // COPY):
                honest[count] = row
                count += 1
    return count


@step
def row_bits(rows: int) -> int:
    bits = 1
    while rows >> bits:
        bits += 1
    return bits


@step
def mark_growing_rows(training: Training, roles: Bytes, tree: Sorted) -> None:
    """Copy the sorted rows, setting spare bit t of those that grow tree t."""
    marked = tree.local_row  # free until the next tree is enrolled
    lowest = row_bits(len(marked))
    for row in range(len(marked)):
        marked[row] = row
    for number in range(len(roles)):
        for row in range(len(marked)):
            marked[row] |= (roles[number, row] & GROWS) // GROWS << lowest + number
    for column in range(len(training.order)):
        take(marked, training.order[column], tree.marks[column])


@step
def sort_columns(training: Training, tree: Sorted, number: int, size: int) -> None:
    """Filter the forest-wide orders down to the rows of one marked tree, into buffer 1."""
    lowest = row_bits(len(training.weights))
    bit, row_mask = lanes.integers(1 << lowest + number), lanes.integers((1 << lowest) - 1)
    for column in range(len(training.order)):
        everyone, rows, count = tree.marks[column], tree.order[1, column, :size], 0
        for start in range(0, len(everyone), WIDTH):
            marked = lanes.load(everyone, start)
            count = lanes.append(rows, count, marked & row_mask, marked & bit != lanes.integers(0))
        if training.tied[column]:
            take(training.ranks[column], rows, tree.keys[1, column, :size])
        take(tree.local_row, rows, rows)
    for local in range(size):
        tree.order[0, len(training.order), local] = local


@step
def apply_split(split: Indices, ranks: Indices, rows: Indices, spill: Indices) -> int:
    """Stably move the `rows` that `split` sends left to the front; return their number."""
    keys = ranks[split[COLUMN] >> 1]
    shift, threshold = lanes.integers(split[COLUMN] & 1), lanes.integers(split[THRESHOLD])
    lefts = rights = 0
    for start in range(0, len(rows), WIDTH):
        chunk, inside = lanes.load(rows, start), lanes.inside(rows, start)
        left = (lanes.gather(keys, chunk) - shift <= threshold) & inside
        lefts = lanes.append(rows, lefts, chunk, left)
        rights = lanes.append(spill, rights, chunk, left ^ inside)
    copy(spill[:rights], rows[lefts:])
    return lefts


@step
def partition_lines(tree: Sorted, first: int, tied: Flags, words: Indices, span: Span) -> None:
    """Split len(tied) lines from `first` on by the lowest bit of their rows' `words`."""
    parity, start, _, end, _ = span
    # Look up one line ahead: a vector load stalls on scalar stores that are still in flight.
    for index in range(len(tied) + 1):
        line = first + index
        if index < len(tied):
            take(words, tree.order[parity, line, start:end], tree.looked_up[line & 1])
        if index > 0:
            _partition_line(tree, line - 1, tied[index - 1], span)


@step
def _partition_line(tree: Sorted, line: int, tied: bool, span: Span) -> None:
    """Stably move a line's rows to the other buffer."""
    parity, lefts, rights, end, carry = span
    rows, keys = tree.order[parity, line, lefts:end], tree.keys[parity, line, lefts:end]
    new_rows, new_keys = tree.order[1 - parity, line], tree.keys[1 - parity, line]
    carried, words = tree.carried[line], tree.looked_up[line & 1, : len(rows)]
    for start in range(0, len(rows), WIDTH):
        chunk, inside = lanes.load(rows, start), lanes.inside(rows, start)
        word = lanes.load(words, start)
        right = ((word & lanes.integers(1)) != lanes.integers(0)) & inside
        left = right ^ inside
        if tied:
            lanes.append(new_keys, lefts, lanes.load(keys, start), left)
            lanes.append(new_keys, rights, lanes.load(keys, start), right)
        if carry:
            lanes.append(carried, lefts, word, left)
            lanes.append(carried, rights, word, right)
        lefts = lanes.append(new_rows, lefts, chunk, left)
        rights = lanes.append(new_rows, rights, chunk, right)


@kernel
def sort_by_rank(ranks: Indices, starts: Indices, order: Indices) -> None:
    """A stable counting sort of one column. `starts` (highest rank + 2) is zeroed scratch."""
    for rank in ranks:
        starts[rank + 1] += 1
    for level in range(1, len(starts)):
        starts[level] += starts[level - 1]
    for row in range(len(ranks)):
        order[starts[ranks[row]]] = row
        starts[ranks[row]] += 1
