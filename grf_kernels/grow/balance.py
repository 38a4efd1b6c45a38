"""Stabilised splits: each child must hold enough variation in the treatment or instrument z.

A child needs k rows below the node's mean of z, k at or above it, and a share α of the node's
weighted sum of squares. All three only grow as a child grows, so the admissible cuts are one
range, found by walking in from both ends.
"""

from grf_kernels.arrays import WIDTH, Floats, Indices
from grf_kernels.compiler import lanes
from grf_kernels.compiler.jit import as_int64, step
from grf_kernels.grow.state import Options
from grf_kernels.records import TOLERANCE

MEAN, SQUARES, PEAK = range(3)


@step
def describe(values: Floats, weights: Floats, weight: float, out: Floats) -> None:
    """Write the node's weighted mean and sum of squares, and a cap on any one row's square."""
    total = squares = lowest = highest = heaviest = lanes.doubles(0)
    for start in range(0, len(values), WIDTH):
        inside, mass = lanes.inside(values, start), lanes.load(weights, start)
        value = lanes.where(inside, lanes.load(values, start) - values[0], 0)
        total, squares = total + mass * value, squares + mass * value * value
        lowest, highest = lanes.smaller(value, lowest), lanes.larger(value, highest)
        heaviest = lanes.larger(mass, heaviest)
    shift, reach = lanes.total(total) / weight, lanes.largest(highest) - lanes.smallest(lowest)
    out[MEAN], out[SQUARES] = values[0] + shift, lanes.total(squares) - shift * shift * weight
    out[PEAK] = lanes.largest(heaviest) * reach * reach / 4  # Popoviciu's inequality


@step
def fewest_rows(values: Floats, node: Floats, options: Options) -> int:
    """No smaller child can hold its share of the sum of squares. All rows, if no split can do."""
    lows = lanes.integers(0)
    for start in range(0, len(values), WIDTH):
        low = lanes.read(values, start) - node[MEAN] < -TOLERANCE
        lows = lanes.where(low & lanes.inside(values, start), lows + 1, lows)
    count = as_int64(lanes.total(lows))
    if min(count, len(values) - count) < 2 * options.min_node_size:
        return len(values)
    return int(options.min_child_fraction * node[SQUARES] / node[PEAK]) if node[PEAK] > 0 else 0


@step
def smallest_child(
    values: Floats, weights: Floats, rows: Indices, node: Floats, options: Options
) -> int:
    """The length of the shortest admissible prefix of `rows`, or all of them."""
    mean, wanted = node[MEAN], options.min_child_fraction * node[SQUARES] * (1 - TOLERANCE)
    low, weight, total, squares = 0, 0.0, 0.0, 0.0
    for position in range(len(rows)):
        row = rows[position]
        deviation = values[row] - mean
        low += deviation < -TOLERANCE
        weight += weights[row]
        total += weights[row] * deviation
        squares += weights[row] * deviation * deviation
        counted = min(low, position + 1 - low) >= options.min_node_size
        if counted & ((squares - wanted) * weight >= total * total) & (weight > 0):
            return position + 1
    return len(rows)


@step
def charge_spread(
    values: Floats, weights: Floats, rows: Indices, penalty: float, gains: Floats
) -> None:
    """gains[i] −= penalty / (sum of squares of `values` over rows[:i + 1])."""
    origin = values[rows[0]]
    weight = total = squares = 0.0
    for position in range(len(gains)):
        row = rows[position]
        deviation = values[row] - origin
        weight += weights[row]
        total += weights[row] * deviation
        squares += weights[row] * deviation * deviation
        gains[position] -= penalty / max(squares - total * total / weight, 0.0)
