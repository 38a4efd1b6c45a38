"""A packed row: a node's row in 32-bit integers, so that one look-up serves partition and screen.

    first integer:  field | field | field | position in the node | side of the parent
    later ones:     field | field | field

A field is one pseudo-outcome, rounded to an integer. Rounding errors e that sum to zero move the
root of any gain by at most √Σ(e²/s): the slack. It grows with the node, so fields do too.
"""

from typing import Any, NamedTuple

import numpy as np

from grf_kernels.arrays import WIDTH, Floats, Indices
from grf_kernels.compiler import lanes
from grf_kernels.compiler.jit import step
from grf_kernels.compiler.views import bit_length, line
from grf_kernels.records import Labels

ENERGY, QUANTUM, SLACK = range(3)  # a node's summary: see `pack`
MOST_ROWS = 1 << 28  # of a node, if its fields are to have any bits


class Layout(NamedTuple):
    mask: int  # of the position and the side
    width: int  # of a field, in bits
    first: int  # fields in the first integer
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
def positions(packed: Any, layout: Layout) -> Any:
    return (packed & layout.mask) >> 1


@step
def _largest(labels: Labels, start: int, size: int) -> float:
    largest = lanes.doubles(0)
    for output in range(len(labels.pseudo)):
        pseudo = line(labels.pseudo, output, start, size)
        for first in range(0, size, WIDTH):
            largest = lanes.larger(lanes.load(pseudo, first) * lanes.load(pseudo, first), largest)
    return float(np.sqrt(lanes.largest(largest)))


@step
def pack(
    labels: Labels, start: int, size: int, side: int, packed: Indices, summary: Floats
) -> None:
    """Write a node's span of `packed` (d, m), and complete its `summary`.

    Rounding the running sum, not each value, makes the errors sum to zero.
    """
    _, width, room, later = lay_out(len(labels.pseudo), size)
    scale = ((1 << width - 1) - 2) / _largest(labels, start, size)
    weights, errors, index, field = labels.weights[start : start + size], lanes.doubles(0), 0, 0
    for output in range(len(labels.pseudo)):
        pseudo, out = line(labels.pseudo, output, start, size), line(packed, index, start, size)
        total, written = lanes.doubles(0), lanes.integers(0)
        for first in range(0, size, WIDTH):
            scaled = lanes.load(pseudo, first) * scale
            total = lanes.running_sum(scaled) + lanes.last(total)
            reached = lanes.rounded(total)
            amount, written = reached - lanes.previous(reached, written), reached
            bits = amount << (32 - width) >> (width * field)
            if field:
                bits = bits | lanes.load(out, first)
            elif index == 0:
                bits = bits | lanes.counting(first) << 1 | side
            lanes.store(out, first, bits)
            error = lanes.doubles(amount) - scaled
            errors = errors + error * error / (lanes.load(weights, first) + 1e-300)
        field += 1
        if field == room:
            index, field, room = index + 1, 0, later
    summary[QUANTUM], summary[SLACK] = 1 / scale, np.sqrt(lanes.total(errors)) / scale
