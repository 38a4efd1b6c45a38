"""Give a categorical column an order for one tree, from that tree's growing rows alone.

Levels are ranked by their mean pseudo-outcome at the root, shrunk towards the overall mean, and
are then split like numbers. Blank is a level of its own. Such an order makes any column of many
levels look predictive, so one that shows no evidence of a signal gets no splits in that tree.
"""

import numpy as np

from grf_kernels.arrays import Floats, Indices
from grf_kernels.compiler.jit import step
from grf_kernels.encode import sort_by_value
from grf_kernels.grow.state import Search
from grf_kernels.ranks import Column, fetch, find_column
from grf_kernels.records import TOLERANCE, Labels, Ranks

FEW_LEVELS = 8  # ordering these few overfits no more than searching a numeric column does
TOTAL, WEIGHT, SQUARES, FOURTHS, SCORE = range(5)  # the lines of Search.level_sums


@step
def _evidence(pseudo: Floats, weights: Floats, codes: Indices, sums: Floats) -> tuple[float, bool]:
    """Σ over levels of the products of distinct rows' pseudo-outcomes, and whether to trust it.

    Without a signal that sum has mean 0. It must exceed log₁₀(levels) standard errors.
    """
    sums[:SCORE].fill(0.0)
    for row in range(len(codes)):
        code, square = codes[row], pseudo[row] * pseudo[row]
        sums[TOTAL, code] += pseudo[row]
        sums[WEIGHT, code] += weights[row]
        sums[SQUARES, code] += square
        sums[FOURTHS, code] += square * square
    excess = variance = present = 0.0
    for code in range(sums.shape[1]):
        if sums[WEIGHT, code] > 0:
            excess += (sums[TOTAL, code] ** 2 - sums[SQUARES, code]) / sums[WEIGHT, code]
            pairs = sums[SQUARES, code] ** 2 - sums[FOURTHS, code]
            variance += 2 * pairs / sums[WEIGHT, code] ** 2
            present += 1
    clear = variance > 0 and excess > np.log10(present) * np.sqrt(variance)
    return excess, present <= FEW_LEVELS or clear


@step
def _score_levels(labels: Labels, codes: Indices, energy: float, sums: Floats) -> None:
    """Fill SCORE from the pseudo-outcome that differs most between the levels."""
    sums[SCORE].fill(0.0)
    best, noise = -np.inf, energy / len(labels.pseudo)
    for output in range(len(labels.pseudo)):
        excess, trusted = _evidence(labels.pseudo[output], labels.weights, codes, sums)
        if trusted and excess > best + TOLERANCE * energy:
            best, prior, unit = excess, noise / max(excess, noise / 50), np.sqrt(len(codes) / noise)
            for code in range(sums.shape[1]):
                sums[SCORE, code] = unit * sums[TOTAL, code] / (sums[WEIGHT, code] + prior)


@step
def _rank(scores: Floats, order: Indices, places: Indices) -> None:
    """Dense ranks from 1. Tied levels share one, so their codes cannot matter."""
    for code in range(len(scores)):
        order[code] = code
    sort_by_value(scores, order[: len(scores)])
    place, last = 0, -np.inf
    for code in order[: len(scores)]:
        place += scores[code] > last + TOLERANCE
        places[code], last = place, scores[code]


@step
def order_levels(
    ranks: Ranks, places: Indices, rows: Indices, root: tuple[Labels, float], search: Search
) -> int:
    """Fill one tree's `places` from its training `rows`. `root` is their labels and energy.

    Return how many columns may be candidates. They lead `search.columns`: a node that drew only
    columns without an order would become a leaf too soon.
    """
    (labels, energy), sums = root, search.level_sums
    codes, usable = search.rows[: len(rows)], len(search.columns)
    for column in range(usable - 1, -1, -1):
        cells, stride, mask, level_places = find_column(ranks, places, column, len(rows))
        if not len(level_places):
            continue
        fetch(Column(cells, stride, mask, level_places[:0]), rows, codes)
        _score_levels(labels, codes, energy, sums[:, : len(level_places)])
        _rank(sums[SCORE, : len(level_places)], sums[TOTAL].view(np.uint32), level_places)
        varies = False
        for code in codes:
            varies |= level_places[code] != level_places[codes[0]]
        if not varies and usable > 1:
            usable -= 1
            search.columns[column], search.columns[usable] = search.columns[usable], column
    return usable
