"""Damped Gauss–Newton for any smooth moment, in tree nodes and under α alike.

The moment is a callback, score(theta, values, rows, weights, psi, jacobian). It writes ψ of
rows[i] to psi[:, i] and, unless `jacobian` is empty, adds Σ weights[i] × ∂ψ/∂θ to it. The weights
sum to 1. Constants of the moment follow the parameters in `theta`.

The settings are a matrix with the lines named below; then the whitening matrix R, under which
‖R·mean ψ‖ is minimised; then the readout, whose lines turn θ into the quantities wanted.
"""

from typing import NamedTuple

import numpy as np

from grf_kernels.alpha.assembly import Sparse, entries_of
from grf_kernels.arrays import Bytes, Floats, Indices
from grf_kernels.compiler.callbacks import CRITERION, RELABEL, Score
from grf_kernels.compiler.jit import as_int64, callback, kernel, step
from grf_kernels.compiler.views import copy, shaped, sum_of
from grf_kernels.moments.matrices import dot, multiply, pseudo_invert
from grf_kernels.records import Labels

SIZES, START, SCALE, WHITENING = range(4)  # SCALE: each parameter's noise per observation
MATRICES = 6
VECTORS, JACOBIAN, WHITENED, TRIANGLE, INVERSE, PROJECTION = range(MATRICES)
THETA, TRIAL, STEP, MEAN, NUDGED = range(5)  # the lines of VECTORS
LEAST_WIDTH = 5
SOLVED, NO_WEIGHT, SINGULAR, NOT_CONVERGED = range(4)


class Sizes(NamedTuple):
    """The head of the settings."""

    width: int  # of the settings, and of each scratch matrix
    parameters: int
    equations: int
    readouts: int
    analytic: int  # whether the score knows its Jacobian


class Effort(NamedTuple):
    tolerance: float  # for a step, in units of SCALE
    iterations: int
    fresh: bool  # whether the Jacobian must be that of the solution, not of the step before


class Problem(NamedTuple):
    values: Floats
    rows: Indices
    weights: Floats  # (rows)
    psi: Floats  # (2, equations, rows): at θ, and scratch
    settings: Floats
    work: Floats  # (MATRICES, width, width)
    sizes: Sizes


def work_size(sizes: Sizes) -> tuple[int, int]:
    """Scratch floats: a fixed number, and a number per row. A tree also needs `copy_size`."""
    return MATRICES * sizes.width**2 + sizes.width, 1 + 2 * sizes.equations


def copy_size(columns: int) -> int:
    """Floats per row for `_pose_node`."""
    return columns + 1


@step
def _pose(values: Floats, rows: Indices, settings: Floats, work: Floats) -> Problem:
    width, equations, count = int(settings[0]), int(settings[2]), len(rows)
    sizes = Sizes(width, int(settings[1]), equations, int(settings[3]), int(settings[4]))
    fixed = MATRICES * width * width
    matrices = shaped(work, 0, (as_int64(MATRICES), width, width))
    psi = shaped(work, fixed + count, (as_int64(2), equations, count))
    lines = shaped(settings, 0, (len(settings) // width, width))
    return Problem(values, rows, work[fixed : fixed + count], psi, lines, matrices, sizes)


@step
def _evaluate(score: Score, problem: Problem, theta: Floats, psi: Floats, mean: Floats) -> float:
    """Fill `psi` and its weighted `mean`, and return ‖R·mean‖²."""
    score(theta, problem.values, problem.rows, problem.weights, psi, problem.work[JACOBIAN, :0])
    for equation in range(len(psi)):
        mean[equation] = dot(psi[equation], problem.weights, len(problem.rows))
    merit = 0.0
    for equation in range(len(psi)):
        merit += dot(problem.settings[WHITENING + equation], mean, len(psi)) ** 2
    return merit


@step
def _linearise(score: Score, problem: Problem) -> bool:
    """Set PROJECTION to (RJ)⁺R at θ, or return False if the Jacobian J is singular."""
    work, vectors, whitening = problem.work, problem.work[VECTORS], problem.settings[WHITENING:]
    _, parameters, equations, _, analytic = problem.sizes
    theta, jacobian, trial = vectors[THETA], work[JACOBIAN], vectors[TRIAL]
    jacobian.fill(0.0)
    if analytic:
        score(theta, problem.values, problem.rows, problem.weights, problem.psi[1], jacobian)
    for nudged in range(0 if analytic else parameters):
        copy(theta, trial)
        trial[nudged] += 1e-6 * problem.settings[SCALE, nudged] + 1e-8 * abs(theta[nudged])
        _evaluate(score, problem, trial, problem.psi[1], vectors[NUDGED])
        for equation in range(equations):
            change = vectors[NUDGED, equation] - vectors[MEAN, equation]
            jacobian[equation, nudged] = change / (trial[nudged] - theta[nudged])
    multiply(whitening, jacobian, (equations, equations, parameters), work[WHITENED])
    if not pseudo_invert(work[WHITENED], equations, parameters, work[TRIANGLE], work[INVERSE]):
        return False
    multiply(work[INVERSE], whitening, (parameters, equations, equations), work[PROJECTION])
    return True


@step
def _propose(problem: Problem) -> tuple[float, float]:
    """Set STEP. Return its size in units of noise, and relative to noise and θ together."""
    vectors, size, reach = problem.work[VECTORS], 0.0, 0.0
    for index in range(problem.sizes.parameters):
        change = -dot(problem.work[PROJECTION, index], vectors[MEAN], problem.sizes.equations)
        vectors[STEP, index] = change
        scale, theta = problem.settings[SCALE, index], abs(vectors[THETA, index])
        size += abs(change) / (scale + 1e-4 * theta)
        reach = max(reach, abs(change) / (scale + theta))
    return size, reach


@step
def _descend(score: Score, problem: Problem, merit: float, share: float) -> float:
    """Halve a `share` of STEP until it helps, and take it. Return the new merit, or NaN."""
    vectors = problem.work[VECTORS]
    for _ in range(30):
        for index in range(problem.sizes.width):
            vectors[TRIAL, index] = vectors[THETA, index] + share * vectors[STEP, index]
        tried = _evaluate(score, problem, vectors[TRIAL], problem.psi[0], vectors[MEAN])
        if tried <= merit * (1 + 1e-10):
            copy(vectors[TRIAL], vectors[THETA])
            return tried
        share /= 2
    return np.nan


@step
def _solve(score: Score, problem: Problem, effort: Effort) -> int:
    """Solve from START with unnormalised weights. THETA, PROJECTION and psi[0] hold the result."""
    vectors, weights, total = problem.work[VECTORS], problem.weights, sum_of(problem.weights)
    if not total > 0:
        return NO_WEIGHT
    for position in range(len(weights)):
        weights[position] /= total
    for index in range(problem.sizes.width):
        vectors[THETA, index], vectors[STEP, index] = problem.settings[START, index], 0.0
    merit = _evaluate(score, problem, vectors[THETA], problem.psi[0], vectors[MEAN])
    for iteration in range(effort.iterations):
        if not merit < np.inf:
            break
        if not _linearise(score, problem):
            return NOT_CONVERGED if iteration else SINGULAR
        size, reach = _propose(problem)
        if size <= effort.tolerance:
            for index in range(problem.sizes.parameters):
                vectors[THETA, index] += vectors[STEP, index]
            return SOLVED
        merit = _descend(score, problem, merit, min(1.0, 3 / reach))
        if not effort.fresh and merit < np.inf and _propose(problem)[0] <= effort.tolerance:
            return SOLVED
    return NOT_CONVERGED


@step
def _read(problem: Problem, readout: int, theta: Floats) -> float:
    line = problem.settings[WHITENING + problem.sizes.equations + readout]
    return dot(line, theta, problem.sizes.parameters)


@step
def _influence(problem: Problem, readout: int, out: Floats) -> None:
    """out[i] = −readout·PROJECTION·ψᵢ: how row i moves that quantity."""
    _, parameters, equations, _, _ = problem.sizes
    slopes, psi = problem.work[TRIANGLE], problem.psi[0]
    line = problem.settings[WHITENING + equations + readout :]
    multiply(line, problem.work[PROJECTION], (1, parameters, equations), slopes)
    out.fill(0.0)
    for equation in range(equations):
        for position in range(len(out)):
            out[position] -= slopes[0, equation] * psi[equation, position]


@step
def _pose_node(labels: Labels, rows: Indices) -> Problem:
    """A score reads one observation at a time, so the rows' values are copied side by side."""
    size, columns = len(rows), len(labels.values)
    values = shaped(labels.work, 0, (size, columns))
    numbers = labels.work[size * columns :].view(np.uint32)[:size]
    problem = _pose(values, numbers, labels.settings, labels.work[size * (columns + 1) :])
    for position, row in enumerate(rows):
        numbers[position], problem.weights[position] = position, labels.weights[row]
        for column in range(columns):
            values[position, column] = labels.values[column, row]
    return problem


@step
def _solve_node(score: Score, problem: Problem) -> float:
    """Solve roughly, which is all that splits need. Return the node's weight, or 0 on failure."""
    total = sum_of(problem.weights)
    return total if _solve(score, problem, Effort(1e-3, 25, False)) == SOLVED else 0.0


@callback(RELABEL)
def relabel_smooth(labels: Labels, rows: Indices, score: Score) -> float:
    """ρᵢ is row i's influence on each readout, centred."""
    problem, energy = _pose_node(labels, rows), 0.0
    if not _solve_node(score, problem):
        return 0.0
    influence = problem.psi[1, 0]
    for readout in range(problem.sizes.readouts):
        _influence(problem, readout, influence)
        mean = dot(influence, problem.weights, len(rows))
        for position in range(len(rows)):
            pseudo = labels.weights[rows[position]] * (influence[position] - mean)
            labels.pseudo[readout, rows[position]] = pseudo
            energy += pseudo * pseudo
    # Readouts have noise 1 per row, so anything far smaller is what the rough solve left over.
    return energy if energy > 1e-12 * len(rows) else 0.0


@callback(CRITERION)
def exact_smooth(labels: Labels, rows: Indices, gains: Floats, score: Score) -> None:
    """W_L W_R / W × ‖θ_L − θ_R‖² over the readouts, solving both children of every cut."""
    kept = labels.work[-int(labels.settings[0]) :]
    for position in range(len(gains)):
        balance = distance = 0.0
        for side in range(2 if gains[position] > -np.inf else 0):
            child = rows[position + 1 :] if side else rows[: position + 1]
            problem = _pose_node(labels, child)
            balance += 1 / _solve_node(score, problem)
            for readout in range(problem.sizes.readouts):
                value = _read(problem, readout, problem.work[VECTORS, THETA])
                distance += (value - kept[readout]) ** 2 if side else 0.0
                kept[readout] = value
        gains[position] += distance / balance if 0 < balance < np.inf else -np.inf


class Data(NamedTuple):
    values: Floats  # (n, columns)
    weights: Floats  # (n)
    settings: Floats
    work: Floats


class Results(NamedTuple):
    status: Bytes  # (queries)
    estimate: Floats  # (queries, readouts)
    influence: Floats  # (readouts or 0, entries): sᵢ × influence / Σαs


@kernel
def solve_smooth(score: Score, data: Data, alpha: Sparse, out: Results) -> None:
    """Solve at each query."""
    for query in range(len(out.status)):
        rows, weights, first = entries_of(alpha, query)
        problem = _pose(data.values, rows, data.settings, data.work)
        for position, row in enumerate(rows):
            problem.weights[position] = weights[position] * data.weights[row]
        total = sum_of(problem.weights)
        out.status[query] = _solve(score, problem, Effort(1e-8, 200, True))
        for readout in range(problem.sizes.readouts if out.status[query] == SOLVED else 0):
            out.estimate[query, readout] = _read(problem, readout, problem.work[VECTORS, THETA])
            if len(out.influence):
                influence = out.influence[readout, first : first + len(rows)]
                _influence(problem, readout, influence)
                for position in range(len(rows)):
                    influence[position] *= data.weights[rows[position]] / total


@kernel
def score_rows(
    score: Score, thetas: Floats, values: Floats, rows: Indices, one: Floats, out: Floats
) -> None:
    """out[j] (equations, 1) = ψ of rows[j] at thetas[j]. `one` is a weight of 1."""
    for position in range(len(rows)):
        psi = out[position]
        score(thetas[position], values, rows[position : position + 1], one, psi, psi[:0])
