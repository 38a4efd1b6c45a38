"""A fast ceiling on the gain that one ordering of a node's rows can offer.

The gain of cutting after position i is ‖Σ_{j≤i} sⱼρⱼ‖² (1/W_left + 1/W_right). This file
evaluates it sixteen positions at a time in single precision, ignoring the costlier constraints.
Only orderings whose ceiling reaches the best gain so far go on to the exact scan.

A row's pseudo-outcomes are rounded to integers and packed, up to three to a word, whose lowest
bit says which child the row belongs to. One look-up then serves the partition and the screen.
Rounding errors e that sum to zero move the root of any gain by at most √Σ(e²/s): the slack.
"""

from typing import Any

import numpy as np

from grf_kernels import lanes
from grf_kernels.arrays import Floats, Indices, Singles
from grf_kernels.jit import step, word_sized
from grf_kernels.lanes import WIDTH
from grf_kernels.records import Labels, Search

MARGIN = 1.001  # covers single-precision rounding
ENERGY, QUANTUM, SLACK = range(3)  # a node's summary: see `pack`
MOST_ROWS_FOR_THREE = 8192  # the slack grows with the node, so larger ones need wider fields


@step
def fields_per_word(outputs: int, rows: int) -> int:
    return min(outputs, 3 if rows <= MOST_ROWS_FOR_THREE else 2)


@step
def _field_width(fields: int) -> int:
    return 31 if fields == 1 else 15 if fields == 2 else 10


@step
def _largest(labels: Labels, rows: Indices) -> float:
    """Magnitudes order as their bit patterns do, and an integer maximum is the quicker."""
    largest = 0
    for output in range(len(labels.pseudo)):
        for row in rows:
            largest = max(
                largest, np.float64(abs(labels.pseudo[output, row])).view(np.int64).item()
            )
    return np.int64(largest).view(np.float64).item()


@step
def pack(labels: Labels, rows: Indices, side: int, search: Search, summary: Floats) -> None:
    """Fill `search.words`, and complete a `summary` whose ENERGY is set.

    Rounding the running sum, not each value, makes the errors sum to zero.
    """
    outputs, words, lightness, errors = len(labels.pseudo), search.words, search.lightness, 0.0
    fields = fields_per_word(outputs, len(rows))
    bits = _field_width(fields)
    largest = _largest(labels, rows) if fields > 1 else np.sqrt(summary[ENERGY])
    scale = ((1 << bits - 1) - 2) / largest
    for output in range(outputs):
        pseudo, line, field = labels.pseudo[output], words[output // fields], output % fields
        shift, mask, total, written = 32 - bits * (field + 1), (1 << bits) - 1, 0.0, 0
        for row in rows:
            total += pseudo[row] * scale
            amount = int(np.rint(total)) - written
            written += amount
            line[row] = (line[row] if field else side) | (amount & mask) << shift
            if fields > 1:
                errors += (amount - pseudo[row] * scale) ** 2 * lightness[row]
    summary[QUANTUM], summary[SLACK] = 1 / scale, np.sqrt(errors) / scale


@step
def tabulate_factors(factors: Singles, smallest_child: int) -> None:
    """factors[i] = 1/share_left + 1/share_right by count, or 0 where a child is too small."""
    size = np.float32(len(factors))
    least, left = lanes.floats(smallest_child - 0.5), lanes.running_sum(lanes.floats(1))
    for start in range(0, len(factors), WIDTH):
        right = lanes.floats(size) - left
        factor = lanes.floats(size * size) / (left * right)
        allowed = (left > least) & (right > least)
        lanes.store(factors, start, lanes.where(allowed, factor, lanes.floats(0)))
        left = left + lanes.floats(WIDTH)


@step
def weigh_factors(rows: Indices, shares: Singles, factors: Singles, out: Singles) -> None:
    """Replace count shares by weight shares, erring high where rounding hides the right one."""
    carry, zero, floor = lanes.floats(0), lanes.floats(0), lanes.floats(1e-20)
    for start in range(0, len(rows), WIDTH):
        share = lanes.gather(shares, lanes.load(rows, start))
        left = lanes.running_sum(share) + carry
        carry = lanes.last(left)
        product = left * (lanes.floats(1 - 1e-4) - left)
        factor = lanes.floats(1) / lanes.where(product > floor, product, floor)
        lanes.store(out, start, lanes.where(lanes.load(factors, start) > zero, factor, zero))


@step
def _advance(word: Any, position: int, bits: int, carry: Any) -> tuple[Any, Any]:
    """Continue one field's running sum; return its squares and the new carry."""
    partial = lanes.running_sum(lanes.field(word, position * bits, bits))
    left = partial + carry
    return left * left, carry + lanes.last(partial)


@step
def _advance_all(word: Any, fields: int, carries: Any) -> tuple[Any, Any]:
    (first, second, third), bits = carries, _field_width(fields)
    total, first = _advance(word, word_sized(0), bits, first)
    if fields > 1:
        square, second = _advance(word, word_sized(1), bits, second)
        total = total + square
    if fields > 2:
        square, third = _advance(word, word_sized(2), bits, third)
        total = total + square
    return total, (first, second, third)


@step
def sum_squares(rows: Indices, words: Indices, fields: int, squares: Singles) -> None:
    """squares[i] = ‖Σ_{j≤i} of all that words[:, rows[j]] hold‖²."""
    for line in range(len(words)):
        carries = lanes.floats(0), lanes.floats(0), lanes.floats(0)
        for start in range(0, len(rows), WIDTH):
            word = lanes.gather(words[line], lanes.load(rows, start))
            square, carries = _advance_all(word, fields, carries)
            lanes.store(squares, start, square + lanes.load(squares, start) if line else square)


@step
def ceiling(words: Indices, fields: int, keys: Indices, factors: Singles, more: Singles) -> float:
    """max over i of factors[i] × (‖Σ_{j≤i} of what words[j] holds‖² + more[i]).

    Cuts between equal `keys` do not count. `keys` and `more` may be empty.
    """
    best, factors = lanes.floats(0), factors[: len(words)]
    carries = best, best, best
    for start in range(0, len(words), WIDTH):
        square, carries = _advance_all(lanes.load(words, start), fields, carries)
        if len(more):
            square = square + lanes.load(more, start)
        gain = square * lanes.load(factors, start)
        better = gain > best
        if len(keys):
            better = better & (lanes.load(keys, start) != lanes.load(keys, start + 1))
        best = lanes.where(better, gain, best)
    return float(lanes.largest(best))
