"""A fast ceiling on the gain that one ordering of a node's rows can offer.

The gain of cutting after position i is ‖Σ_{j≤i} sⱼρⱼ‖² (1/W_left + 1/W_right). This file
evaluates it sixteen positions at a time from the rows' words, ignoring the costlier constraints.
Only orderings whose ceiling reaches the best gain so far go on to the exact scan.
"""

from typing import Any

from grf_kernels import lanes
from grf_kernels.arrays import Indices, Singles
from grf_kernels.emitter import WIDTH
from grf_kernels.jit import step, word_sized
from grf_kernels.words import Layout, positions

MARGIN = 1.001  # covers single-precision rounding


@step
def tabulate_factors(factors: Singles, smallest_child: int) -> None:
    """factors[i] = 1/share_left + 1/share_right by count, or 0 where a child is too small."""
    size, least = len(factors), lanes.singles(smallest_child - 0.5)
    for start in range(0, size, WIDTH):
        count = lanes.counting(start + 1)
        left, right = lanes.singles(count), lanes.singles(lanes.integers(size) - count)
        factor = lanes.singles(size * size) / (left * right)
        lanes.write(
            factors, start, lanes.where((left > least) & (right > least), factor, lanes.singles(0))
        )


@step
def weigh_factors(
    words: Indices, layout: Layout, shares: Singles, factors: Singles, out: Singles
) -> None:
    """Replace count shares by weight shares, erring high where rounding hides the right one."""
    carry, zero, floor = lanes.singles(0), lanes.singles(0), lanes.singles(1e-20)
    for start in range(0, len(words), WIDTH):
        share = lanes.gather(shares, positions(lanes.load(words, start), layout))
        left = lanes.running_sum(share) + carry
        carry = lanes.last(left)
        factor = lanes.singles(1) / lanes.larger(left * (lanes.singles(1 - 1e-4) - left), floor)
        lanes.write(out, start, lanes.where(lanes.read(factors, start) > zero, factor, zero))


@step
def _advance(word: Any, position: int, bits: int, carry: Any) -> tuple[Any, Any]:
    """Continue one field's running sum; return its squares and the new carry."""
    partial = lanes.running_sum(lanes.field(word, position * bits, bits))
    left = lanes.singles(partial + carry)
    return left * left, carry + lanes.last(partial)


@step
def _advance_all(word: Any, fields: int, bits: int, carries: Any) -> tuple[Any, Any]:
    first, second, third = carries
    total, first = _advance(word, word_sized(0), bits, first)
    if fields > 1:
        square, second = _advance(word, word_sized(1), bits, second)
        total = total + square
    if fields > 2:
        square, third = _advance(word, word_sized(2), bits, third)
        total = total + square
    return total, (first, second, third)


@step
def add_squares(words: Indices, layout: Layout, later: Indices, fields: int, out: Singles) -> None:
    """out[i] += ‖Σ_{j≤i} of the fields in the `later` word of the row at words[j]‖²."""
    carries = lanes.integers(0), lanes.integers(0), lanes.integers(0)
    for start in range(0, len(words), WIDTH):
        word = lanes.look_up(later, positions(lanes.load(words, start), layout))
        square, carries = _advance_all(word, fields, layout.width, carries)
        lanes.write(out, start, square + lanes.read(out, start))


@step
def ceiling(words: Indices, layout: Layout, keys: Indices, factors: Singles, more: Singles) -> Any:
    """max over i of factors[i] × (‖Σ_{j≤i} of the fields in words[j]‖² + more[i]).

    Cuts between equal `keys` do not count. `keys` and `more` may be empty.
    """
    best, carries = lanes.singles(0), (lanes.integers(0), lanes.integers(0), lanes.integers(0))
    for start in range(0, len(words), WIDTH):
        word = lanes.read(words, start)
        square, carries = _advance_all(word, layout.first, layout.width, carries)
        if len(more):
            square = square + lanes.read(more, start)
        gain = square * lanes.read(factors, start)
        if len(keys):
            cuts = lanes.read(keys, start) != lanes.read(keys, start + 1)
            gain = lanes.where(cuts & lanes.inside(keys, start + 1), gain, lanes.singles(0))
        best = lanes.larger(gain, best)
    return lanes.largest(best)
