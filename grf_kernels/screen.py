"""A fast ceiling on the gain that one ordering of a node's rows can offer.

The gain of cutting after position i is ‖Σ_{j≤i} sⱼρⱼ‖² (1/W_left + 1/W_right). This file
evaluates it sixteen positions at a time in single precision, ignoring the costlier constraints.
Only orderings whose ceiling reaches the best gain so far go on to the exact scan.

Single-precision values are kept as words (their bit patterns), so that the lowest bit can say
which child a row belongs to. One look-up then serves both the partition and the screen.
"""

import numpy as np

from grf_kernels import lanes
from grf_kernels.arrays import Floats, Indices, Singles
from grf_kernels.jit import step
from grf_kernels.lanes import WIDTH

MARGIN = 1.001  # covers single-precision rounding


@step
def coarsen(values: Floats, rows: Indices, scale: float, side: int, words: Indices) -> None:
    for row in rows:
        word = np.float32(values[row] * scale).view(np.uint32)
        words[row] = (word & 0xFFFFFFFE) | side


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
def weigh_factors(rows: Indices, shares: Indices, factors: Singles, out: Singles) -> None:
    """Replace count shares by weight shares, erring high where rounding hides the right one."""
    carry, zero, floor = lanes.floats(0), lanes.floats(0), lanes.floats(1e-20)
    for start in range(0, len(rows), WIDTH):
        share = lanes.as_floats(lanes.gather(shares, lanes.load(rows, start)))
        left = lanes.running_sum(share) + carry
        carry = lanes.last(left)
        product = left * (lanes.floats(1 - 1e-4) - left)
        factor = lanes.floats(1) / lanes.where(product > floor, product, floor)
        lanes.store(out, start, lanes.where(lanes.load(factors, start) > zero, factor, zero))


@step
def mask_ties(keys: Indices, factors: Singles, out: Singles) -> None:
    """Zero the factors of cuts that would part equal values."""
    for start in range(0, len(keys), WIDTH):
        differs = lanes.load(keys, start) != lanes.load(keys, start + 1)
        lanes.store(out, start, lanes.where(differs, lanes.load(factors, start), lanes.floats(0)))


@step
def sum_squares(rows: Indices, words: Indices, squares: Singles) -> None:
    """squares[i] = ‖Σ_{j≤i} words[:, rows[j]]‖²."""
    for output in range(len(words)):
        carry = lanes.floats(0)
        for start in range(0, len(rows), WIDTH):
            values = lanes.as_floats(lanes.gather(words[output], lanes.load(rows, start)))
            left = lanes.running_sum(values) + carry
            carry = lanes.last(left)
            earlier = lanes.load(squares, start) if output else lanes.floats(0)
            lanes.store(squares, start, earlier + left * left)


@step
def ceiling(words: Indices, factors: Singles, squares: Singles) -> float:
    """max over i of factors[i] × ((Σ_{j≤i} words[j])² + squares[i]); `squares` may be empty."""
    best, carry, factors = lanes.floats(0), lanes.floats(0), factors[: len(words)]
    for start in range(0, len(words), WIDTH):
        partial = lanes.running_sum(lanes.as_floats(lanes.load(words, start)))
        left = partial + carry
        carry = carry + lanes.last(partial)
        square = left * left
        if len(squares):
            square = square + lanes.load(squares, start)
        gain = square * lanes.load(factors, start)
        best = lanes.where(gain > best, gain, best)
    return float(lanes.largest(best))
