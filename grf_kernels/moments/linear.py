"""Splitting for the linear moment ψ = z(y − θ′w), with any number of each.

The values are the outcomes, then the regressors, then the instruments unless they are the
regressors themselves. In a node θ = H·Cov(z, y), with the two-stage least squares projection
H = (G′S⁻¹G)⁻¹G′S⁻¹ for G = Cov(z, w) and S = Cov(z, z).
"""

from typing import NamedTuple

import numpy as np

from grf_kernels.arrays import Floats, Indices
from grf_kernels.jit import kernel, step
from grf_kernels.moments.matrices import dot, multiply, pseudo_invert
from grf_kernels.moments.scalar import ROUNDING, SINGULAR
from grf_kernels.records import Labels

MATRICES = 11
NODE, LEFT, RIGHT, COVARIANCE, BLOCK, INVERSE, FITTED, TRIANGLE, PROJECTION, THETA, KEPT = range(
    MATRICES
)


class Shape(NamedTuple):
    """`Labels.settings` holds the first three fields."""

    outcomes: int
    regressors: int
    targets: int  # the leading regressors, whose coefficients the splits seek to separate
    instruments: int
    columns: int


def work_size(columns: int) -> int:
    return MATRICES * (columns + 1) ** 2


@step
def _shape(labels: Labels) -> Shape:
    outcomes, regressors = int(labels.settings[0]), int(labels.settings[1])
    columns = labels.values.shape[1]
    instruments = columns - outcomes - regressors
    instruments = instruments if instruments else regressors
    return Shape(outcomes, regressors, int(labels.settings[2]), instruments, columns)


@step
def _add_rows(labels: Labels, rows: Indices, origin: Floats, shape: Shape, sums: Floats) -> None:
    """Add weighted products about `origin`. The last line holds plain sums, then the weight."""
    last = shape.columns
    for row in rows:
        line, weight = labels.values[row], labels.weights[row]
        sums[last, last] += weight
        for first in range(last):
            scaled = weight * (line[first] - origin[first])
            sums[last, first] += scaled
            if first >= shape.outcomes:
                for second in range(first + 1):
                    sums[first, second] += scaled * (line[second] - origin[second])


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
        for own in range(regressors):
            if not block[own, own] > SINGULAR**2 * covariance[outcomes + own, outcomes + own]:
                return False
        if not pseudo_invert(block, regressors, regressors, work[TRIANGLE], work[INVERSE]):
            return False
        multiply(work[INVERSE], fitted, (regressors, regressors, instruments), work[PROJECTION])
    multiply(work[PROJECTION], covariance[z:], (regressors, instruments, outcomes), work[THETA])
    return True


@kernel
def relabel_linear(labels: Labels, rows: Indices, score: object) -> float:
    """ρᵢ stacks (Hzᵢ)ₖ × (yᵢ − θ′wᵢ) over outcomes and target coefficients k, centred."""
    shape = _shape(labels)
    outcomes, regressors, targets, instruments, last = shape
    work, origin = labels.work.reshape((MATRICES, last + 1, last + 1)), labels.values[rows[0]]
    sums, centred = work[NODE], work[KEPT, 0]
    sums.fill(0.0)
    _add_rows(labels, rows, origin, shape, sums)
    if not _solve(sums, shape, work):
        return 0.0
    means, theta = work[KEPT, 1], work[THETA]
    for column in range(last):
        means[column] = origin[column] + sums[last, column] / sums[last, last]
    energy = scale = 0.0
    for row in rows:
        for column in range(last):
            centred[column] = labels.values[row, column] - means[column]
        for outcome in range(outcomes):
            for regressor in range(regressors):
                centred[outcome] -= theta[regressor, outcome] * centred[outcomes + regressor]
        for target in range(targets):
            leverage = dot(work[PROJECTION, target], centred[last - instruments :], instruments)
            leverage *= labels.weights[row]
            for outcome in range(outcomes):
                pseudo = labels.pseudo[target * outcomes + outcome, row] = (
                    leverage * centred[outcome]
                )
                energy += pseudo * pseudo
                scale += (leverage * labels.values[row, outcome]) ** 2
    return energy if energy > ROUNDING * scale else 0.0


@kernel
def exact_linear(labels: Labels, rows: Indices, gains: Floats, score: object) -> None:
    """W_L W_R / W × ‖θ_L − θ_R‖² over the targets, with both children solved from running sums."""
    shape = _shape(labels)
    last, origin = shape.columns, labels.values[rows[0]]
    work = labels.work.reshape((MATRICES, last + 1, last + 1))
    node, left, right = work[NODE], work[LEFT], work[RIGHT]
    work[NODE : LEFT + 1].fill(0.0)
    _add_rows(labels, rows, origin, shape, node)
    for position in range(len(gains)):
        _add_rows(labels, rows[position : position + 1], origin, shape, left)
        if gains[position] == -np.inf or not _solve(left, shape, work):
            gains[position] = -np.inf
            continue
        for first in range(last + 1):
            for second in range(last + 1):
                right[first, second] = node[first, second] - left[first, second]
                work[KEPT, first, second] = work[THETA, first, second]
        distance = 0.0 if _solve_remainder(node, shape, work) else -np.inf
        for target in range(shape.targets):
            for outcome in range(shape.outcomes):
                distance += (work[THETA, target, outcome] - work[KEPT, target, outcome]) ** 2
        gains[position] += left[last, last] * right[last, last] / node[last, last] * distance


@step
def _solve_remainder(node: Floats, shape: Shape, work: Floats) -> bool:
    """Solve RIGHT. It is a difference of sums, so its rounding is on the scale of the node's."""
    solved = _solve(work[RIGHT], shape, work)
    for column in range(shape.outcomes, shape.columns):
        solved &= work[COVARIANCE, column, column] > SINGULAR * node[column, column]
    return solved
