"""Splitting for the order-statistic moment ψ = q − 1{Y ≤ θ}.

`Labels.settings` holds the levels q, ascending. The one column of values is Y, and the tree's
rows are numbered in its order.
"""

import numpy as np

from grf_kernels.arrays import Floats, Indices
from grf_kernels.jit import kernel, step
from grf_kernels.records import TOLERANCE, Labels


@step
def _find_quantiles(labels: Labels, rows: Indices, weights: Floats, out: Floats) -> float:
    """The quantiles of ascending `rows` under `weights` (m); returns their total weight."""
    total = reached = 0.0
    for row in rows:
        total += weights[row]
    position = -1
    for level in range(len(labels.settings)):
        wanted = labels.settings[level] * total * (1 - TOLERANCE)
        while position < 0 or (reached < wanted and position < len(rows) - 1):
            position += 1
            reached += weights[rows[position]]
        out[level] = labels.values[0, rows[position]]
    return total


@step
def _count_up_to(labels: Labels, rows: Indices, limit: float) -> int:
    low, high = 0, len(rows)
    while low < high:
        middle = (low + high) // 2
        within = labels.values[0, rows[middle]] <= limit
        low, high = (middle + 1, high) if within else (low, middle)
    return low


@kernel
def relabel_quantile(labels: Labels, rows: Indices, score: object) -> float:
    """ρ indicates which of the node's quantile bands holds Y, centred.

    Indicators sum to 1, so Helmert's rotation drops one of them and keeps every split's gain:
    output k contrasts bands 0..k with band k + 1.
    """
    levels, cuts = len(labels.settings), labels.work
    total, energy = _find_quantiles(labels, rows, labels.weights, cuts), 0.0
    reached, before = labels.work[levels:], 0.0
    for position in range(len(rows)):
        reached[position] = before
        before += labels.weights[rows[position]]
    for level in range(levels):
        lower, upper = cuts[level], cuts[level + 1] if level + 1 < levels else np.inf
        unit, pseudo = 1 / np.sqrt((level + 1.0) * (level + 2.0)), labels.pseudo[level]
        # The rows ascend, so the contrast is one constant for each of three runs.
        middle, end = _count_up_to(labels, rows, lower), _count_up_to(labels, rows, upper)
        below = reached[middle] if middle < len(rows) else total
        band = (reached[end] if end < len(rows) else total) - below
        mean = unit * (below - (level + 1) * band) / total
        runs = (0, middle, unit), (middle, end, -unit * (level + 1)), (end, len(rows), 0.0)
        for start, stop, contrast in runs:
            for row in rows[start:stop]:
                pseudo[row] = labels.weights[row] * (contrast - mean)
                energy += pseudo[row] * pseudo[row]
    return energy if energy > (TOLERANCE * total) ** 2 / len(rows) else 0.0


@kernel
def exact_quantile(labels: Labels, rows: Indices, gains: Floats, score: object) -> None:
    """W_L W_R / W × ‖θ_L − θ_R‖². The work array needs 2 floats per level and 3 per row."""
    levels, size = len(labels.settings), len(labels.weights)
    left_cuts, right_cuts, spare = labels.work, labels.work[levels:], labels.work[2 * levels :]
    left, right, ascending = spare[:size], spare[size:], spare[2 * size :].view(np.uint32)
    for count in range(len(rows)):
        row, place = rows[count], count
        left[row], right[row] = 0.0, labels.weights[row]
        while place and ascending[place - 1] > row:
            ascending[place] = ascending[place - 1]
            place -= 1
        ascending[place] = row
    for position in range(len(gains)):
        left[rows[position]], right[rows[position]] = right[rows[position]], 0.0
        if gains[position] > -np.inf:
            left_weight = _find_quantiles(labels, ascending[: len(rows)], left, left_cuts)
            right_weight = _find_quantiles(labels, ascending[: len(rows)], right, right_cuts)
            balance = left_weight * right_weight / (left_weight + right_weight)
            for level in range(levels):
                gains[position] += balance * (left_cuts[level] - right_cuts[level]) ** 2
