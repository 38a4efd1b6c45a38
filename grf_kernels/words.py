"""A row of a node as 32-bit words, so that one look-up serves both partition and screen.

    first word:   field | field | field | position in the node | side of the parent
    later words:  field | field | field

A field is one pseudo-outcome, rounded to an integer. Rounding errors e that sum to zero move the
root of any gain by at most √Σ(e²/s): the slack. It grows with the node, so fields do too.
"""

from typing import Any, NamedTuple

import numpy as np

from grf_kernels import lanes
from grf_kernels.arrays import Floats, Indices
from grf_kernels.emitter import WIDTH
from grf_kernels.jit import step
from grf_kernels.records import Labels
from grf_kernels.views import bit_length, line

ENERGY, QUANTUM, SLACK = range(3)  # a node's summary: see `pack`
MOST_ROWS = 1 << 28  # of a node, if its fields are to have any bits


class Layout(NamedTuple):
    mask: int  # of the position and the side
    width: int  # of a field, in bits
    first: int  # fields in the first word
    later: int  # fields in each later one


@step
def lay_out(outputs: int, size: int) -> Layout:
    low = bit_length(size - 1) + 1
    if outputs == 1:
        return Layout((1 << low) - 1, 32 - low, outputs, outputs)
    width = min(max(8, low // 2 + 4), 32 - low)
    first = 1 + (2 * width + low <= 32) + (3 * width + low <= 32)
    return Layout((1 << low) - 1, width, min(first, outputs), 2 + (3 * width <= 32))


@step
def positions(words: Any, layout: Layout) -> Any:
    return (words & lanes.integers(layout.mask)) >> lanes.integers(1)


@step
def _largest(labels: Labels, start: int, size: int) -> float:
    largest = lanes.doubles(0)
    for output in range(len(labels.pseudo)):
        pseudo = line(labels.pseudo, output, start, size)
        for first in range(0, size, WIDTH):
            largest = lanes.larger(lanes.load(pseudo, first) * lanes.load(pseudo, first), largest)
    return float(np.sqrt(lanes.largest(largest)))


@step
def pack(labels: Labels, start: int, size: int, side: int, words: Indices, summary: Floats) -> None:
    """Write a node's span of `words` (d, m), and complete its `summary`.

    Rounding the running sum, not each value, makes the errors sum to zero.
    """
    _, width, room, later = lay_out(len(labels.pseudo), size)
    scale = ((1 << width - 1) - 2) / _largest(labels, start, size)
    weights, errors, word, field = labels.weights[start : start + size], lanes.doubles(0), 0, 0
    for output in range(len(labels.pseudo)):
        pseudo, out = line(labels.pseudo, output, start, size), line(words, word, start, size)
        total, written = lanes.doubles(0), lanes.integers(0)
        for first in range(0, size, WIDTH):
            scaled = lanes.load(pseudo, first) * lanes.doubles(scale)
            total = lanes.running_sum(scaled) + lanes.last(total)
            reached = lanes.rounded(total)
            amount, written = reached - lanes.previous(reached, written), reached
            bits = amount << lanes.integers(32 - width) >> lanes.integers(width * field)
            if field:
                bits = bits | lanes.load(out, first)
            elif word == 0:
                bits = bits | lanes.counting(first) << lanes.integers(1) | lanes.integers(side)
            lanes.store(out, first, bits)
            error = lanes.doubles(amount) - scaled
            errors = errors + error * error / (lanes.load(weights, first) + lanes.doubles(1e-300))
        field += 1
        if field == room:
            word, field, room = word + 1, 0, later
    summary[QUANTUM], summary[SLACK] = 1 / scale, np.sqrt(lanes.total(errors)) / scale
