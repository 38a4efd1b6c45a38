"""The exact scan of one ordering of a node's rows: the definition of the best cut.

gains[i] is the gain of sending rows[:i + 1] left, or −∞ if that cut is not admissible.
"""

import numpy as np

from grf_kernels import balance
from grf_kernels.arrays import Floats, Indices
from grf_kernels.jit import step
from grf_kernels.records import TOLERANCE, Labels, Options


@step
def _rows_for_events(events: Floats, rows: Indices, wanted: float) -> int:
    """The length of the shortest prefix of `rows` with this many events, or all of them."""
    for position in range(len(rows)):
        wanted -= events[rows[position]]
        if wanted <= 0:
            return position + 1
    return len(rows)


@step
def admissible_range(
    labels: Labels, rows: Indices, smallest: int, described: Floats, options: Options
) -> tuple[int, int]:
    """The least and the greatest admissible size of the left child."""
    left = right = smallest
    for index in range(len(options.balanced)):
        column, node = options.balanced[index], described[index]
        left = max(left, balance.smallest_child(labels, rows, column, node, options))
        right = max(right, balance.smallest_child(labels, rows[::-1], column, node, options))
    if options.events >= 0:
        wanted = max(1.0, options.min_child_fraction * len(rows) - TOLERANCE)
        left = max(left, _rows_for_events(labels.values[:, options.events], rows, wanted))
        right = max(right, _rows_for_events(labels.values[:, options.events], rows[::-1], wanted))
    return left, len(rows) - right


@step
def forbid_ties(keys: Indices, gains: Floats) -> None:
    for position in range(len(gains)):
        tied = keys[position] == keys[position + 1]
        gains[position] = -np.inf if tied else gains[position]


@step
def charge_imbalance(labels: Labels, rows: Indices, options: Options, gains: Floats) -> None:
    """Subtract λ(1/S_left + 1/S_right): spreads of a single balanced column, otherwise counts."""
    penalty = options.imbalance_penalty
    if len(options.balanced) == 1:
        balance.charge_spread(labels, rows, options.balanced[0], penalty, gains)
        balance.charge_spread(labels, rows[::-1], options.balanced[0], penalty, gains[::-1])
    else:
        for position in range(len(gains)):
            gains[position] -= penalty / (position + 1) + penalty / (len(gains) - position)


@step
def add_gradient_gains(
    labels: Labels, rows: Indices, total: float, squares: Floats, gains: Floats
) -> None:
    """gains[i] += ‖Σ_left sρ‖² (1/W_left + 1/W_right), where `total` is the node's weight."""
    floor, first = TOLERANCE * total * total, labels.pseudo[0]
    several = len(labels.pseudo) > 1
    for output in range(1, len(labels.pseudo)):
        pseudo, left = labels.pseudo[output], 0.0
        for position in range(len(gains)):
            left += pseudo[rows[position]]
            squares[position] = left * left + (squares[position] if output > 1 else 0.0)
    left = weight = 0.0
    for position in range(len(gains)):
        left += first[rows[position]]
        weight += labels.weights[rows[position]]
        square, product = (
            left * left + (squares[position] if several else 0.0),
            weight * (total - weight),
        )
        gains[position] += square * total / product if product > floor else -np.inf


@step
def best_cut(gains: Floats) -> tuple[float, int]:
    """The largest positive gain and its left child's size. The lowest cut wins a tie."""
    # Positive floats order as their bit patterns do, and an integer maximum is vectorised.
    highest = 0
    for position in range(len(gains)):
        gain = gains[position] if gains[position] > 0 else 0.0
        highest = max(highest, np.float64(gain).view(np.int64).item())
    best = np.int64(highest).view(np.float64).item()
    for position in range(len(gains)):
        if gains[position] >= best * (1 - TOLERANCE):
            return best, position + 1
    return 0.0, 0
