"""Stabilised splits: each child must hold enough variation in the treatment or instrument z.

A child needs k rows below the node's mean of z, k at or above it, and a share α of the node's
weighted sum of squares. All three only grow as a child grows, so the admissible cuts are one
range, found by walking in from both ends.
"""

from grf_kernels.arrays import Floats, Indices
from grf_kernels.jit import step
from grf_kernels.records import TOLERANCE, Labels, Options

MEAN, SQUARES, PEAK = range(3)


@step
def describe(labels: Labels, rows: Indices, column: int, out: Floats) -> None:
    """Write the node's weighted mean and sum of squares, and a cap on any one row's square."""
    origin = lowest = highest = labels.values[rows[0], column]
    weight = total = squares = heaviest = 0.0
    for row in rows:
        value, mass = labels.values[row, column], labels.weights[row]
        weight += mass
        total += mass * (value - origin)
        squares += mass * (value - origin) * (value - origin)
        lowest = value if value < lowest else lowest
        highest = value if value > highest else highest
        heaviest = mass if mass > heaviest else heaviest
    out[MEAN] = origin + total / weight
    out[SQUARES] = squares - total * total / weight
    out[PEAK] = heaviest * (highest - lowest) ** 2 / 4  # Popoviciu's inequality


@step
def fewest_rows(node: Floats, options: Options) -> int:
    """No smaller child can hold its share of the sum of squares."""
    return int(options.min_child_fraction * node[SQUARES] / node[PEAK]) if node[PEAK] > 0 else 0


@step
def smallest_child(
    labels: Labels, rows: Indices, column: int, node: Floats, options: Options
) -> int:
    """The length of the shortest admissible prefix of `rows`, or all of them."""
    mean, wanted = node[MEAN], options.min_child_fraction * node[SQUARES] * (1 - TOLERANCE)
    low, weight, total, squares = 0, 0.0, 0.0, 0.0
    for position in range(len(rows)):
        row = rows[position]
        deviation = labels.values[row, column] - mean
        low += deviation < -TOLERANCE
        weight += labels.weights[row]
        total += labels.weights[row] * deviation
        squares += labels.weights[row] * deviation * deviation
        counted = min(low, position + 1 - low) >= options.min_node_size
        if counted & ((squares - wanted) * weight >= total * total) & (weight > 0):
            return position + 1
    return len(rows)


@step
def charge_spread(
    labels: Labels, rows: Indices, column: int, penalty: float, gains: Floats
) -> None:
    """gains[i] −= penalty / (sum of squares of `column` over rows[:i + 1])."""
    origin = labels.values[rows[0], column]
    weight = total = squares = 0.0
    for position in range(len(gains)):
        row = rows[position]
        deviation = labels.values[row, column] - origin
        weight += labels.weights[row]
        total += labels.weights[row] * deviation
        squares += labels.weights[row] * deviation * deviation
        gains[position] -= penalty / max(squares - total * total / weight, 0.0)
