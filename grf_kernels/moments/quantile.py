"""Splitting for the order-statistic moment ψ = q − 1{Y ≤ θ}.

`Labels.settings` holds the levels q, ascending. The one column of values is Y, and the tree's
rows are numbered in its order.
"""

import numpy as np

from grf_kernels.arrays import WIDTH, Floats, Indices
from grf_kernels.compiler import lanes
from grf_kernels.compiler.callbacks import CRITERION, RELABEL
from grf_kernels.compiler.jit import as_int64, callback, step
from grf_kernels.compiler.views import line, part, shaped
from grf_kernels.records import TOLERANCE, Labels

VALUES, REACHED, LEFT, RIGHT, ASCENDING = range(LINES := 5)


def work_size(levels: int) -> tuple[int, int]:
    """Scratch floats: a fixed number, and a number per row."""
    return 2 * levels, LINES


@step
def _carve(labels: Labels) -> tuple[Floats, Floats]:
    """Two numbers for each level, and LINES for each row."""
    rows, levels = len(labels.weights), len(labels.settings)
    lines = shaped(labels.work, 0, (as_int64(LINES), rows))
    return shaped(labels.work, LINES * rows, (as_int64(2), levels)), lines


@step
def _find_quantiles(labels: Labels, rows: Indices, weights: Floats, out: Floats) -> float:
    """The quantiles of ascending `rows` under `weights` (m); returns their total weight.

    It leaves the rows' VALUES, and the weight REACHED at each.
    """
    lines, reached, never = _carve(labels)[1], lanes.doubles(0), lanes.doubles(np.inf)
    for start in range(0, len(rows), WIDTH):
        chunk, inside = lanes.load(rows, start), lanes.inside(rows, start)
        weight = lanes.where(inside, lanes.gather(weights, chunk), 0)
        reached = lanes.running_sum(weight) + lanes.last(reached)
        lanes.write(lines[REACHED], start, reached)
        values = lanes.gather(labels.values[0], chunk)
        lanes.write(lines[VALUES], start, lanes.where(inside, values, never))
    total = lanes.largest(reached)
    for level in range(len(labels.settings)):
        wanted, lowest = labels.settings[level] * total * (1 - TOLERANCE), never
        for start in range(0, len(rows), WIDTH):
            enough = wanted <= lanes.read(lines[REACHED], start)
            values = lanes.read(lines[VALUES], start)
            lowest = lanes.smaller(lanes.where(enough, values, never), lowest)
        out[level] = lanes.smallest(lowest)
    return total


@step
def _weight_up_to(lines: Floats, size: int, limit: float) -> float:
    most = lanes.doubles(0)
    for start in range(0, size, WIDTH):
        within = lanes.read(lines[VALUES], start) <= limit
        most = lanes.where(within, lanes.read(lines[REACHED], start), most)
    return lanes.largest(most)


@callback(RELABEL)
def relabel_quantile(labels: Labels, rows: Indices, score: object) -> float:
    """ρ indicates which of the node's quantile bands holds Y, centred.

    Indicators sum to 1, so Helmert's rotation drops one of them and keeps every split's gain:
    output k contrasts bands 0..k with band k + 1.
    """
    (by_level, lines), size, energy = _carve(labels), len(rows), lanes.doubles(0)
    cuts, weights = by_level[0], part(labels.weights, rows[0], size)
    total = _find_quantiles(labels, rows, labels.weights, cuts)
    through = _weight_up_to(lines, size, cuts[0])
    for level in range(len(cuts)):
        lower, upper = cuts[level], cuts[level + 1] if level + 1 < len(cuts) else np.inf
        below, through = through, _weight_up_to(lines, size, upper)
        unit = 1 / np.sqrt((level + 1.0) * (level + 2.0))
        mean = unit * (below - (level + 1) * (through - below)) / total
        low, band = unit - mean, lanes.doubles(-unit * (level + 1) - mean)
        for start in range(0, size, WIDTH):
            value = lanes.read(lines[VALUES], start)
            contrast = lanes.where(value <= upper, band, -mean)
            contrast = lanes.where(value <= lower, low, contrast)
            pseudo = lanes.load(weights, start) * contrast
            lanes.store(line(labels.pseudo, level, rows[0], size), start, pseudo)
            energy = energy + pseudo * pseudo
    return lanes.total(energy) if lanes.total(energy) > (TOLERANCE * total) ** 2 / size else 0.0


@callback(CRITERION)
def exact_quantile(labels: Labels, rows: Indices, gains: Floats, score: object) -> None:
    """W_L W_R / W × ‖θ_L − θ_R‖²."""
    cuts, lines = _carve(labels)
    left, right, ascending = lines[LEFT], lines[RIGHT], lines[ASCENDING].view(np.uint32)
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
            left_weight = _find_quantiles(labels, ascending[: len(rows)], left, cuts[0])
            right_weight = _find_quantiles(labels, ascending[: len(rows)], right, cuts[1])
            balance = left_weight * right_weight / (left_weight + right_weight)
            for level in range(cuts.shape[1]):
                gains[position] += balance * (cuts[0, level] - cuts[1, level]) ** 2
