"""Splitting for the linear moment ψ = z(y − θ′w), with any number of each.

The values are the outcomes, then the regressors, then the instruments unless they are the
regressors themselves. In a node θ = H·Cov(z, y), with the two-stage least squares projection
H = (G′S⁻¹G)⁻¹G′S⁻¹ for G = Cov(z, w) and S = Cov(z, z).
"""

from typing import NamedTuple

import numpy as np

from grf_kernels.arrays import WIDTH, Floats, Indices
from grf_kernels.compiler import lanes
from grf_kernels.compiler.callbacks import CRITERION, RELABEL
from grf_kernels.compiler.jit import as_int64, callback, step
from grf_kernels.compiler.views import line, shaped
from grf_kernels.moments.matrices import multiply, pseudo_invert
from grf_kernels.moments.scalar import ROUNDING, SINGULAR
from grf_kernels.records import Labels

NODE, LEFT, RIGHT, COVARIANCE, BLOCK, INVERSE, FITTED, TRIANGLE, PROJECTION, THETA, KEPT = range(11)
MATRICES = KEPT + 1


class Shape(NamedTuple):
    """`Labels.settings` holds the first three fields."""

    outcomes: int
    regressors: int
    targets: int  # the leading regressors, whose coefficients the splits seek to separate
    instruments: int
    columns: int


def work_size(columns: int) -> tuple[int, int]:
    """Scratch floats: a fixed number, and a number per row."""
    return MATRICES * (columns + 1) ** 2, columns + 2


@step
def _shape(labels: Labels) -> Shape:
    outcomes, regressors = int(labels.settings[0]), int(labels.settings[1])
    columns = len(labels.values)
    instruments = columns - outcomes - regressors
    instruments = instruments if instruments else regressors
    return Shape(outcomes, regressors, int(labels.settings[2]), instruments, columns)


@step
def _carve(labels: Labels, columns: int, size: int) -> tuple[Floats, Floats]:
    """The scratch matrices, and two more lines than there are columns, in whole vectors."""
    fixed, length = MATRICES * (columns + 1) ** 2, (size + WIDTH - 1) & -WIDTH
    matrices = shaped(labels.work, 0, (as_int64(MATRICES), columns + 1, columns + 1))
    return matrices, shaped(labels.work, fixed, (columns + 2, length))


@step
def _add_multiple(target: Floats, factor: float, source: Floats) -> None:
    for start in range(0, len(target), WIDTH):
        added = factor * lanes.read(source, start)
        lanes.write(target, start, lanes.read(target, start) + added)


@step
def _sum_node(labels: Labels, rows: Indices, shape: Shape, lines: Floats, sums: Floats) -> None:
    """Copy the columns, less their first value, to `lines`; follow them with ones and the weights.

    The lower triangle of `sums` gets the lines' weighted products, so its corner is the weight.
    """
    last, weights = shape.columns, lines[shape.columns + 1]
    for start in range(0, len(rows), WIDTH):
        chunk = lanes.load(rows, start)
        for column in range(last):
            origin = labels.values[column, rows[0]]
            lanes.write(lines[column], start, lanes.gather(labels.values[column], chunk) - origin)
        lanes.write(lines[last], start, lanes.doubles(1))
        weight = lanes.where(lanes.inside(rows, start), lanes.gather(labels.weights, chunk), 0)
        lanes.write(weights, start, weight)
    for first in range(shape.outcomes, last + 1):
        for second in range(first + 1):
            products = lanes.doubles(0)
            for start in range(0, len(weights), WIDTH):
                weighted = lanes.read(weights, start) * lanes.read(lines[first], start)
                products = products + weighted * lanes.read(lines[second], start)
            sums[first, second] = lanes.total(products)


@step
def _solve(sums: Floats, shape: Shape, work: Floats) -> bool:
    """Fill PROJECTION and THETA (regressors, outcomes), or return False if θ is not identified."""
    outcomes, regressors, _, instruments, last = shape
    covariance, block, fitted, z = work[COVARIANCE], work[BLOCK], work[FITTED], last - instruments
    for first in range(outcomes, last):
        for second in range(first + 1):
            product = sums[last, first] * sums[last, second] / sums[last, last]
            covariance[first, second] = covariance[second, first] = sums[first, second] - product
        if not covariance[first, first] > SINGULAR * sums[first, first]:
            return False
    if not pseudo_invert(covariance[z:, z:], instruments, instruments, work[TRIANGLE], block):
        return False
    if z == outcomes:
        for first in range(regressors):
            for second in range(regressors):
                work[PROJECTION, first, second] = block[first, second]
    else:
        multiply(covariance[outcomes:, z:], block, (regressors, instruments, instruments), fitted)
        multiply(fitted, covariance[z:, outcomes:], (regressors, instruments, regressors), block)
        for index in range(regressors):
            variance = covariance[outcomes + index, outcomes + index]
            if not block[index, index] > SINGULAR**2 * variance:
                return False
        if not pseudo_invert(block, regressors, regressors, work[TRIANGLE], work[INVERSE]):
            return False
        multiply(work[INVERSE], fitted, (regressors, regressors, instruments), work[PROJECTION])
    multiply(work[PROJECTION], covariance[z:], (regressors, instruments, outcomes), work[THETA])
    return True


@callback(RELABEL)
def relabel_linear(labels: Labels, rows: Indices, score: object) -> float:
    """ρᵢ stacks (Hzᵢ)ₖ × (yᵢ − θ′wᵢ) over outcomes and target coefficients k, centred."""
    shape, size = _shape(labels), len(rows)
    outcomes, regressors, targets, instruments, last = shape
    work, lines = _carve(labels, last, size)
    _sum_node(labels, rows, shape, lines, work[NODE])
    if not _solve(work[NODE], shape, work):
        return 0.0
    for column in range(last):
        mean = work[NODE, last, column] / work[NODE, last, last]
        _add_multiple(lines[column], -mean, lines[last])
    for outcome in range(outcomes):
        for regressor in range(regressors):
            slope = work[THETA, regressor, outcome]
            _add_multiple(lines[outcome], -slope, lines[outcomes + regressor])
    leverage, energy, scale = lines[last], lanes.doubles(0), lanes.doubles(0)
    for target in range(targets):
        for start in range(0, size, WIDTH):
            lanes.write(leverage, start, lanes.doubles(0))
        for index in range(instruments):
            instrument = lines[last - instruments + index]
            _add_multiple(leverage, work[PROJECTION, target, index], instrument)
        for outcome in range(outcomes):
            pseudo = line(labels.pseudo, target * outcomes + outcome, rows[0], size)
            values = line(labels.values, outcome, rows[0], size)
            for start in range(0, size, WIDTH):
                pull = lanes.read(leverage, start) * lanes.read(lines[last + 1], start)
                influence = pull * lanes.read(lines[outcome], start)
                raw = pull * lanes.read(values, start)
                lanes.store(pseudo, start, influence)
                energy, scale = energy + influence * influence, scale + raw * raw
    return lanes.total(energy) if lanes.total(energy) > ROUNDING * lanes.total(scale) else 0.0


@callback(CRITERION)
def exact_linear(labels: Labels, rows: Indices, gains: Floats, score: object) -> None:
    """W_L W_R / W × ‖θ_L − θ_R‖² over the targets, with both children solved from running sums."""
    shape = _shape(labels)
    last = shape.columns
    work, lines = _carve(labels, last, len(rows))
    node, left, right = work[NODE], work[LEFT], work[RIGHT]
    _sum_node(labels, rows, shape, lines, node)
    left.fill(0.0)
    for position in range(len(gains)):
        for first in range(shape.outcomes, last + 1):
            weighted = labels.weights[rows[position]] * lines[first, position]
            for second in range(first + 1):
                left[first, second] += weighted * lines[second, position]
        if gains[position] == -np.inf or not _solve(left, shape, work):
            gains[position] = -np.inf
            continue
        for first in range(last + 1):
            for second in range(last + 1):
                right[first, second] = node[first, second] - left[first, second]
                work[KEPT, first, second] = work[THETA, first, second]
        if not _solve_remainder(node, shape, work):
            gains[position] = -np.inf
            continue
        distance = 0.0
        for target in range(shape.targets):
            for outcome in range(shape.outcomes):
                distance += (work[THETA, target, outcome] - work[KEPT, target, outcome]) ** 2
        gains[position] += left[last, last] * right[last, last] / node[last, last] * distance


@step
def _solve_remainder(node: Floats, shape: Shape, work: Floats) -> bool:
    """Solve RIGHT. It is a difference of sums, so its rounding is on the scale of the node's."""
    last = shape.columns
    solved = work[RIGHT, last, last] > SINGULAR * node[last, last]
    solved &= _solve(work[RIGHT], shape, work)
    for column in range(shape.outcomes, shape.columns):
        solved &= work[COVARIANCE, column, column] > SINGULAR * node[column, column]
    return solved
