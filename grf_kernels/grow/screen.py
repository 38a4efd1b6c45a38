"""A fast ceiling on the gain that one ordering of a node's rows can offer.

The gain of cutting after position i is ‖Σ_{j≤i} sⱼρⱼ‖² (1/W_left + 1/W_right). This file
evaluates it sixteen positions at a time from the packed rows, ignoring the costlier constraints.
Only orderings whose ceiling reaches the best gain so far go on to the exact scan.
"""

from typing import Any

from grf_kernels.arrays import WIDTH, Indices, Singles
from grf_kernels.compiler import lanes
from grf_kernels.compiler.jit import as_int64, step
from grf_kernels.grow.packing import Layout, positions

MARGIN = 1.001  # covers single-precision rounding


@step
def tabulate_factors(factors: Singles, smallest_child: int) -> None:
    """factors[i] = 1/share_left + 1/share_right by count, or 0 where a child is too small."""
    size, least = len(factors), smallest_child - 0.5
    for start in range(0, size, WIDTH):
        count = lanes.counting(start + 1)
        left, right = lanes.singles(count), lanes.singles(size - count)
        factor = (size * size) / (left * right)
        lanes.write(factors, start, lanes.where((left > least) & (right > least), factor, 0))


@step
def weigh_factors(
    packed: Indices, layout: Layout, shares: Singles, factors: Singles, out: Singles
) -> None:
    """Replace count shares by weight shares, erring high where rounding hides the right one."""
    carry, floor = lanes.singles(0), lanes.singles(1e-20)
    for start in range(0, len(packed), WIDTH):
        share = lanes.gather(shares, positions(lanes.load(packed, start), layout))
        left = lanes.running_sum(share) + carry
        carry = lanes.last(left)
        factor = 1 / lanes.larger(left * (1 - 1e-4 - left), floor)
        lanes.write(out, start, lanes.where(lanes.read(factors, start) > 0, factor, 0))


@step
def _advance(chunk: Any, position: int, bits: int, carry: Any) -> tuple[Any, Any]:
    """Continue one field's running sum; return its squares and the new carry."""
    partial = lanes.running_sum(lanes.field(chunk, position * bits, bits))
    left = lanes.singles(partial + carry)
    return left * left, carry + lanes.last(partial)


@step
def _advance_all(chunk: Any, fields: int, bits: int, carries: Any) -> tuple[Any, Any]:
    first, second, third = carries
    total, first = _advance(chunk, as_int64(0), bits, first)
    if fields > 1:
        square, second = _advance(chunk, as_int64(1), bits, second)
        total = total + square
    if fields > 2:
        square, third = _advance(chunk, as_int64(2), bits, third)
        total = total + square
    return total, (first, second, third)


@step
def add_squares(packed: Indices, layout: Layout, later: Indices, fields: int, out: Singles) -> None:
    """out[i] += ‖Σ_{j≤i} of the fields in `later` of the row at packed[j]‖²."""
    carries = lanes.integers(0), lanes.integers(0), lanes.integers(0)
    for start in range(0, len(packed), WIDTH):
        chunk = lanes.look_up(later, positions(lanes.load(packed, start), layout))
        square, carries = _advance_all(chunk, fields, layout.width, carries)
        lanes.write(out, start, square + lanes.read(out, start))


@step
def ceiling(packed: Indices, layout: Layout, keys: Indices, factors: Singles, more: Singles) -> Any:
    """max over i of factors[i] × (‖Σ_{j≤i} of the fields in packed[j]‖² + more[i]).

    Cuts between equal `keys` do not count. `keys` and `more` may be empty.
    """
    best, carries = lanes.singles(0), (lanes.integers(0), lanes.integers(0), lanes.integers(0))
    for start in range(0, len(packed), WIDTH):
        chunk = lanes.read(packed, start)
        square, carries = _advance_all(chunk, layout.first, layout.width, carries)
        if len(more):
            square = square + lanes.read(more, start)
        gain = square * lanes.read(factors, start)
        if len(keys):
            cuts = lanes.read(keys, start) != lanes.read(keys, start + 1)
            gain = lanes.where(cuts & lanes.inside(keys, start + 1), gain, 0)
        best = lanes.larger(gain, best)
    return lanes.largest(best)
