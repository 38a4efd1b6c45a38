"""The exact scan of one ordering of a node's rows: the definition of the best cut.

gains[i] is the gain of sending rows[:i + 1] left, or −∞ if that cut is not admissible.
"""

import numpy as np

from grf_kernels.arrays import WIDTH, Floats, Indices
from grf_kernels.compiler import lanes
from grf_kernels.compiler.jit import step
from grf_kernels.grow import balance
from grf_kernels.grow.state import Options
from grf_kernels.records import TOLERANCE, Labels


@step
def _rows_for_events(events: Floats, rows: Indices, wanted: float) -> int:
    """The length of the shortest prefix of `rows` with this many events, or all of them."""
    for position in range(len(rows)):
        wanted -= events[rows[position]]
        if wanted <= 0:
            return position + 1
    return len(rows)


@step
def _events_wanted(events: Floats, rows: Indices, share: float) -> float:
    """A share of the rows; but of twice the events if that is less, or rare events never split."""
    doubled = 0.0
    for row in rows:
        doubled += 2 * events[row]
    return max(1.0, share * min(doubled, len(rows)) - TOLERANCE)


@step
def admissible_range(
    labels: Labels, rows: Indices, smallest: int, described: Floats, options: Options
) -> tuple[int, int]:
    """The least and the greatest admissible size of the left child."""
    left = right = smallest
    wanted = 0.0
    if options.events >= 0:
        wanted = _events_wanted(labels.values[options.events], rows, options.min_child_fraction)
    for end in range(2):
        inwards, least = rows[:: 1 - 2 * end][: len(rows) - right + 1], smallest
        for index in range(len(options.balanced)):
            values, node = labels.values[options.balanced[index]], described[index]
            needed = balance.smallest_child(values, labels.weights, inwards, node, options)
            least = max(least, needed)
        if options.events >= 0:
            least = max(least, _rows_for_events(labels.values[options.events], inwards, wanted))
        left, right = right, least
    return left, len(rows) - right


@step
def open_cuts(least: int, most: int, keys: Indices, gains: Floats) -> None:
    """Start `gains` at 0 for left children of these sizes, except between equal `keys`, if any."""
    for start in range(0, len(gains), WIDTH):
        allowed = lanes.counting(start + 1 - least) <= most - least
        if start < len(keys):
            allowed = allowed & (lanes.read(keys, start) != lanes.read(keys, start + 1))
        lanes.write(gains, start, lanes.where(allowed, lanes.doubles(0), -np.inf))


@step
def charge_imbalance(labels: Labels, rows: Indices, options: Options, gains: Floats) -> None:
    """Subtract λ(1/S_left + 1/S_right): spreads of a single balanced column, otherwise counts."""
    penalty = options.imbalance_penalty
    for end in range(2):
        inwards, inward_gains = rows[:: 1 - 2 * end], gains[:: 1 - 2 * end]
        if len(options.balanced) == 1:
            values = labels.values[options.balanced[0]]
            balance.charge_spread(values, labels.weights, inwards, penalty, inward_gains)
        else:
            for position in range(len(inward_gains)):
                inward_gains[position] -= penalty / (position + 1)


@step
def sum_squares(pseudo: Floats, rows: Indices, squares: Floats) -> None:
    """squares[i] = ‖Σ_{j≤i} pseudo[:, rows[j]]‖²."""
    for output in range(len(pseudo)):
        left = lanes.doubles(0)
        for start in range(0, len(rows), WIDTH):
            terms = lanes.gather(pseudo[output], lanes.load(rows, start))
            left = lanes.running_sum(terms) + lanes.last(left)
            square = left * left + lanes.read(squares, start) if output else left * left
            lanes.write(squares, start, square)


@step
def add_gradient_gains(
    weights: Floats, rows: Indices, total: float, squares: Floats, gains: Floats
) -> None:
    """gains[i] += squares[i] (1/W_left + 1/W_right). `total` is the node's weight.

    `weights` is empty if all are 1.
    """
    left = lanes.doubles(0)
    for start in range(0, len(gains), WIDTH):
        if len(weights):
            row_weights = lanes.gather(weights, lanes.load(rows, start))
            left = lanes.running_sum(row_weights) + lanes.last(left)
        else:
            left = lanes.doubles(lanes.counting(start + 1))
        product = left * (total - left)
        gain = lanes.read(gains, start) + lanes.read(squares, start) * total / product
        usable = product > TOLERANCE * total * total
        lanes.write(gains, start, lanes.where(usable, gain, -np.inf))


@step
def best_cut(gains: Floats) -> tuple[float, int]:
    """The largest positive gain and its left child's size. The lowest cut wins a tie."""
    highest = lanes.doubles(0)
    for start in range(0, len(gains), WIDTH):
        highest = lanes.larger(lanes.read(gains, start), highest)
    best = lanes.largest(highest)
    for start in range(0, len(gains), WIDTH):
        lane = lanes.first_true(best * (1 - TOLERANCE) <= lanes.read(gains, start))
        if lane < WIDTH:
            return best, start + lane + 1
    return 0.0, 0
